"""URLs as providers and frameworks give them out."""

import contextlib
import ssl

import pytest
from psycopg.conninfo import conninfo_to_dict

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.common.url import parse_url
from tarry._stores.sql.mysql import options as mysql
from tarry._stores.sql.mysql.driver import PyMySQLConnection
from tarry._stores.sql.postgres import options as postgres
from tests.stores.contract.helpers import claim, increment, row
from tests.stores.sql import callers


def opened(url, namespace="default"):
    return contextlib.closing(open_store(url, namespace=namespace))


@pytest.mark.stores("postgres")
def test_postgresql_urls_of_other_clients_reach_the_same_store(store, backend, namespace):
    host = f"127.0.0.1:{backend.port}"
    plain = f"://postgres@{host}/postgres"
    forms = [
        f"postgis{plain}",
        f"psql 'postgresql{plain}?channel_binding=prefer'",
        f"postgres{plain}?sslmode=prefer&supa=base-pooler.x",
        f"postgresql{plain}?schema=public&pgbouncer=true&connection_limit=1&pool_timeout=0",
        f"postgresql{plain}?encoding=utf8&pool=5&prepared_statements=false",
        f"postgresql+psycopg{plain}?options=-c+search_path%3Dpublic+-c+work_mem%3D8MB",
        f"postgresql+psycopg://postgres@/postgres?host={host}&host={host}",
        f"jdbc:postgresql://{host}/postgres?user=postgres&ApplicationName=x&currentSchema=public",
    ]
    for number, form in enumerate(forms, 1):
        with opened(form, namespace) as other:
            assert increment(other) == number, form


@pytest.mark.stores("mysql")
def test_mysql_urls_of_other_clients_reach_the_same_store(store, backend, namespace):
    host = f"127.0.0.1:{backend.port}"
    forms = [
        f"mysql2://root@{host}/tarry?reconnect=true&encoding=utf8mb4&pool=5",
        f"trilogy://root@{host}/tarry?ssl-mode=PREFERRED",
        f"mysql://root@{host}/tarry?connection_limit=5&socket_timeout=3",
        f"jdbc:mysql://{host}/tarry?user=root&useSSL=false&serverTimezone=UTC&useUnicode=true",
    ]
    [(socket,)] = backend.sql("SELECT @@socket")
    backend.sql(f"CREATE USER {namespace}@localhost")
    backend.sql(f"GRANT ALL ON tarry.* TO {namespace}@localhost")
    forms += [
        f"mysql://{namespace}@localhost/tarry?socket={socket}",
        f"mysql://{namespace}@{socket.replace('/', '%2F')}/tarry",
        f"mysql://{namespace}@/{socket}/tarry",
    ]
    for number, form in enumerate(forms, 1):
        with opened(form, namespace) as other:
            assert increment(other) == number, form


@pytest.mark.stores("postgres", "pgbouncer")
def test_the_tables_go_in_the_schema_that_the_url_names(backend, url, namespace):
    backend.sql(f'CREATE SCHEMA "A {namespace}"')
    with (
        opened(f"{url}?schema=A%20{namespace}", namespace) as store,
        contextlib.closing(callers.Caller("psycopg", url, autocommit=True)) as caller,
    ):
        caller.transact(store, lambda tx: tx.add(row(1)))
        assert claim(store) == [1]
    assert backend.sql(f'SELECT COUNT(*) FROM "A {namespace}".tarry_{namespace}_jobs') == [(1,)]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("/db?host=a:1&host=[::1]:2", "host=a,::1 port=1,2 target_session_attrs=read-write"),
        ("/db?host=a,b&port=1,2", "host=a,b port=1,2"),
        ("h:5433/db?host=/cloudsql/p:r:5", "host=/cloudsql/p:r:5 port=5433"),
        ("//cloudsql/p:r:i/db", "host=/cloudsql/p:r:i dbname=db"),
        ("/db?unix_sock=/run/pg/.s.PGSQL.5433", "host=/run/pg port=5433"),
        ("h/db?options=endpoint%3Dep-1&password=a+b", "options=endpoint=ep-1 password=a+b"),
        ("h/db?ssl=true", "sslmode=require"),
        ("h/db?ssl=true&sslmode=prefer", "sslmode=require"),
        ("h/db?sslmode=no-verify", "sslmode=require"),
        ("h/db?sslMode=VERIFY_FULL&ssl=1", "sslmode=verify-full"),
        ("h/db?sslmode=require&sslaccept=strict", "sslmode=verify-full sslrootcert=system"),
        ("h/db?sslaccept=strict&sslcert=/dev/null", "sslmode=verify-full sslrootcert=/dev/null"),
    ],
)
def test_postgresql_options_are_translated(rest, expected):
    given = conninfo_to_dict(postgres.read_options(parse_url(f"postgres://u@{rest}"), 10).conninfo)
    assert dict(pair.split("=", 1) for pair in expected.split()).items() <= given.items()


