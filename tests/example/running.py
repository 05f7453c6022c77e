"""The example as real processes."""

import contextlib
import os
import subprocess
import sys

import psutil

from tests.support.server import alive


def environment(**settings):
    ours = ("TARRY_", "HOSPITAL_")
    return {k: v for k, v in os.environ.items() if not k.startswith(ours)} | settings


class Command:
    """`python -m module`. It keeps track of the processes that the command starts."""

    def __init__(self, module, folder, **settings):
        self._log = folder / "output"
        self.temporary = folder / "temporary"
        self.temporary.mkdir()
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [sys.executable, "-u", "-m", module],
                cwd=folder,
                env=environment(TMPDIR=str(self.temporary), **settings),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._seen = set()

    def output(self):
        return self._log.read_text()

    def running(self):
        """Whether it still runs. Call it often: it notes each process that it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.popen.poll() is None:
                self._seen.update(psutil.Process(self.popen.pid).children(recursive=True))
        return self.popen.poll() is None

    def left_behind(self):
        assert self._seen
        return list(filter(alive, self._seen))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.running()
        self.popen.kill()
        self.popen.wait()
        for process in self._seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
