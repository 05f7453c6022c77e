import pytest

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.redis.config import parse_config

pytestmark = pytest.mark.logic


@pytest.mark.parametrize(
    ("url", "nodes", "db"),
    [
        ("redis://", [("localhost", 6379)], 0),
        ("REDIS://Cache:7000/3/\n", [("cache", 7000)], 3),
        ("valkey://[::1]:7000?db=2", [("::1", 7000)], 2),
        ("redis+cluster://a:1, b", [("a", 1), ("b", 6379)], 0),
        ("redis+sentinel://a,b:2/main/4", [("a", 26379), ("b", 2)], 4),
        ("redis://a/1?socket_timeout=5&health_check_interval=30&protocol=3", [("a", 6379)], 1),
        ("redis://a?family=0&decode_responses=True&retry_on_timeout=true", [("a", 6379)], 0),
        (
            "sentinel://a/3;sentinel://b:2/3; sentinel://c;",
            [("a", 26379), ("b", 2), ("c", 26379)],
            3,
        ),
    ],
)
def test_hosts_and_database_are_read_as_typed(url, nodes, db):
    config = parse_config(url)
    assert (config.nodes, config.db, config.tls) == (nodes, db, None)


@pytest.mark.parametrize(
    ("url", "username", "password"),
    [
        ("redis://:s3cret@host", None, "s3cret"),
        ("redis://ann:s3cret%40%2F@host/0", "ann", "s3cret@/"),
        ("redis://ann:s3cret@/#?[:+@host/0?max_connections=2", "ann", "s3cret@/#?[:+"),
        ("redis://:s3cret/a?b=c@host", None, "s3cret/a?b=c"),
        ("redis://host/0?username=ann&password=s3cret+@x", "ann", "s3cret+@x"),
    ],
)
def test_a_password_may_be_escaped_or_not_and_is_never_shown(url, username, password):
    config = parse_config(url)
    assert config.login == {"username": username, "password": password}
    assert config.nodes == [("host", 6379)]
    assert "s3cret" not in repr(config)


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("sentinel://:s3cret@a/2;sentinel://:s3cret@b/2", ""),
        ("sentinel://:s3cret@a/2;sentinel://:s3cret@b/2?master_name=main", "main"),
        ("redis+sentinel://:s3cret@a,b/2?master_name=main", "main"),
        ("sentinel://:s3cret@a,b/main/2", "main"),
    ],
)
def test_sentinels_can_be_listed_as_celery_lists_them(url, service):
    config = parse_config(url)
    assert (config.topology, config.service, config.db) == ("sentinel", service, 2)
    assert (len(config.nodes), config.login["password"]) == (2, "s3cret")
    assert "s3cret" not in repr(config)


@pytest.mark.parametrize(
    ("url", "verifies"),
    [
        ("rediss://:s3cret+/=@host:6380", True),
        ("rediss://default:s3cret+/=@host:6380/0?ssl_cert_reqs=CERT_REQUIRED", True),
        ("rediss://:s3cret+/=@host:6380?ssl_cert_reqs=CERT_NONE", False),
        ("rediss://:s3cret+/=@host:6380?ssl_cert_reqs=ssl.CERT_NONE", False),
        ("rediss://:s3cret+/=@host:6380?ssl_cert_reqs=None", False),
        ("rediss://:s3cret+/=@host:6380?ssl_cert_reqs=0", False),
        ("redis://:s3cret+/=@host:6380?ssl=True", True),
        ("redis://host:6380,password=s3cret+/=,ssl=True,abortConnect=False", True),
        ("host:6380,password=s3cret+/=,ssl=True,abortConnect=False", True),
    ],
)
def test_tls_is_read_as_providers_write_it(url, verifies):
    config = parse_config(url)
    assert (config.nodes, config.login["password"]) == ([("host", 6380)], "s3cret+/=")
    reqs = "required" if verifies else "none"
    assert config.tls == {"ssl_cert_reqs": reqs, "ssl_check_hostname": verifies}
    assert "s3cret" not in repr(config)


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
        ("rediss://:s3cret@host?ssl_validate_ocsp=true", "TLS option 'ssl_validate_ocsp'"),
        ("redis://:s3cret@host?sslmode=require", "TLS option 'sslmode'"),
        ("rediss://:s3cret@host?ssl=false", "both on and off"),
        ("rediss://:s3cret@host?ssl_min_version=9", "ssl_min_version"),
        ("rediss+socket://:s3cret@/run/redis.sock", "TLS cannot"),
        ("unix://:s3cret@run/redis.sock", "full path"),
        ("redis://:s3cret@host?master_name=main", "sentinel://"),
        ("sentinel://:s3cret@a/0;sentinel://:s3cret@b/1", "differ only in host"),
        ("sentinel://:s3cret@a;sentinel://:s3cret2@b", "differ only in host"),
        ("sentinel://:s3cret@a?ssl=true;sentinel://b?ssl=false", "differ only in host"),
        ("redis://host:6380,password=s3cret,sslProtocols=tls12", "TLS option"),
    ],
)
def test_a_wrong_url_is_refused_with_its_cause_and_without_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        open_store(url)
    assert "s3cret" not in str(caught.value)
