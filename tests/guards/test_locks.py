import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import tarry
from tarry._core.paging import records
from tarry._guards import lock as lock_module
from tarry._guards import lock_record, overview
from tarry.testing import Clock, isolated
from tests.support.waiting import once_available, until

pytestmark = pytest.mark.logic

one_store = pytest.mark.stores("memory")


def is_free(app, name):
    try:
        with app.lock(name, wait=0):
            return True
    except tarry.LockTimeout:
        return False


def has_heir(app, name):
    store, key = app._core.store, lock_record.PREFIX + name
    return lock_record.decode(store.read([key]).get(key), store.now()).next_waiter is not None


@pytest.mark.integration
def test_a_lock_excludes_others_until_it_is_released(app):
    with app.lock("payroll") as first:
        assert first.held
        first.check()
        with pytest.raises(tarry.LockTimeout, match=f"'payroll'.*process {os.getpid()} on"):
            app.lock("payroll", wait=timedelta(milliseconds=50)).acquire()
        assert is_free(app, "Payroll")
        [status] = overview.locks(app._core)
        assert (status.name, status.token, status.pid) == ("payroll", first.token, os.getpid())

    assert not first.held
    with pytest.raises(tarry.LeaseLost, match="payroll"):
        first.check()
    assert overview.locks(app._core) == []
    with app.lock("payroll", wait=0) as second:
        assert first.token < second.token < 2**53
        first.release()
        assert not is_free(app, "payroll")


@one_store
def test_an_error_in_the_block_passes_through_and_frees_the_lock(app):
    with pytest.raises(KeyError), app.lock("a"):
        raise KeyError
    assert is_free(app, "a")


@pytest.mark.stores("shared")
def test_a_lock_is_renewed_past_its_lease(app):
    with app.lock("long", lease=600), app.lock("short", lease=2) as lease:
        first_end = overview.locks(app._core)[1].expires_at.timestamp()
        until(lambda: app._core.store.now() > first_end)
        assert lease.held
        assert not is_free(app, "short")


@one_store
def test_tokens_grow_although_the_clock_steps_back_or_the_data_is_lost(app):
    def token():
        with app.lock("a") as lease:
            return lease.token

    first = token()
    with isolated(app):
        assert token() > first
    Clock(app).move_to(Clock(app).now() - timedelta(days=30))
    assert token() > first


@one_store
def test_locks_of_many_names_leave_a_bounded_number_of_records(app):
    for order in range(600):
        app.lock(f"order:{order}").acquire().release()
    assert len(list(records(app._core.store, ""))) <= 256


@pytest.mark.slow
@one_store
def test_many_leases_share_one_renewing_thread(app):
    before = set(threading.enumerate())
    leases = [app.lock(f"order:{n}", lease=6).acquire() for n in range(250)]
    ends = [lock.expires_at for lock in overview.locks(app._core)]

    until(lambda: all(x.expires_at > max(ends) for x in overview.locks(app._core)))

    assert all(lease.held for lease in leases)
    [thread] = set(threading.enumerate()) - before
    for lease in leases:
        lease.release()
    until(lambda: not thread.is_alive())


@one_store
def test_a_thread_that_lost_a_shared_lock_object_does_not_release_its_successor(app, caplog):
    lock = app.lock("a", lease=3)
    with ThreadPoolExecutor(1) as other:
        with lock as first:
            Clock(app).advance(4)
            second = other.submit(lock.__enter__).result()
            until(lambda: "Lost lock 'a'" in caplog.text)
            assert not first.held
        assert second.held
        assert not is_free(app, "a")
        other.submit(lock.__exit__).result()
    assert is_free(app, "a")


@pytest.mark.stores("memory", "sqlite", "postgres", "redis")
def test_a_notification_wakes_a_waiter(app, url, namespace, monkeypatch):
    monkeypatch.setattr(lock_module._Acquisition, "next_wait", lambda *_: 100)
    other = tarry.App(url, namespace=namespace) if app._core.store.shared else app
    asked, ask = [], lock_module._Acquisition.try_acquire
    lease = other.lock("a").acquire()
    monkeypatch.setattr(
        lock_module._Acquisition, "try_acquire", lambda *a: (ask(*a), asked.append(1))[0]
    )
    with ThreadPoolExecutor(1) as pool, contextlib.closing(other):
        waiter = pool.submit(app.lock("a", wait=100).acquire)
        until(lambda: other._core.store.publish(lock_record.CHANNEL, "a") or len(asked) > 1)
        lease.release()
        waiter.result(30).release()


@one_store
def test_a_waiter_whose_notification_is_lost_polls(app, monkeypatch):
    monkeypatch.setattr(app._core.store, "publish", lambda *_: None)
    with ThreadPoolExecutor(1) as pool:
        with app.lock("a"):
            waiter = pool.submit(app.lock("a", wait=100).acquire)
            until(lambda: has_heir(app, "a"))
        waiter.result(30).release()


@one_store
def test_a_long_line_of_tasks_is_served_in_order_at_a_fixed_cost_each(app, monkeypatch):
    order, requests, transact = [], [], app._core.store.transact
    monkeypatch.setattr(
        app._core.store, "transact", lambda *a, **k: requests.append(1) or transact(*a, **k)
    )

    async def visit(n):
        async with app.lock("a", wait=None):
            order.append(n)
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*map(visit, range(200)))

    asyncio.run(main())
    assert order == list(range(200))
    assert len(requests) < 200 * 6


