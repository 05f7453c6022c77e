"""What the stores on database servers promise beyond the contract."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import threading

import pytest

from tarry._errors import ConfigError, StoreUnavailable
from tarry._stores import open_store
from tarry._stores.contract import State
from tests.stores.contract.helpers import (
    add,
    claim,
    drain,
    find,
    finish,
    in_threads,
    increment,
    job_ids,
    new,
    row,
)
from tests.support import backends
from tests.support.cluster import ROOT
from tests.support.server import binary
from tests.support.waiting import until

pytestmark = pytest.mark.stores("postgres", "mysql")
ALL = pytest.mark.stores("postgres", "pgbouncer", "mysql")
PASSWORD = "s3cr3t/p@ss?w#rd:é"


def opened(url, namespace="default", **options):
    return contextlib.closing(open_store(url, namespace=namespace, **options))


@pytest.fixture
def user(kind, backend, namespace):
    """The start of a URL for a new user, who has PASSWORD and no privileges."""
    if kind == "postgres":
        backend.sql(f"CREATE USER {namespace} PASSWORD '{PASSWORD}'")
    else:
        backend.sql(f"CREATE USER {namespace}@'127.0.0.1' IDENTIFIED BY '{PASSWORD}'")
    return f"://{namespace}:{PASSWORD}@127.0.0.1"


def as_user(url, user):
    return url.replace("://postgres@127.0.0.1", user).replace("://root@127.0.0.1", user)


def test_the_documented_privileges_suffice(store, kind, backend, url, namespace, user):
    store.migrate()
    page = ROOT / "docs/stores" / ("postgresql.md" if kind == "postgres" else "mysql.md")
    [grant] = re.findall(r"^(GRANT [^;]+) TO app;", page.read_text("utf-8"), re.MULTILINE)
    grant = grant.replace("tarry_", f"tarry_{namespace}_").replace("hospital.", "tarry.")
    grantee = namespace if kind == "postgres" else f"{namespace}@'127.0.0.1'"
    backend.sql(f"{grant} TO {grantee}")
    with opened(as_user(url, user), namespace, migrate=False) as limited:
        assert "s3cr3t" not in limited.description
        limited.insert([new(1), new(2, delay=60)])
        assert drain(limited, "token") == [1]
        assert increment(limited) == 1
        limited.purge(10, 0)
        assert limited.count() == {"q": {State.SCHEDULED: 1}}
    with opened(as_user(url, user), f"{namespace}x") as other, pytest.raises(ConfigError):
        other.count()


def test_a_bad_url_gives_one_clear_error_without_the_password(url, user, backend):
    good = as_user(url, user)
    for bad, words in [
        (good.replace("s3cr3t", "s3cr3t-not"), "authentication failed|Access denied"),
        (url + "_absent", "_absent"),
        (good.replace(str(backend.port), "port"), "malformed"),
        (url.partition("://")[0] + "://user:s3cr3t/db", "malformed"),
        (good + "?colour=blue", "colour"),
        (good + "?pool_size=0", "pool_size"),
    ]:
        with pytest.raises(ConfigError, match=words) as raised, opened(bad) as store:
            store.count()
        assert "s3cr3t" not in str(raised.value)
        assert raised.value.__cause__ is None


def test_sqlalchemy_urls_are_accepted(kind, url, namespace):
    scheme, query = {
        "postgres": ("postgresql+asyncpg", "ssl=prefer&prepared_statement_cache_size=0"),
        "mysql": ("mariadb+pymysql", "charset=utf8mb4"),
    }[kind]
    with opened(f"{scheme}://{url.partition('://')[2]}?{query}\n", namespace) as store:
        assert increment(store) == 1


def test_a_server_that_is_too_old_is_refused(kind, url, monkeypatch):
    monkeypatch.setattr("tarry._stores.sql.postgres.connection._OLDEST", 99)
    monkeypatch.setattr("tarry._stores.sql.mysql.session._OLDEST_MARIADB", (99,))
    monkeypatch.setattr("tarry._stores.sql.mysql.session._OLDEST_MYSQL", (99,))
    with opened(url) as store, pytest.raises(ConfigError, match="tarry needs"):
        store.now()


@pytest.mark.long
@pytest.mark.slow
def test_tls_is_verified_and_a_full_disk_refuses_jobs(kind):
    """Both on one server, as starting it takes the longest."""

    class Special(type(backends.backend(kind))):
        def prepare(self):
            if kind == "postgres":
                self.settings = ("ssl=on", "ssl_cert_file=../cert", "ssl_key_file=../key")
            else:
                self.settings = (f"ssl-cert={self.path}/cert", f"ssl-key={self.path}/key")
                self.settings += ("innodb-file-per-table=0",)
                self.settings += ("innodb-data-file-path=ibdata1:12M:autoextend:max:32M",)
            for prefix in ("other-", ""):
                make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
                names = ["-keyout", f"{prefix}key", "-out", f"{prefix}cert"]
                openssl = binary("openssl", "openssl")
                self.run([openssl, *make.split(), "subjectAltName=IP:127.0.0.1", *names])
            super().prepare()

        def command(self):
            limit = [binary("prlimit", "util-linux"), f"--fsize={20 << 20}"]
            return (limit if kind == "postgres" else []) + super().command()

    with Special() as server:
        ca = "sslmode=verify-full&sslrootcert" if kind == "postgres" else "ssl_ca"
        url = f"{server.url}?{ca}={server.path}"
        with opened(f"{url}/other-cert") as store, pytest.raises(ConfigError, match="certificate"):
            store.now()

        payload, stored = random.Random(1).randbytes(1 << 20), []
        with opened(f"{url}/cert") as store:

            def fill():
                for number in range(100):
                    store.insert([new(number, payload=payload)])
                    stored.append(number)

            with pytest.raises(StoreUnavailable, match=r"full|could not extend"):
                fill()
            assert stored
            assert find(store) == stored[::-1]


def test_the_pool_never_grows_past_its_size(url, namespace, proxy):
    with opened(proxy.route(f"{url}?pool_size=2"), namespace, timeout=60) as store:
        in_threads(12, lambda index: [increment(store, f"k{index}") for _ in range(5)])
        assert len(proxy._links) == 2


def test_a_connection_that_a_firewall_forgot_costs_no_error(url, namespace, proxy, monkeypatch):
    monkeypatch.setattr("tarry._stores.sql.server.pool._PING_AFTER", 0)
    with opened(proxy.route(url), namespace) as store:
        store.migrate()
        proxy.silence()
        proxy.restore()
        assert increment(store) == 1


@ALL
def test_the_hot_paths_take_one_round_trip(url, namespace, proxy, monkeypatch):
    monkeypatch.setattr("tarry._stores.sql.server.pool._PING_AFTER", 600)
    with opened(proxy.route(url), namespace) as store:
        store.count()
        for operation in (store.poll, lambda: store.read(["key"]), lambda: store.insert([new(1)])):
            before = proxy.requests
            operation()
            assert proxy.requests == before + 1


FREEZE = """
import os, signal, sys
from tarry._stores import open_store
from tests.stores.contract.helpers import job_ids

