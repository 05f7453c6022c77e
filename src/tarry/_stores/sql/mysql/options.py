"""From a URL to PyMySQL's arguments.

An application often shares its URL with tarry, so the URL may have options of another client.
Those that only tune that client are dropped. Those about TLS are translated.
Any other unknown option is refused, so an option about TLS is never ignored.
"""

from dataclasses import dataclass, field
from typing import Any

from tarry._stores.common.url import URL
from tarry._stores.sql.mysql.tls import TLSSettings, pop_tls
from tarry._stores.sql.server.options import CLIENT_OPTIONS, plain_name

_DROPPED = CLIENT_OPTIONS | {
    # PyMySQL, mysqlclient and Connector/Python
    "collation", "useunicode", "binaryprefix", "localinfile", "connecttimeout", "readtimeout",
    "writetimeout", "connectiontimeout", "initcommand", "sqlmode", "programname", "authplugin",
    "usepure", "buffered", "raiseonwarnings",
    # JDBC
    "characterencoding", "servertimezone", "connectiontimezone", "autoreconnect", "useaffectedrows",
    "allowpublickeyretrieval", "allowmultiqueries", "rewritebatchedstatements", "cacheprepstmts",
    "useserverprepstmts", "zerodatetimebehavior", "uselegacydatetimecode", "tinyint1isbit",
    # Go, Node and Rails
    "parsetime", "loc", "multistatements", "interpolateparams", "multiplestatements", "strict",
}  # fmt: skip
_RENAMED = {
    "socket": "unixsocket",
    "socketpath": "unixsocket",
    "username": "user",
    "passwd": "password",
    "db": "database",
}


@dataclass(frozen=True)
class MySQLOptions:
    arguments: dict[str, Any] = field(repr=False)  # where to connect, and as whom
    tls: TLSSettings


def read_options(url: URL) -> MySQLOptions:
    """Translate a URL. Raises `ConfigError` for an option that cannot be applied."""
    written = {plain_name(name): name for name, _ in url.pairs}
    options = {_RENAMED.get(plain_name(n), plain_name(n)): value for n, value in url.pairs}
    if written.get("sslcert") == "sslcert" and not options.keys() & {"sslkey", "sslca"}:
        options["sslca"] = options.pop("sslcert")  # for Prisma it is the certificate to trust
    if len(url.hosts) > 1 or sum(name == "host" for name, _ in url.pairs) > 1:
        raise url.error("it must name one host")

    host, port = url.hosts[0]
    host, database = options.pop("host", host), url.path.rstrip("/")
    if database.startswith("/") and not host:  # django-environ: mysql:////socket/name
        host, _, database = database.rpartition("/")
    socket = options.pop("unixsocket", "").strip("()")
    if host.startswith("/"):
        host, socket = "", socket or host
    port = url.number(options, "port", port or 3306)
    if port > 65535:
        raise url.error("port must be 65535 or less")
    arguments = {
        "host": host or None,
        "port": port,
        "unix_socket": socket or None,
        "user": options.pop("user", url.user) or None,
        # As bytes, because PyMySQL would encode text as Latin-1.
        "password": options.pop("password", url.password or "").encode(),
        "database": options.pop("database", database),
    }
    if not arguments["database"]:
        raise url.error("it names no database: end it with /NAME")
    tls = pop_tls(url, options)
    if unknown := sorted(options.keys() - _DROPPED - {"port"}):
        name = written.get(unknown[0], unknown[0])
        if any(word in unknown[0] for word in ("ssl", "tls", "cert")):
            raise url.error(
                f"tarry cannot apply the TLS option {name}. "
                "Use ssl_mode, and PEM files as ssl_ca, ssl_cert and ssl_key"
            )
        raise url.error(f"it has an unknown option, {name}")
    return MySQLOptions(arguments, tls)
