"""Logins, TLS, versions and warnings."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
import time
import traceback

import pytest
import redis

from tarry._errors import ConfigError, StoreUnavailable
from tarry._stores.redis import scripts
from tarry._stores.redis.config import parse_config
from tarry._stores.redis.connection import RedisConnection
from tests.stores.contract.helpers import (
    claim,
    finish,
    in_threads,
    increment,
    new,
    publish_until_received,
)
from tests.support.redis_servers import RedisServer, Sentinel
from tests.support.server import HOST, free_port
from tests.support.waiting import once_available, until

pytestmark = [pytest.mark.stores("redis"), pytest.mark.slow]


def assert_works(store):
    store.insert([new(1)])
    assert finish(store, *claim(store)) == []
    assert increment(store) == 1
    assert store.read(["counter"]) == {"counter": b"1"}


def assert_refused(store, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        store.count()
    assert "s3cret" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_the_valkey_scheme_reaches_the_same_data(store, url, connect):
    store.insert([new(1)])
    assert claim(connect(url.replace("redis://", "valkey://"))) == [1]


def test_databases_share_neither_jobs_nor_notifications(store, url, connect):
    other, received = connect(url.replace("/0", "/1")), []
    store.insert([new(1)])
    store.listen("news", received.append)
    publish_until_received(connect(url), received)
    other.publish("news", "stray")
    other.close()
    publish_until_received(connect(url), received, message="later")
    assert "stray" not in received
    assert claim(other) == []


def test_a_wrong_login_or_database_is_a_config_error(start, connect):
    server = start(RedisServer("requirepass s3cret@1", password="s3cret@1"))
    assert_works(connect(f"redis://:s3cret@1@{server.node}"))
    for login in ("", ":s3cret@", "ann:s3cret@1@"):
        assert_refused(connect(f"redis://{login}{server.node}"), "password")
    assert_refused(connect(f"redis://:s3cret@1@{server.node}/99"), "DB index")


def test_a_password_for_a_server_without_one_is_a_config_error(backend, connect):
    assert_refused(connect(f"redis://:s3cret@{backend.node}"), "password")


def test_the_documented_rights_are_enough_and_fewer_are_a_config_error(start, connect):
    server = start(
        RedisServer(
            "user app on >s3cret ~tarry:* &tarry:* +@all -@dangerous +info",
            "user blind on >s3cret ~tarry:* +@all -@dangerous",
            "user stranger on >s3cret ~other:* +@all",
            "user reader on >s3cret ~* +@all -zadd",
        )
    )
    app, received = f"redis://app:s3cret@{server.node}", []
    assert_works(connect(app))
    connect(app).listen("news", received.append)
    publish_until_received(connect(app), received)
    assert_works(connect(f"redis://blind:s3cret@{server.node}/1"))
    assert_refused(connect(f"redis://stranger:s3cret@{server.node}"), "rights")
    with pytest.raises(ConfigError, match="rights"):
        connect(f"redis://reader:s3cret@{server.node}").insert([new(2)])


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        (b"$22\r\nredis_version:6.2.14\r\n\r\n", r"Redis 6\.2\.14; tarry needs Redis 7"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not answer like Redis"),
    ],
)
def test_an_old_or_foreign_server_is_a_config_error(start, connect, info, cause):
    listener = start(socket.create_server((HOST, 0)))

    def serve():
        with listener.accept()[0] as client:
            while request := client.recv(1 << 16):
                client.sendall(info if b"\nINFO" in request else b"+OK\r\n" * request.count(b"*"))

    threading.Thread(target=serve, daemon=True).start()
    assert_refused(connect(f"redis://:s3cret@{HOST}:{listener.getsockname()[1]}"), cause)


def test_a_sentinel_is_not_mistaken_for_a_server(start, connect):
    assert_refused(connect(start(Sentinel()).url), r"redis\+sentinel://")


def test_a_newer_format_stops_only_a_process_that_has_not_opened_the_store(
    store, backend, url, namespace, connect
):
    store.count()
    backend.ask("HSET", f"tarry:{{{namespace}}}:meta", "format", scripts.BASE_FORMAT + 1)
    assert_works(store)
    store.close()
    assert increment(store) == 2  # also on a new connection
    for use in (connect(url).migrate, lambda: connect(url).read(["key"])):
        with pytest.raises(ConfigError, match="upgrade tarry"):
            use()
    assert backend.ask("HGET", f"tarry:{{{namespace}}}:meta", "format") == b"2"


def test_a_unix_socket_works_in_each_spelling(start, connect, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "r.sock"
    server = start(RedisServer(f"unixsocket {path}", "requirepass s3cret", password="s3cret"))
    store, received = connect(f"unix://:s3cret@{path}?db=2&client_name=web"), []
    assert_works(store)
    store.listen("news", received.append)
    publish_until_received(connect(f"redis+socket://:s3cret@{path}?virtual_host=2"), received)
    assert increment(connect(f"redis://:s3cret@{server.node}/2?socket_timeout=5")) == 2
    assert b"name=web" in server.ask("CLIENT", "LIST")


def test_a_connection_keeps_to_a_deadline_shorter_than_its_first(url, proxy):
    """This needs the socket, which is a private attribute of redis-py."""
    config = parse_config(proxy.route(url))
    connection = RedisConnection(config, config.nodes[0], time.monotonic() + 3600)
    proxy.silence()
    with pytest.raises(redis.TimeoutError):
        connection.execute(time.monotonic() + 0.05, "PING")


def test_a_connection_that_is_receiving_can_be_interrupted(url):
    config = parse_config(url)
    connection = RedisConnection(config, config.nodes[0], time.monotonic() + 3600)
    threading.Timer(0, connection.interrupt).start()
    with pytest.raises(redis.ConnectionError):
        connection.receive(3600)


def test_at_maxclients_calls_wait_for_a_connection_that_the_process_holds(start, connect):
    server = start(RedisServer("maxclients 2"))
    store = connect(server.url, timeout=60)
    store.count()
    store.listen("news", lambda _: None)
    in_threads(20, lambda _: [increment(store) for _ in range(5)])
    assert store.read(["counter"]) == {"counter": b"100"}


def test_at_maxclients_a_process_without_a_connection_names_the_cause(start, connect):
    server = start(RedisServer("maxclients 1"))
    holder, other = connect(server.url, timeout=60), connect(server.url, timeout=0.5)
    once_available(other.count)
    other.close()
    holder.count()
    with pytest.raises(StoreUnavailable, match="refused new connections"):
        other.count()
    holder.close()
    assert once_available(other.count) == {}


def test_a_missing_driver_names_the_extra(kind):
    code = "import sys; sys.modules['redis'] = None; import tarry._stores as s; "
    code += "s.open_store('redis://:' + 's3c' + 'ret@host')"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ConfigError" in error
    assert "[redis]" in error
    assert "s3cret" not in error


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        ([], []),
        (["maxmemory-policy allkeys-lru"], ["evict jobs"]),
        (["appendonly no"], ["appendonly"]),
        (["maxmemory-policy volatile-lru", "appendonly no"], ["evict locks", "appendonly"]),
    ],
)
def test_a_server_that_can_lose_data_gets_one_warning(start, connect, caplog, lines, advice):
    store = connect(start(RedisServer('rename-command CONFIG ""', *lines)).url)
    in_threads(5, lambda _: store.count())
    store.close()
    assert_works(store)
    assert [(r.name, r.levelno) for r in caplog.records] == [("tarry", logging.WARNING)] * any(
        advice
    )
    assert all(words in caplog.text for words in advice)


def test_a_server_that_is_replaying_its_append_only_file_gets_no_warning(start, connect, caplog):
    # It answers between every 1,024 commands that it replays, and says then that it has no file.
    server = start(RedisServer("key-load-delay 500"))
    with redis.Redis(port=server.port, host=HOST).pipeline(transaction=False) as writes:
        for number in range(4000):
            writes.set(number, "")
        writes.execute()
    server.kill()
    store = connect(server.url)

    def counts():
        with contextlib.suppress(StoreUnavailable):
            return store.count() == {}

    in_threads(2, lambda number: until(counts, 60) if number else server.start())

    assert not caplog.records


def test_tls_checks_the_server_and_can_present_a_certificate(start, connect, certificate):
    (cert, key, files), port = certificate, free_port()
    server = start(RedisServer(f"tls-port {port}", *files))
    where = f"{HOST}:{port}?ssl_certfile={cert}&ssl_keyfile={key}"

    trusting, received = connect(f"rediss://{where}&ssl_ca_certs={cert}"), []
    assert_works(trusting)
    trusting.listen("news", received.append)
    publish_until_received(connect(f"valkeys://{where}&ssl_cert_reqs=none"), received)
    assert_refused(connect(f"rediss://{where}"), "not trusted")
    misnamed = f"rediss://{where}&ssl_ca_certs={cert}".replace(HOST, "localhost")
    assert_refused(connect(misnamed), "not trusted")
    assert increment(connect(f"{misnamed}&ssl_check_hostname=false")) == 2
    assert increment(connect(f"redis://{where}&ssl=true&ssl_cert_reqs=CERT_NONE")) == 3
    with pytest.raises(StoreUnavailable, match="write rediss://"):
        connect(f"redis://{HOST}:{port}").count()
    server.ask("CONFIG", "SET", "tls-protocols", "TLSv1.2")
    with pytest.raises(StoreUnavailable, match=r"(?i)protocol.version"):
        connect(f"rediss://{where}&ssl_ca_certs={cert}&ssl_min_version=TLSv1.3").count()


def test_the_pool_is_bounded_and_closed(start, connect):
    server = start(RedisServer())
    store = connect(f"{server.url}?max_connections=3")
    before = int(server.info()["total_connections_received"])
    in_threads(30, lambda index: [increment(store, f"k{index}") for _ in range(5)])
    assert int(server.info()["total_connections_received"]) - before - 1 in (1, 2, 3)
    store.listen("news", lambda _: None)
    until(lambda: server.info()["pubsub_channels"] == "1")
    store.close()
    until(lambda: server.info()["connected_clients"] == "1")