def decide(tx):
    if not tx.records:
        os.kill(os.getpid(), signal.SIGSTOP)
    tx.put("counter", b"%d" % (int(tx.records.get("counter", 0)) + 1))

store = open_store(sys.argv[1], namespace=sys.argv[2], timeout=120)
store.transact(decide, jobs=job_ids(1), records=["counter"])
"""


@ALL
@pytest.mark.slow
def test_a_frozen_client_loses_its_locks_and_then_starts_over(url, namespace):
    with opened(url, namespace, timeout=30) as store:
        add(store, row(1))
        with subprocess.Popen([sys.executable, "-c", FREEZE, url, namespace]) as client:
            try:
                os.waitpid(client.pid, os.WUNTRACED)
                assert increment(store) == 1
                assert until(lambda: claim(store)) == [1]
            finally:
                client.send_signal(signal.SIGCONT)
        assert store.read(["counter"]) == {"counter": b"2"}


@ALL
@pytest.mark.slow
def test_a_deadlock_never_reaches_the_caller(store):
    both_locked, calls = threading.Barrier(2), []

    def cross(index):
        def decide(tx):
            calls.append(index)
            if len(calls) <= 2:
                both_locked.wait(30)
            tx.put(f"key{1 - index}", b"")

        store.transact(decide, records=[f"key{index}"])

    in_threads(2, cross)
    assert len(calls) > 2
    assert len(store.read(["key0", "key1"])) == 2


@pytest.mark.slow
def test_sixteen_clients_that_insert_claim_and_prune_lose_no_job(url, namespace):
    def work(index):
        done = []
        for start in range(index * 100, index * 100 + 100, 20):
            store.insert([new(n, delay=n % 2 / 1000) for n in range(start, start + 20)])
            store.poll()
            batch = claim(store, 30, token=f"t{index}")
            assert finish(store, *batch, token=f"t{index}", keep=0.0) == []
            store.purge(25, 0)
            done += batch
        return done

    with opened(url + "?pool_size=16", namespace, timeout=60) as store:
        done = [number for batch in in_threads(16, work) for number in batch]
        until(lambda: store.poll().next_due is None)
        assert sorted(done + drain(store, "last")) == list(range(1600))
        store.purge(2000, 0)
        assert store.count() == {}


@pytest.mark.slow
def test_a_batch_larger_than_any_packet_is_stored_whole_or_not_at_all(store):
    payload = random.Random(1).randbytes(1 << 20)
    jobs = [new(number, payload=payload) for number in range(70)]
    with pytest.raises(UnicodeError):
        store.insert([*jobs, new(70, task="\ud800")])
    assert store.count() == {}
    store.insert(jobs)
    assert store.count() == {"q": {State.READY: 70}}
    assert store.get(job_ids(69)).popitem()[1].payload == payload


def test_purging_merges_the_tallies(store, backend, namespace):
    for number in range(5):
        store.insert([new(number, delay=60)])
    store.purge(1, 1)
    assert backend.sql(f"SELECT n FROM tarry_{namespace}_tallies") == [(5,)]


@pytest.mark.stores("mysql")
def test_an_interrupted_migration_is_completed(store, backend):
    for text in store.migration_sql().split(";\n")[:3]:
        backend.sql(text)
    assert store.migrate()[0] == 0
    assert increment(store) == 1


@pytest.mark.parametrize(
    ("version", "refused"),
    [
        ("5.7.44-log", True),
        ("8.0.36", False),
        ("5.5.5-10.5.9-MariaDB", True),
        ("5.5.5-10.6.0-MariaDB-1", False),
        ("11.4.2-MariaDB", False),
    ],
)
def test_mysql_versions_are_told_apart(version, refused):
    from tarry._stores.sql.mysql.session import refusal

    assert bool(refusal(version)) == refused


def test_a_large_batch_skips_the_ids_that_are_stored(store):
    store.insert([new(100)])
    store.insert([new(number) for number in range(200)])
    assert claim(store, 300) == [100, *range(100), *range(101, 200)]
