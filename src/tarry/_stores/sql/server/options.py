"""URL options that PostgreSQL and MySQL treat alike."""

from tarry._stores.common.url import URL

# These tune the pool, timeouts or text encoding of another client that shares the URL.
CLIENT_OPTIONS = frozenset({
    "poolsize",  # tarry's own, which `pool_size` reads
    # Prisma and sqlx
    "connectionlimit", "pooltimeout", "sockettimeout", "maxconnectionlifetime",
    "maxidleconnectionlifetime", "statementcachesize", "statementcachecapacity",
    # Rails
    "pool", "encoding", "reconnect", "timeout", "checkouttimeout", "idletimeout",
    "reapingfrequency", "preparedstatements", "advisorylocks",
    # Django, Doctrine, Go and JDBC
    "connmaxage", "connhealthchecks", "atomicrequests", "autocommit", "isolationlevel", "charset",
    "serverversion", "timezone", "poolmaxconns", "poolminconns", "tcpkeepalive",
})  # fmt: skip


def plain_name(option: str) -> str:
    """One spelling for `ssl_mode`, `ssl-mode` and `sslMode`."""
    return option.lower().replace("_", "").replace("-", "")


def pool_size(url: URL) -> int | None:
    return url.number(url.options, "pool_size", 0) if "pool_size" in url.options else None
