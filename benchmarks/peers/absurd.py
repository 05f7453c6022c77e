"""Four processes of one connection each, batches of 50 and a poll every 20 ms."""

import functools

import absurdctl
import psycopg
from absurd_sdk import Absurd

from benchmarks.stopwatch import URL, mark

WORKERS = [["python", "-m", "benchmarks.peers.absurd"]] * 4
SUCCEEDED = "SELECT count(*) FROM absurd.t_default WHERE state = 'completed'"


def five_steps(number, context):
    mark(number)
    for step in range(5):
        context.step(f"s{step}", functools.partial(sum, (step, 1)))


def _client():
    client = Absurd(URL)
    client.register_task("five_steps")(five_steps)
    return client


def fill(jobs):
    with psycopg.connect(URL, autocommit=True) as db:
        db.execute(absurdctl.BUNDLED_SCHEMA_SQL)
    client = _client()
    client.create_queue()
    for number in range(jobs):
        client.spawn("five_steps", number)
    client.close()


if __name__ == "__main__":
    _client().start_worker(batch_size=50, poll_interval=0.02)
