"""`tarry copy`, `export` and `import` of a large store, timed as whole commands."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tarry
from benchmarks import figures
from benchmarks.figures import show
from benchmarks.filling import fill
from benchmarks.harness import table
from benchmarks.servers import STORES, parser_with_stores, server

JOBS = 1_000_000
ROWS = {"copy": "`copy` from SQLite", "export": "`export`", "import": "`import`"}


def make_source(url):
    """In another process, because a command's peak memory starts at that of its parent."""
    with contextlib.closing(tarry.App(url)) as app:
        fill(app, finished=JOBS // 2, scheduled=JOBS // 4)
        task = app.task(lambda number: None, name="waiting")
        for first in range(0, JOBS // 4, 10_000):
            app.enqueue_many([task.prepare(number) for number in range(first, first + 10_000)])


def command(*arguments):
    """Its seconds, and its peak RSS in MiB."""
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "tarry", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"tarry {arguments[0]} failed")
    peak = usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
    return {"seconds": time.monotonic() - began, "mib": peak}


def keep(name, store, url, found):
    with contextlib.closing(tarry.App(url)) as app:
        if sum(sum(states.values()) for states in app.counts().values()) != JOBS:
            sys.exit(f"{store} does not hold every job after {name}")
    figures.put(store, {f"moving.{name}.{key}": value for key, value in found.items()})


def main():
    parser = parser_with_stores(__doc__)
    parser.add_argument("--only", nargs="+", default=["copy", "file"], choices=["copy", "file"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, file = f"sqlite:///{folder}/source.db", str(Path(folder, "export"))
        script = f"from benchmarks.moving import make_source; make_source({source!r})"
        subprocess.run([sys.executable, "-c", script], check=True)
        for store in args.stores if "copy" in args.only else ():
            with server(store) as target:
                keep("copy", store, target.url, command("copy", source, target.url))
            command("reopen", "--url", source)
        if "file" in args.only:
            keep("export", "sqlite", source, command("export", file, "--url", source))
            with server("sqlite") as target:
                keep("import", "sqlite", target.url, command("import", file, "--url", target.url))

    def cell(name, store):
        if figures.get(f"moving.{name}.seconds", store) is None:
            return "-"
        seconds, mib = (show(f"moving.{name}.{key}", store, ".0f") for key in ("seconds", "mib"))
        return f"{seconds} s, {mib} MiB"

    rows = [(title, *(cell(name, store) for store in STORES)) for name, title in ROWS.items()]
    print(table(("1,000,000 jobs", *STORES), rows))


if __name__ == "__main__":
    main()
