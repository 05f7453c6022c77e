"""A Redis Cluster with partitions: each primary's share, its CPU a job, and an idle worker."""

import argparse
import json
import time

import redis

import tarry
from benchmarks import kinds, stopwatch
from benchmarks.harness import Workers, drain_seconds, in_subprocess, succeeded, table, wait_for
from benchmarks.kinds import app, enqueue, plain
from benchmarks.stopwatch import URL, mark
from tests.support.redis_servers import RedisCluster

JOBS, WORKFLOWS, VALUES = 96_000, 1500, 20_000


@app.task
def part() -> None:
    pass


@app.task
def workflow(number: int) -> None:
    tarry.current().step("first", mark, number)
    tarry.current().gather("parts", [part.prepare()] * 3)


@app.cached(ttl=600, strict=True)
def value(number: int) -> str:
    return "x" * 500


def worker():
    return Workers([["tarry", "worker", f"{__spec__.name}:app", "-p2", "-t8"]])


def _used():
    """Each primary's bytes, CPU seconds and requests so far."""
    found = []
    for node in URL.partition("://")[2].partition("?")[0].split(","):
        with redis.Redis.from_url(f"redis://{node}", protocol=2) as client:
            info = client.info()
        cpu = info["used_cpu_user"] + info["used_cpu_sys"]
        memory = info["used_memory"] - info["mem_clients_normal"] - info["mem_aof_buffer"]
        found.append((memory, cpu, info["total_reads_processed"]))
    return found


def _since(before):
    changes = [
        [b - a for a, b in zip(*pair, strict=True)] for pair in zip(before, _used(), strict=True)
    ]
    return dict(zip(("memory", "cpu", "requests"), zip(*changes, strict=True), strict=True))


def load(kind):
    app.counts()
    before, seconds = _used(), 0
    if kind == "cache":
        for number in (*range(VALUES), *range(VALUES)):
            value(number)
    elif kind == "plain":
        enqueue(kinds.calls(plain, JOBS))
        with worker():
            seconds = drain_seconds(JOBS, lambda: succeeded(app) == JOBS)
    else:
        with worker():
            for number in range(WORKFLOWS):
                workflow.enqueue(number)
            wait_for(lambda: not stopwatch.shared.pending(WORKFLOWS), 0.1, 120)
            wait_for(lambda: succeeded(app) == 4 * WORKFLOWS, 0.1, 120)
    return _since(before) | {"seconds": seconds}


def idle():
    with worker() as workers:
        plain.enqueue(0, 0).result(60)
        time.sleep(2)
        before, cpu = _used(), workers.cpu()
        time.sleep(10)
        used = _since(before)
        return (workers.cpu() - cpu) / 10, sum(used["requests"]) / 10, sum(used["cpu"]) / 10


def trial(function, *args, **shape):
    with RedisCluster("appendfsync everysec", **shape) as servers:
        call = __spec__.name, function.__name__, json.dumps(args)
        return json.loads(in_subprocess("benchmarks.trial", servers.url, *call))


def _shares(amounts):
    return ", ".join(f"{amount / sum(amounts):.0%}" for amount in amounts)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    drains = {count: trial(load, "plain", primaries=count) for count in (1, 3, 6)}
    loads = {
        "Plain jobs": drains[3],
        "Workflows": trial(load, "workflows"),
        "Cache": trial(load, "cache"),
    }
    rows = [(name, _shares(used["memory"]), _shares(used["cpu"])) for name, used in loads.items()]
    print(table(("On three primaries", "Each one's memory", "Each one's CPU"), rows) + "\n")
    rows = []
    for count, used in drains.items():
        each = [1e6 * cpu / JOBS for cpu in used["cpu"]]
        shown = ", ".join(f"{micros:.1f}" for micros in each)
        rows.append((count, f"{JOBS / used['seconds']:,.0f}", shown, f"{sum(each):.0f}"))
    header = "Primaries", "Jobs a second", "Each one's CPU, µs for each job of the whole cluster"
    print(table((*header, "Estimate: busy primaries for 1,000,000 jobs a second"), rows) + "\n")
    rows = []
    for count in (3, 16, 64):
        ours, requests, theirs = trial(idle, partitions=count)
        rows.append((count, f"{requests:.0f}", f"{ours:.1%}", f"{theirs:.1%}"))
    print(
        table(
            ("Partitions", "An idle worker's requests a second", "Its CPU", "The servers' CPU"),
            rows,
        )
    )


if __name__ == "__main__":
    main()
