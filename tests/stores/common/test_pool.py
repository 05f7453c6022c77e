"""The connection pool, on a pretend server with a limit on connections."""

import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import pytest

from tarry._stores.common import pool as pools
from tarry._stores.common import turns
from tarry._stores.common.pool import ConnectionPool, PoolTimeout, ServerFull
from tarry._stores.common.turns import Turns
from tests.support.waiting import until

pytestmark = pytest.mark.logic


class FakeServer:
    def __init__(self, room=100):
        self.room, self.open, self.attempts = room, set(), 0
        self.accepting = threading.Event()
        self.accepting.set()

    def connect(self, deadline):
        self.attempts += 1
        self.accepting.wait()
        if len(self.open) >= self.room:
            raise ServerFull("too many clients")
        return FakeConnection(self)


class FakeConnection:
    def __init__(self, server):
        self.server = server
        server.open.add(self)

    def close(self):
        self.server.open.discard(self)


def later(seconds=30):
    return monotonic() + seconds


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as executor:
        yield executor.submit


def test_callers_are_served_in_order_of_arrival(background):
    pool, order = ConnectionPool(FakeServer().connect, 1), []

    def use(number):
        connection = pool.take(later())
        order.append(number)
        pool.give(connection)

    held = pool.take(later())
    for number in range(5):
        done = background(use, number)
        until(lambda number=number: len(pool._waiters) > number)
    pool.give(held)
    done.result()
    assert order == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("trouble", ["full", "slow to accept"])
def test_a_caller_gets_a_connection_that_the_process_already_holds(background, trouble):
    server = FakeServer(room=1)
    pool = ConnectionPool(server.connect, 5)
    held = pool.take(later())
    if trouble == "slow to accept":
        server.accepting.clear()
    waiting = background(pool.take, later())
    until(lambda: server.attempts > 1)
    pool.give(held)
    assert waiting.result() is held
    server.accepting.set()


def test_a_process_with_no_connection_keeps_trying_until_its_deadline(background):
    server = FakeServer(room=0)
    pool = ConnectionPool(server.connect, 5)
    waiting = background(pool.take, later())
    until(lambda: server.attempts > 1 and pool.starved)
    with pytest.raises(PoolTimeout) as raised:
        pool.take(later(0.01))
    assert raised.value.refusal == "too many clients"
    server.room = 1
    assert waiting.result() in server.open
    assert not pool.starved


def test_a_connection_that_opens_too_late_is_closed_and_frees_its_place():
    server = FakeServer()
    pool = ConnectionPool(server.connect, 1)
    server.accepting.clear()
    with pytest.raises(PoolTimeout):
        pool.take(later(0.2))
    server.accepting.set()
    connection = pool.take(later())
    until(lambda: server.open == {connection})


def test_an_error_in_connecting_reaches_the_caller_and_frees_its_place():
    pool = ConnectionPool(lambda deadline: 1 / 0, 1)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            pool.take(later())


def test_idle_connections_are_closed_in_a_process_that_makes_no_more_calls(monkeypatch):
    monkeypatch.setattr(pools, "CLOSE_SPARE_AFTER", 0.02)
    server = FakeServer()
    pool = ConnectionPool(server.connect, 5)
    for connection in [pool.take(later()) for _ in range(4)]:
        pool.give(connection)
    until(lambda: server.open == {connection})
    monkeypatch.setattr(pools, "CLOSE_LAST_AFTER", 0.02)
    until(lambda: not server.open)
    pool.give(pool.take(later()))
    until(lambda: not server.open)


def test_a_connection_that_fails_its_check_is_replaced():
    server = FakeServer()
    pool = ConnectionPool(server.connect, 1, check=lambda *_: False)
    pool.give(first := pool.take(later()))
    second = pool.take(later())
    assert second is not first
    assert server.open == {second}


def test_closing_all_reaches_a_connection_that_is_in_use():
    server = FakeServer()
    pool = ConnectionPool(server.connect, 2)
    idle, busy = pool.take(later()), pool.take(later())
    pool.give(idle)
    pool.close_all()
    assert server.open == {busy}
    pool.give(busy)
    assert not server.open


def test_a_forked_child_neither_uses_nor_closes_its_parents_connections():
    server = FakeServer()
    pool = ConnectionPool(server.connect, 2)
    idle, busy = pool.take(later()), pool.take(later())
    pool.give(idle)
    pool.after_fork()
    pool.give(busy)
    own = {pool.take(later()), pool.take(later())}
    assert len(own | {idle, busy}) == len(server.open) == 4


@pytest.fixture
def in_a_child(monkeypatch):
    monkeypatch.setattr(Turns, "at_once", 2)
    monkeypatch.setattr(turns, "PATIENCE", 30)


def test_the_threads_of_a_child_take_turns_on_two_connections(in_a_child, background):
    pool = ConnectionPool((server := FakeServer()).connect, None)
    first, second = pool.take(later(120)), pool.take(later(120))
    calls = [background(lambda: pool.give(pool.take(later(120)))) for _ in range(6)]
    until(lambda: len(pool._turns._waiting) == 6)
    pool.give(first)
    for call in calls:
        call.result()
    assert server.open == {first, second}


def test_calls_that_do_not_end_lose_their_turns(in_a_child, monkeypatch):
    pool = ConnectionPool((server := FakeServer()).connect, None)
    stuck = [pool.take(later()), pool.take(later())]
    monkeypatch.setattr(turns, "PATIENCE", 0.01)
    pool.give(pool.take(later()))
    assert len(server.open) == 3
    assert len(pool._turns._granted) == 1, "the next call need not wait"
    for connection in stuck:
        pool.discard(connection)
    assert not pool._turns._granted


def test_one_takeover_serves_all_the_calls_that_wait(in_a_child, background, monkeypatch):
    pool = ConnectionPool((server := FakeServer()).connect, None)
    pool.take(later()), pool.take(later())
    monkeypatch.setattr(turns, "PATIENCE", 1)
    calls = [background(lambda: pool.give(pool.take(later(120)))) for _ in range(20)]
    for call in calls:
        call.result()
    assert len(server.open) <= 4  # one more if a call came after the takeover


def test_a_call_that_gets_no_connection_ends_its_turn(in_a_child):
    pool = ConnectionPool(FakeServer(room=0).connect, None)
    with pytest.raises(PoolTimeout):
        pool.take(later(0.01))
    assert not pool._turns._granted


def test_a_pool_with_a_chosen_size_takes_no_turns(in_a_child):
    pool = ConnectionPool(FakeServer().connect, 5)
    assert len({pool.take(later()) for _ in range(5)}) == 5
    assert not pool._turns._granted