@pytest.mark.parametrize(
    ("query", "mode"),
    [
        ("", "PREFERRED"),
        ("ssl-mode=REQUIRED", "REQUIRED"),
        ("sslMode=VERIFY_IDENTITY", "VERIFY_IDENTITY"),
        ('ssl={"rejectUnauthorized":true}', "VERIFY_IDENTITY"),
        ('ssl={"rejectUnauthorized":false}', "REQUIRED"),
        ("sslaccept=strict", "VERIFY_IDENTITY"),
        ("sslcert=ca.pem", "VERIFY_IDENTITY"),
        ("sslcert=ca.pem&sslaccept=accept_invalid_certs", "REQUIRED"),
        ("tls=true", "VERIFY_IDENTITY"),
        ("tls=skip-verify", "REQUIRED"),
        ("useSSL=true&verifyServerCertificate=false", "REQUIRED"),
        ("sslca=ca.pem", "VERIFY_IDENTITY"),
        ("ssl_ca=ca.pem&ssl_check_hostname=false", "VERIFY_CA"),
        ("ssl_ca=ca.pem&ssl_verify_cert=false", "REQUIRED"),
        ("ssl_ca=ca.pem&ssl_mode=required", "VERIFY_CA"),
        ("ssl_mode=preferred&ssl_verify_identity=true", "VERIFY_IDENTITY"),
        ("ssl_cert=client.pem", "REQUIRED"),
        ("ssl_ca=ca.pem&ssl_disabled=true", "DISABLED"),
    ],
)
def test_mysql_tls_options_are_translated(query, mode):
    assert mysql.read_options(parse_url(f"mysql://h/db?{query}")).tls.mode.name == mode


@pytest.mark.parametrize(
    ("scheme", "query", "words"),
    [
        ("postgres", "sslidentity=client.p12", "PKCS#12"),
        ("postgres", "sslmode=always", "sslmode must be"),
        ("postgres", "sslmode=require&sslrootcert=/no/such/file", "sslrootcert does not exist"),
        ("postgres", "sslfactory=my.Factory", "sslfactory"),
        ("mysql", "sslidentity=client.p12", "TLS option sslidentity"),
        ("mysql", "enabledTLSProtocols=TLSv1.3", "TLS option enabledTLSProtocols"),
        ("mysql", "trustCertificateKeyStoreUrl=x", "TLS option"),
        ("mysql", 'ssl={"ca":"x"}', "rejectUnauthorized"),
        ("mysql", "ssl=Amazon RDS", "ssl must be"),
        ("mysql", "ssl_disabled=true&ssl_mode=required", "another requires it"),
        ("mysql", "ssl_key=key.pem", "needs ssl_cert"),
    ],
)
def test_a_tls_option_that_cannot_be_honoured_is_refused(scheme, query, words):
    with pytest.raises(ConfigError, match=words) as raised:
        open_store(f"{scheme}://ann:s3cret@127.0.0.1/db?{query}")
    assert "s3cret" not in str(raised.value)


@pytest.mark.stores("postgres", "mysql")
def test_a_url_that_requires_tls_never_goes_on_without_it(kind, backend, url):
    if kind == "mysql" and backend.sql("SHOW STATUS LIKE 'Ssl_server_not_after'")[0][1]:
        url += "?sslaccept=strict"  # this server made a certificate, which nobody trusts
    else:
        url += "?ssl=true"
    with opened(url) as store, pytest.raises(ConfigError, match="SSL"):
        store.now()


@pytest.mark.stores("mysql")
def test_the_private_parts_of_pymysql_work_as_the_adapter_expects(backend):
    place = {"host": "127.0.0.1", "port": backend.port, "user": "root"}
    with PyMySQLConnection(**place) as connection:
        assert (connection.ctx.verify_mode, connection.ctx.get_ca_certs()) == (ssl.CERT_NONE, [])
        assert connection.fileno() > 2
        connection.set_timeout(0.01)
        with pytest.raises(Exception, match="timed out"):
            connection.query("DO SLEEP(1)")
