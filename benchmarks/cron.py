"""How late a tick's job starts on an idle worker, and what waiting schedules cost it.

python -m benchmarks.cron [--stores sqlite ...] [--ticks 100] [--schedules 10000] [--idle 10]
"""

import argparse
import math
import os
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

import tarry
from benchmarks.harness import Workers, table, wait_for
from benchmarks.servers import STORES, server

EVERY = 0.15
WARM_UP = 5


def make_app():
    """The worker's app. The store is on this host, so its clock is the job's own."""
    app = tarry.App()

    @app.task(name="beat")
    def beat() -> None:
        late = time.time() - tarry.current().tick.timestamp()
        with open(os.environ["BENCH_LATENESS"], "a") as file:
            file.write(f"{late}\n")

    # Many different expressions, none of which comes due during the run.
    month = (time.gmtime().tm_mon + 5) % 12 + 1
    for n in range(int(os.environ["BENCH_SCHEDULES"])):
        app.schedule(
            f"idle-{n}", beat, cron=f"{n % 60} {n // 60 % 24} {n // 1440 % 28 + 1} {month} *"
        )
    return app


def measure(url, ticks, schedules, idle):
    with tempfile.NamedTemporaryFile() as file:
        os.environ.update(
            TARRY_URL=url,
            TARRY_NAMESPACE=f"b{uuid.uuid4().hex[:12]}",
            BENCH_LATENESS=file.name,
            BENCH_SCHEDULES=str(schedules),
        )
        command = [sys.executable, "-m", "tarry", "worker", "benchmarks.cron:app", "-p", "1"]

        def lateness():
            return [float(line) for line in Path(file.name).read_text().split("\n")[:-1]]

        with closing(tarry.App()) as app, Workers([command]) as workers:
            beat = app.task(name="beat")(lambda: None)
            wait_for(lambda: len(app.schedules.all()) == schedules, 0.5)
            app.schedules.add("beat", beat, every=EVERY, catch_up="all", overlap=True)
            # Counted from a tick that was on time, so that start-up is over.
            wait_for(lambda: min(lateness(), default=1) < 1, 0.5)
            skip = len(lateness()) + WARM_UP
            wait_for(lambda: len(lateness()) >= skip + ticks, 0.5)
            app.schedules.remove("beat")
            late = sorted(lateness()[skip : skip + ticks])
            time.sleep(1)
            cpu, start = workers.cpu(), time.monotonic()
            time.sleep(idle)
            share = (workers.cpu() - cpu) / (time.monotonic() - start)
    p50, p99 = (late[math.ceil(len(late) * part) - 1] * 1000 for part in (0.5, 0.99))
    return f"{p50:.1f} ms", f"{p99:.1f} ms", f"{share:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stores", nargs="+", default=STORES, choices=STORES)
    parser.add_argument("--ticks", type=int, default=100)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--idle", type=float, default=10, help="seconds over which CPU is measured")
    options, rows = parser.parse_args(), []
    for store in options.stores:
        print(f"Measuring {store}", file=sys.stderr)
        with server(store) as running:
            figures = measure(running.url, options.ticks, options.schedules, options.idle)
        rows.append([store, *figures])
    idle = f"Idle worker with {options.schedules:,} schedules, share of a core"
    print(table(["Store", "Tick to job start, p50", "p99", idle], rows))


if __name__ == "__main__":
    main()
elif "BENCH_SCHEDULES" in os.environ:
    app = make_app()
