"""Opening, migrating, namespaces, notifications and closing."""

import threading
import time
from contextlib import closing

import pytest

from tarry._errors import ConfigError
from tarry._stores import open_store
from tarry._stores.contract import State
from tests.stores.contract import helpers
from tests.stores.contract.helpers import (
    NAMES,
    add,
    claim,
    find,
    get,
    new,
    publish_until_received,
    put,
    row,
)
from tests.support.waiting import until


def test_the_clock_is_in_seconds_since_the_epoch(store):
    before = time.time()
    assert before - 1 < store.now() < time.time() + 1


def test_opening_a_store_starts_no_thread(url, namespace):
    before = set(threading.enumerate())
    with closing(open_store(url, namespace=namespace, timeout=3)) as store:
        assert set(threading.enumerate()) <= before
        assert store.timeout == 3


def test_migrate_reports_the_versions_and_keeps_the_data(store):
    before, version = store.migrate()
    assert before == 0 < version
    store.insert([new(1)])
    assert store.migrate() == (version, version)
    assert claim(store) == [1]


@pytest.mark.stores("shared")
def test_without_migrate_an_empty_store_is_refused_until_it_is_migrated(url, namespace):
    with closing(open_store(url, namespace=namespace, migrate=False)) as store:
        for use in (store.count, lambda: store.insert([new(1)]), lambda: store.read(["key"])):
            with pytest.raises(ConfigError, match="migrate"):
                use()
        assert store.migrate()[0] == 0
        store.insert([new(1)])
    with closing(open_store(url, namespace=namespace, migrate=False)) as store:
        assert claim(store) == [1]


@pytest.mark.stores("shared")
@pytest.mark.parametrize(("mine", "theirs"), [("a", "a2"), ("a-b", "a_b"), ("x" * 18, "x" * 19)])
def test_namespaces_share_nothing(url, namespace, mine, theirs):
    with (
        closing(open_store(url, namespace=namespace + mine)) as store,
        closing(open_store(url, namespace=namespace + theirs)) as other,
    ):
        store.insert([new(1, payload=b"mine")])
        add(store, row(2, State.WAITING, wait_queue="wait"), row(3, State.FAILED))
        put(store, {"paused": b""})
        assert other.count() == other.read(["paused"]) == other.poll().ready == {}
        assert find(other) == other.scan("", 9) == []
        other.insert([new(1, payload=b"theirs")])
        other.transact(lambda tx: tx.unblock("wait", 1))
        other.purge(9, 0)
        assert claim(other) == [1]
        assert get(store, 1).payload == b"mine"
        assert store.count() == {"q": {State.READY: 1, State.WAITING: 1, State.FAILED: 1}}


def test_a_closed_store_opens_again(store):
    store.close()
    store.insert([new(1)])
    store.close()
    store.close()
    assert claim(store) == [1]
    received = []
    store.listen("news", received.append)
    publish_until_received(store, received)


def test_close_ends_the_stores_threads(store):
    before, received = set(threading.enumerate()), []
    store.listen("news", received.append)
    store.insert([new(1)])
    publish_until_received(store, received)
    store.close()
    until(lambda: set(threading.enumerate()) <= before)


def test_a_notification_reaches_its_channels_listeners_until_they_stop(store):
    first, second, elsewhere = [], [], []
    stop = store.listen("news", first.append)
    store.listen("news", second.append)
    store.listen("News", elsewhere.append)
    publish_until_received(store, first)
    publish_until_received(store, second)
    stop()
    stop()
    publish_until_received(store, second, message="later")
    assert "later" not in first
    assert set(elsewhere) <= {""}


def test_a_listener_that_raises_harms_no_other(store):
    received = []
    store.listen("news", lambda _: 1 / 0)
    store.listen("news", received.append)
    publish_until_received(store, received)
    publish_until_received(store, received, message="again")


@pytest.mark.stores("shared")
def test_notifications_cross_connections_unchanged_and_stay_in_their_namespace(
    store, url, namespace
):
    with (
        closing(open_store(url, namespace=namespace)) as twin,
        closing(open_store(url, namespace=namespace + "x")) as stranger,
    ):
        publisher = twin if store.pushes else store
        received, overheard, added_later = [], [], []
        store.listen("news", received.append)
        stranger.listen("news", overheard.append)
        publish_until_received(stranger, overheard, message="own")
        for message in [*NAMES, "ก" * 85]:
            publish_until_received(publisher, received, message=message)
        store.listen("job:Ä 'b'", added_later.append)
        publish_until_received(publisher, added_later, "job:Ä 'b'")
        assert set(overheard) <= {"", "own"}
        assert "own" not in received


@pytest.mark.slow
@pytest.mark.stores("server")
def test_a_notification_sent_just_before_closing_reaches_another_process(store, url, namespace):
    received = []
    store.listen("news", received.append)
    with closing(open_store(url, namespace=namespace)) as twin:
        publish_until_received(twin if store.pushes else store, received)
    helpers.in_processes(1, helpers.publish_and_close, url, namespace)
    if store.pushes:
        until(lambda: "last words" in received)
    else:
        assert "last words" not in received
