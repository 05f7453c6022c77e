"""Four processes of one connection each, batches of 50 and a poll every 20 ms."""

import functools

import absurdctl
import psycopg
from absurd_sdk import Absurd

from benchmarks.peers.counting import count_of
from benchmarks.stopwatch import URL, mark

WORKERS = [["python", "-m", "benchmarks.peers.absurd"]] * 4
SUCCEEDED = "SELECT count(*) FROM absurd.t_default WHERE state = 'completed'"


def five_steps(number, context):
    mark(number)
    for step in range(5):
        context.step(f"s{step}", functools.partial(sum, (step, 1)))


def child(params, context):
    # Its own wait for a child polls and holds a slot. An event lets the parent suspend.
    context.emit_event(params["event"], params["value"] + 1)


def listener(number, context):
    context.await_event(f"go {number}")
    mark(number)


def order(client, number, context):
    value = context.step("first", lambda: mark(number) or number)
    value += context.await_event(f"go {number}")
    children = [{"event": f"child {number} {n}", "value": value + n} for n in range(3)]
    context.step("children", lambda: len([client.spawn("child", one) for one in children]))
    values = [context.await_event(one["event"]) for one in children]
    return context.step("last", lambda: sum(values) + 1)


@functools.cache
def _client():
    client = Absurd(URL)
    for task in (five_steps, child, listener):
        client.register_task(task.__name__)(task)
    client.register_task("order")(functools.partial(order, client))
    return client


def fill(jobs, task="five_steps"):
    with psycopg.connect(URL, autocommit=True) as db:
        db.execute(absurdctl.BUNDLED_SCHEMA_SQL)
    client = _client()
    client.create_queue()
    for number in range(jobs):
        client.spawn(task, number)


def fill_orders(count):
    fill(count, "order")
    for number in range(count):
        _client().emit_event(f"go {number}", 1)


def have_succeeded(count):
    return count_of(SUCCEEDED) == 4 * count


def listen(number):
    _client().spawn("listener", number)
    return lambda: _client().emit_event(f"go {number}", 1)


if __name__ == "__main__":
    _client().start_worker(batch_size=50, poll_interval=0.02)
