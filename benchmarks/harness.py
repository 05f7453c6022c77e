"""Starting workers, timing drains and printing tables, for all benchmarks of jobs."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import stopwatch

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def environment(url):
    """The variables by which a process finds the store and a fresh stopwatch."""
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(stopwatch.SIZE)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        yield os.environ | {"BENCH_URL": url, "BENCH_STOPWATCH": file.name, "PATH": path}


class Workers:
    def __init__(self, commands):
        self._commands = commands

    def __enter__(self):
        self._log = tempfile.TemporaryFile("w+")
        self._roots = [
            psutil.Popen(command, cwd=ROOT, stdout=self._log, stderr=self._log)
            for command in self._commands
        ]
        return self

    def processes(self):
        return [p for root in self._roots for p in (root, *root.children(recursive=True))]

    def memory(self):
        """Summed RSS in MiB."""
        return sum(process.memory_info().rss for process in self.processes()) / 2**20

    def pss(self):
        """In MiB. A page that several processes share counts once."""
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 2**20

    def cpu(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def __exit__(self, failed, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for root in self._roots:
            root.wait()
        with self._log as log:
            if failed:
                log.seek(0)
                print(log.read()[-3000:], file=sys.stderr)


def wait_for(condition, pause=0.02, limit=600):
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark made no progress")
        time.sleep(pause)
    return time.monotonic()


def drain_seconds(total, settled=None, limit=600):
    """From the first job's start until every outcome is stored, or else to the last job's start."""
    watch = stopwatch.shared
    # A cheap check, while many jobs are left.
    wait_for(lambda: watch.counts[max(total - 200, 0)], 0.01, limit)
    wait_for(lambda: not watch.pending(total), 0.01, limit)
    end = wait_for(settled, 0.01, limit) if settled else max(watch.starts[:total])
    if watch.counts[:total].tobytes().count(1) != total:
        raise AssertionError("a job ran more than once")
    return end - min(watch.starts[:total])


def succeeded(app):
    """How many jobs have succeeded. It raises if any has ended in another way."""
    queues = app.counts().values()
    if any(states.get("failed") or states.get("cancelled") for states in queues):
        raise AssertionError("a job did not succeed")
    return sum(states.get("succeeded", 0) for states in queues)


def in_subprocess(module, url, *args):
    """Run a module with a fresh stopwatch, and return the last line that it prints."""
    with environment(url) as env:
        command = [sys.executable, "-m", module, *map(str, args)]
        done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode().splitlines()[-1]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
