"""A Celery project with results on Redis: Celery's prefork worker, and tarry's in its place."""

import argparse
import importlib
import os
import statistics
import time

import redis
from celery import chord

from benchmarks import figures, stopwatch
from benchmarks.harness import Workers, drain_seconds, succeeded, table
from benchmarks.trial import trial
from tarry.contrib.celery import app_of

PROJECT = "benchmarks.peers.celery_project"
COMMANDS = {
    "celery": f"celery -A {PROJECT} worker -c 2 -l WARNING --without-gossip --without-mingle",
    "tarry": f"tarry worker {PROJECT}:app -p 2 --log-level warning",
}
# How many tasks give each worker a drain of about three seconds, by `acks_late`.
TASKS = {
    ("celery", True): 2000,
    ("celery", False): 2000,
    ("tarry", True): 16000,
    ("tarry", False): 5000,
}
MEMBERS = 1000
ROWS = {
    "drain_late": ("Drain, with `acks_late`", "tasks a second", True, "drain"),
    "drain": ("Drain, by default", "tasks a second", False, "drain"),
    "chord_late": ("Chord of 1,000, with `acks_late`", "ms", True, "chord"),
    "chord": ("Chord of 1,000, by default", "ms", False, "chord"),
    "delay": ("`delay()`", "µs", True, "delay"),
}


def measure(worker, acks_late):
    os.environ["BENCH_SCHEME"] = "tarry+" if worker == "tarry" else ""
    os.environ["BENCH_ACKS_LATE"] = "1" if acks_late else ""
    project, count = importlib.import_module(PROJECT), TASKS[worker, acks_late]
    project.job.delay(0)  # which connects
    start = time.monotonic()
    for number in range(1, count):
        project.job.delay(number)
    found = {"delay": 1e6 * (time.monotonic() - start) / (count - 1)}

    client = redis.Redis.from_url(stopwatch.URL)
    before = client.dbsize()

    def has_results():
        if worker == "tarry":  # a result is stored with its job's success
            return succeeded(app_of(project.app)) == count
        return client.dbsize() >= before + count - 1  # the queue's own key is gone

    with Workers([COMMANDS[worker].split()]):
        found["drain"] = count / drain_seconds(count, has_results, limit=60)
        numbers, start = range(count, count + MEMBERS), time.monotonic()
        result = chord([project.job.s(number) for number in numbers])(project.total.s())
        if result.get(timeout=60) != sum(numbers):
            raise AssertionError("the chord has a wrong result")
        found["chord"] = 1000 * (time.monotonic() - start)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = {case: [] for case in sorted(TASKS, key=lambda case: case[1])}
    for _ in range(parser.parse_args().rounds):
        for case, results in rounds.items():
            results.append(trial(measure, "redis", *case))
    lines = []
    for name, (title, unit, acks_late, key) in ROWS.items():
        theirs, ours = ([r[key] for r in rounds[worker, acks_late]] for worker in COMMANDS)
        pairs = zip(ours, theirs, strict=True) if key == "drain" else zip(theirs, ours, strict=True)
        ratios = [a / b for a, b in pairs]
        figures.put("redis", {f"celery_projects.{name}.ratio": statistics.median(ratios)})
        medians = (f"{statistics.median(values):,.0f}" for values in (theirs, ours))
        spread = f"{min(ratios):.1f}-{max(ratios):.1f}x"
        lines.append((title, unit, *medians, f"{statistics.median(ratios):.1f}x", spread))
    print(table(("Measure", "Unit", "Celery", "tarry", "tarry is faster by", "Range"), lines))


if __name__ == "__main__":
    main()
