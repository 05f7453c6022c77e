"""Replicas, Sentinel and Cluster."""

import pytest
from redis.crc import key_slot

from tarry._errors import ConfigError, StoreUnavailable
from tarry._stores.contract import State
from tests.stores.contract.helpers import (
    claim,
    find,
    finish,
    increment,
    new,
    publish_until_received,
    put,
)
from tests.support.proxy import Proxy
from tests.support.redis_servers import ClusterNode, RedisServer, Sentinel
from tests.support.server import HOST, free_port
from tests.support.waiting import until

pytestmark = [pytest.mark.stores("redis"), pytest.mark.crash]


def begin_work(store):
    store.insert([new(1), new(2)])
    assert claim(store, 1) == [1]
    assert increment(store) == 1


def assert_work_goes_on(store):
    assert store.read(["counter"]) == {"counter": b"1"}
    store.insert([new(3)])
    assert finish(store, 1) == []
    assert claim(store) == [2, 3]
    assert increment(store) == 2


def wait_for_copy(primary, replica):
    until(lambda: replica.info().get("master_link_status") == "up")
    offset = int(primary.info()["master_repl_offset"])
    until(lambda: int(replica.info()["slave_repl_offset"]) >= offset)


def test_work_follows_a_primary_swap_behind_one_address(start, connect):
    old = start(RedisServer())
    promoted = start(RedisServer(f"replicaof {HOST} {old.port}"))
    endpoint = start(Proxy(old.port))
    store = connect(endpoint.route(old.url))
    begin_work(store)
    wait_for_copy(old, promoted)
    promoted.ask("REPLICAOF", "NO", "ONE")
    old.ask("REPLICAOF", HOST, promoted.port)
    # As with DNS, open connections still lead to the old one.
    endpoint.leads_to[old.port] = promoted.port
    store.count()
    assert_work_goes_on(store)


def test_a_replica_is_not_used_even_for_reading(start, connect):
    replica = start(RedisServer(f"replicaof {HOST} {start(RedisServer()).port}"))
    with pytest.raises(StoreUnavailable, match="read-only replica"):
        connect(replica.url, timeout=2).read(["key"])


def test_a_server_that_cannot_save_makes_insert_raise(start, connect):
    server = start(RedisServer("appendonly no", "save 3600 1"))
    store = connect(server.url)
    store.insert([new(1)])
    (server.path / "dump.rdb").mkdir()
    server.ask("BGSAVE")
    until(lambda: server.info()["rdb_last_bgsave_status"] == "err")
    with pytest.raises(StoreUnavailable, match="MISCONF"):
        store.insert([new(2)])


def test_sentinels_lead_to_the_new_primary_after_a_crash(start, connect):
    secured = ["requirepass s3cret", "masterauth s3cret"]
    primary = start(RedisServer(*secured, password="s3cret"))
    replica = start(RedisServer(*secured, f"replicaof {HOST} {primary.port}", password="s3cret"))
    wait_for_copy(primary, replica)
    sentinel = start(
        Sentinel(
            "requirepass other",
            f"sentinel monitor main {HOST} {primary.port} 1",
            "sentinel auth-pass main s3cret",
            "sentinel down-after-milliseconds main 2000",
            "sentinel failover-timeout main 5000",
            password="other",
        )
    )
    silent = start(Proxy(sentinel.port))
    silent.silence()

    def url(hosts=sentinel.node, service="main", password="other"):
        return f"redis+sentinel://:s3cret@{hosts}/{service}/1?sentinel_password={password}"

    with pytest.raises(ConfigError, match="no service 'mian'"):
        connect(url(service="mian")).count()
    with pytest.raises(ConfigError, match="password"):
        connect(url(password="wrong")).count()
    assert connect(url(f"{HOST}:{silent.port},{sentinel.node}"), timeout=4).count() == {}

    celery = f"sentinel://:s3cret@{sentinel.node}/1?sentinel_password=other"
    store, received = connect(f"{celery};{celery}", timeout=60), []
    store.listen("news", received.append)
    begin_work(store)
    wait_for_copy(primary, replica)
    until(lambda: sentinel.ask("SENTINEL", "REPLICAS", "main"))
    primary.kill()
    assert_work_goes_on(store)
    assert replica.info()["role"] == "master"
    publish_until_received(connect(url()), received)

    sentinel.ask("SENTINEL", "MONITOR", "second", HOST, primary.port, 1)
    with pytest.raises(ConfigError, match=r"master_name=\. They know: main, second"):
        connect(celery).count()
    assert increment(connect(f"{celery}&master_name=main")) == 3