@one_store
@pytest.mark.parametrize("ending", ["cancelled", "timed out"])
@pytest.mark.slow
@one_store
def test_an_async_waiter_that_gives_up_gives_up_its_turn(app, ending):
    async def main():
        async with app.lock("a"):
            lock = app.lock("a", wait=None if ending == "cancelled" else 3)
            waiter = asyncio.create_task(lock.aacquire())
            await asyncio.to_thread(until, lambda: has_heir(app, "a"))
            if ending == "cancelled":
                waiter.cancel()
            with pytest.raises((asyncio.CancelledError, tarry.LockTimeout)):
                await waiter
            Clock(app).move_to(Clock(app).now() - timedelta(days=1))  # so nothing just lapses
            await asyncio.to_thread(until, lambda: not has_heir(app, "a"))

    asyncio.run(main())
    assert is_free(app, "a")


@pytest.mark.integration
def test_a_task_cancelled_while_its_request_wins_the_lock_frees_it(app, monkeypatch):
    won, proceed, transact = threading.Event(), threading.Event(), app._core.store.transact

    def slow(*args, **kwargs):
        result = transact(*args, **kwargs)
        won.set()
        proceed.wait(60)
        return result

    async def main():
        waiter = asyncio.create_task(app.lock("a", lease=600).aacquire())
        await asyncio.to_thread(won.wait)
        waiter.cancel()
        await asyncio.wait([waiter])

    monkeypatch.setattr(app._core.store, "transact", slow)
    asyncio.run(main())
    assert overview.locks(app._core)
    proceed.set()
    until(lambda: not overview.locks(app._core))


@one_store
def test_a_holder_that_is_cancelled_again_and_again_frees_the_lock(app):
    async def hold(inside):
        async with app.lock("a", lease=600):
            inside.set()
            await asyncio.sleep(600)

    async def main():
        holder = asyncio.create_task(hold(inside := asyncio.Event()))
        await inside.wait()
        while holder.cancel():
            await asyncio.sleep(0)
        async with app.lock("a") as lease:
            return lease.held

    assert asyncio.run(main())


@one_store
@pytest.mark.slow
def test_a_thread_gets_past_a_waiting_task_whose_loop_it_blocks(app):
    async def main():
        lease = app.lock("a").acquire()
        task = asyncio.create_task(app.lock("a", wait=None).aacquire())
        await asyncio.to_thread(until, lambda: has_heir(app, "a"))
        lease.release()
        Clock(app).advance(10)  # past the task's reservation
        with app.lock("a", wait=None) as second:
            assert not task.done()
        await (await task).arelease()
        return second.token > lease.token

    assert asyncio.run(main())


@pytest.mark.stores("postgres", "redis")
def test_in_an_outage_a_holder_loses_a_caller_is_told_and_a_candidate_waits(proxy, url, namespace):
    app = tarry.App(proxy.route(url), namespace=namespace, timeout=2)
    with ThreadPoolExecutor(1) as pool, contextlib.closing(app):
        once_available(app.counts)
        with app.lock("a", lease=2) as lease:
            proxy.silence()
            candidate = pool.submit(app.lock("a", wait=None).acquire)
            with pytest.raises(tarry.StoreUnavailable):
                app.lock("b", wait=100).acquire()
            until(lambda: not lease.held)
        assert not candidate.done()
        proxy.restore()
        successor = candidate.result(60)
        assert successor.token > lease.token
        assert not lease.held
        successor.release()


@one_store
def test_a_candidate_whose_reply_was_lost_does_not_wait_for_its_own_lease(app, monkeypatch):
    def lossy(*args, **kwargs):
        monkeypatch.undo()
        app._core.store.transact(*args, **kwargs)
        raise tarry.StoreUnavailable("no reply")

    monkeypatch.setattr(app._core.store, "transact", lossy)
    with app.lock("a", wait=None, lease=600) as lease:
        assert lease.held


@one_store
def test_a_slow_first_request_does_not_yield_a_lease_that_is_over(app, monkeypatch):
    def slow(*args, **kwargs):
        monkeypatch.undo()
        time.sleep(1)
        return app._core.store.transact(*args, **kwargs)

    monkeypatch.setattr(app._core.store, "transact", slow)
    with app.lock("a", lease=1) as lease:
        assert lease.held


@one_store
def test_an_isolated_test_has_its_own_locks(app):
    with app.lock("a") as outer:
        with isolated(app):
            inner = app.lock("a", wait=0).acquire()
        with isolated(app):
            assert is_free(app, "a")
        inner.release()
        assert outer.held
        assert not is_free(app, "a")
    assert is_free(app, "a")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("", {}, "name must be non-empty"),
        (7, {}, "name must be non-empty"),
        ("a\nb", {}, "control characters"),
        ("x" * 256, {}, "over 255 bytes"),
        ("a", {"wait": -1}, "wait must be"),
        ("a", {"wait": "5"}, "wait must be"),
        ("a", {"lease": 0}, "lease must be at least"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(tarry.TarryError, match=message):
        tarry.App("memory://").lock(name, **options)


def test_making_guards_opens_nothing():
    app, before = tarry.App("memory://"), set(threading.enumerate())
    app.lock("a")
    app.breaker("a")(print)
    assert app._core.opened is None
    assert set(threading.enumerate()) <= before
