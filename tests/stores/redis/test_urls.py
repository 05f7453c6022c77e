import pytest

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.redis.address import parse


@pytest.mark.parametrize(
    ("url", "nodes", "db"),
    [
        ("redis://", [("localhost", 6379)], 0),
        ("REDIS://Cache:7000/3/\n", [("cache", 7000)], 3),
        ("valkey://[::1]:7000?db=2", [("::1", 7000)], 2),
        ("redis+cluster://a:1, b", [("a", 1), ("b", 6379)], 0),
        ("redis+sentinel://a,b:2/main/4", [("a", 26379), ("b", 2)], 4),
    ],
)
def test_hosts_and_database_are_read_as_typed(url, nodes, db):
    address = parse(url)
    assert (address.nodes, address.db, address.tls) == (nodes, db, None)


@pytest.mark.parametrize(
    ("url", "username", "password"),
    [
        ("redis://:s3cret@host", None, "s3cret"),
        ("redis://ann:s3cret%40%2F@host/0", "ann", "s3cret@/"),
        ("redis://ann:s3cret@/#?[:+@host/0?max_connections=2", "ann", "s3cret@/#?[:+"),
        ("redis://host/0?username=ann&password=s3cret+@x", "ann", "s3cret+@x"),
    ],
)
def test_a_password_may_be_escaped_or_not_and_is_never_shown(url, username, password):
    address = parse(url)
    assert address.login == {"username": username, "password": password}
    assert address.nodes == [("host", 6379)]
    assert "s3cret" not in repr(address)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:s3cret@host:port", "65535"),
        ("redis://:s3cret@host:99999", "65535"),
        ("redis://:s3cret@[::1", "host"),
        ("redis://:s3cret@a..b", "host"),
        ("redis://:s3cret@host/jobs", "database must be a number"),
        ("redis://:s3cret@host/-1", "database must be a number"),
        ("redis://s3cret@host", ":password@"),
        ("redis://:s3cret@a,b", r"\+sentinel"),
        ("redis+ring://:s3cret@host", r"\+cluster"),
        ("redis+sentinel://host?sentinel_password=s3cret", "name the service"),
        ("redis://:s3cret@host?sokcet_timeout=1", "unknown option"),
        ("redis://:s3cret@host?max_connections=0", "max_connections"),
        ("redis://:s3cret@host?ssl_cert_reqs=none", "rediss://"),
        ("rediss://:s3cret@host?ssl_cert_reqs=maybe", "ssl_cert_reqs"),
        ("rediss://:s3cret@host?ssl_check_hostname=maybe", "ssl_check_hostname"),
        ("rediss://:s3cret@host?ssl_ca_certs=/no/such/file", "does not exist"),
    ],
)
def test_a_wrong_url_is_refused_with_its_cause_and_without_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        open_store(url)
    assert "s3cret" not in str(caught.value)