@pytest.fixture
def cluster(start):
    """A node with every slot, and one with none."""
    owner, spare = start(ClusterNode()), start(ClusterNode())
    owner.ask("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    owner.ask("CLUSTER", "MEET", HOST, spare.port, spare.bus)
    for node in (owner, spare):
        until(lambda node=node: b"cluster_state:ok" in node.ask("CLUSTER", "INFO"))
    return owner, spare


def test_a_namespace_lives_in_one_slot_and_follows_it_to_another_node(cluster, connect, namespace):
    owner, spare = cluster
    slot = key_slot(namespace.encode())
    store = connect(f"redis+cluster://{spare.node}", timeout=30)
    begin_work(store)
    put(store, {"{other}": b"", "}": b""})
    store.insert([new(9, queue="{elsewhere}", owner="{x}")])
    assert len(store.read(["{other}", "}", "counter"])) == 3
    keys = owner.ask("CLUSTER", "GETKEYSINSLOT", slot, 999)
    assert len(keys) == owner.ask("DBSIZE")

    with pytest.raises(ConfigError, match=r"redis\+cluster://"):
        connect(spare.url).count()
    with pytest.raises(ConfigError, match="cannot be used"):
        connect(f"redis+cluster://{owner.node}/1").count()

    spare.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", owner.id)
    owner.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", spare.id)
    owner.ask("MIGRATE", HOST, spare.port, "", 0, 9000, "KEYS", *keys[::2])
    with pytest.raises(StoreUnavailable):
        connect(f"redis+cluster://{owner.node}", timeout=0.5).count()
    owner.ask("MIGRATE", HOST, spare.port, "", 0, 9000, "KEYS", *keys[1::2])
    for node in (spare, owner):
        node.ask("CLUSTER", "SETSLOT", slot, "NODE", spare.id)
    assert find(store, state=State.RUNNING) == [1]
    assert_work_goes_on(store)


def test_a_cluster_is_found_again_after_the_only_listed_node_dies(cluster, connect):
    owner, spare = cluster
    spare.ask("CLUSTER", "REPLICATE", owner.id)
    store, received = connect(f"redis+cluster://{owner.node}", timeout=60), []
    wait_for_copy(owner, spare)
    owner.ask("SET", "offset", "above zero")
    until(lambda: len(owner.ask("CLUSTER", "SLOTS")[0]) == 4)
    store.listen("news", received.append)
    begin_work(store)
    wait_for_copy(owner, spare)
    owner.kill()
    spare.ask("CLUSTER", "FAILOVER", "TAKEOVER")
    assert_work_goes_on(store)
    publish_until_received(connect(f"redis+cluster://{owner.node},{spare.node}"), received)


def test_a_wrong_password_for_a_cluster_is_a_config_error(cluster, connect):
    owner, _ = cluster
    owner.ask("CONFIG", "SET", "requirepass", "s3cret")
    assert connect(f"redis+cluster://:s3cret@{owner.node}").count() == {}
    with pytest.raises(ConfigError, match="password"):
        connect(f"redis+cluster://:wrong@{owner.node}").count()


def test_a_plain_server_is_not_mistaken_for_a_cluster_or_a_sentinel(backend, connect):
    for url in (f"redis+cluster://{backend.node}", f"redis+sentinel://{backend.node}/main"):
        with pytest.raises(ConfigError, match="cannot be used"):
            connect(url).count()


@pytest.mark.parametrize("topology", ["sentinel", "cluster"])
def test_discovery_obeys_every_tls_option(start, connect, certificate, topology):
    (cert, key, files), port = certificate, free_port()
    files += ["tls-protocols TLSv1.2"]
    if topology == "cluster":
        node = ClusterNode()
        node.lines += [f"tls-port {port}", "tls-cluster yes", f"cluster-announce-ip {HOST}", *files]
        start(node).ask("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        until(lambda: b"cluster_state:ok" in node.ask("CLUSTER", "INFO"))
    else:
        start(RedisServer(f"tls-port {(primary := free_port())}", *files))
        monitor = f"sentinel monitor main {HOST} {primary} 1"
        node = start(Sentinel(f"tls-port {port}", "tls-replication yes", monitor, *files))

    url = f"rediss+{topology}://{HOST}:{port}/{'main' * (topology == 'sentinel')}"
    url += f"?ssl_certfile={cert}&ssl_keyfile={key}"
    trusting = f"{url}&ssl_ca_certs={cert}"
    assert increment(connect(trusting)) == 1
    assert increment(connect(f"{url}&ssl_cert_reqs=CERT_NONE")) == 2
    with pytest.raises(ConfigError, match="not trusted"):
        connect(url).count()
    node.ask("ACL", "SETUSER", "app", "on", ">s3cret", "+@all")
    login = "username=app&password=wrong&sentinel_username=app&sentinel_password=wrong"
    with pytest.raises(StoreUnavailable):
        connect(f"{trusting}&ssl_min_version=TLSv1.3&{login}", timeout=0.5).count()
    assert node.ask("ACL", "LOG") == []  # no password was sent over the older version of TLS
