"""Uses an app from greenlets. Arguments: a URL, a namespace, a start-up order and a scenario."""

import faulthandler
import os
import queue
import sys
import threading
import time
import warnings
from functools import partial

url, namespace, order, scenario = sys.argv[1:]


def patch():
    from gevent import monkey

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # gevent advises against patching late
        monkey.patch_all()


if order == "patched first":
    patch()

import tarry  # noqa: E402
from tarry._forking import start_thread  # noqa: E402

app = tarry.App(url, namespace=namespace, timeout=1 if scenario == "outage" else 30)
loads = []


@app.task(name="count_bytes")
def count_bytes(file: tarry.File) -> int:
    return file.size


@app.cached(ttl=600, early=0, tags=["all"])
def square(number: int) -> int:
    loads.append(number)
    time.sleep(0.02)
    return number * number


def use_everything(number):
    assert square(number % 2) == number % 2
    with app.lock("shared"):
        time.sleep(0.001)
    try:
        with app.breaker("central", failures=1000):
            raise OSError
    except OSError:
        pass
    file = app.files.save(b"content", "name")
    with file.open() as reader:
        assert reader.read() == b"content"
    try:
        count_bytes.enqueue(file).result(timeout=0.01)
    except tarry.ResultTimeout:
        return
    raise AssertionError("the job ended without a worker")


def in_greenlets(function, count):
    import gevent

    greenlets = [gevent.spawn(function, number) for number in range(count)]
    return [it.value for it in gevent.joinall(greenlets, raise_error=True)]


def crowd():
    in_greenlets(use_everything, 20)
    assert sorted(loads) == [0, 1]
    assert app.counts()["default"]["ready"] >= 20


def outage():
    """The test makes the store silent. Calls must fail while other greenlets keep running."""
    import gevent

    def fail(number):
        assert square(number + 10) == (number + 10) ** 2
        try:
            app.send("task")
        except tarry.StoreUnavailable:
            return "unavailable"
        return "sent"

    print("ready", flush=True)
    sys.stdin.readline()
    calls = gevent.spawn(in_greenlets, fail, 12)
    turns = 0
    while not calls.dead:
        gevent.sleep(0.01)
        turns += 1
    assert calls.get() == ["unavailable"] * 12
    assert turns > 30, turns  # a wait that blocks the process gives one turn for each timeout


def transactions():
    """Each greenlet yields inside its own transaction."""
    import sqlalchemy

    address = url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    engine = sqlalchemy.create_engine(address)

    def write(number):
        if number:
            app.send("task")
            return
        with engine.begin() as connection:
            connection.execute(sqlalchemy.text("SELECT 1"))
            app.send("task", connection=connection)
            app.cache.invalidate_tag("all", connection=connection)
            time.sleep(0.2)

    before = app.counts()["default"]["ready"]
    in_greenlets(write, 10)
    assert app.counts()["default"]["ready"] == before + 10


def fork_again():
    """The child must not take the notifications that were sent to its parent."""
    store, received = app._core.store, []
    store.listen("channel", received.append)
    while "listening" not in received:
        store.publish("channel", "listening")
        time.sleep(0.02)
    with app.lock("held", lease=0.6):
        if (pid := os.fork()) == 0:
            time.sleep(0.05)
            for number in range(20):
                store.publish("channel", f"message {number}")
                time.sleep(0.01)
            use_everything(0)
            os._exit(any(it.startswith("message") for it in received))
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
    while len({it for it in received if it.startswith("message")}) < 20:
        time.sleep(0.01)


def fork_after_wakeups():
    """Each background greenlet is already due to run at the fork."""
    import gevent

    parent, ran = os.getpid(), []
    event, items = threading.Event(), queue.Queue()
    waits = [event.wait, items.get, lambda: time.sleep(0)]

    def work(wait):
        wait()
        ran.append(wait)

    threads = [start_thread("waiting", partial(work, wait)) for wait in waits]
    gevent.sleep(0)
    threads.append(start_thread("not started", partial(work, int)))
    event.set()
    items.put(1)
    assert not ran
    child = os.fork()
    for thread in threads:
        thread.join()
    if os.getpid() != parent:
        os._exit(len(ran))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert len(ran) == len(threads)


if order != "imported, forked, patched":
    use_everything(0)
if "forked" in order and (child := os.fork()):
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
if order != "patched first":
    patch()
faulthandler.dump_traceback_later(60, exit=True)  # shows where a frozen process is blocked
app.cache.invalidate_tag("all")
loads.clear()
globals()[scenario]()
