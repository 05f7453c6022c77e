"""`tarry worker --reload`: a worker that restarts when the source under this folder changes."""

import contextlib
import logging
import os
import subprocess
import sys
import time

from tarry._worker.killing import Reaper

log = logging.getLogger("tarry")


def run_with_reload(arguments: list[str], signals: list[int]) -> None:
    reaper = Reaper()
    while not signals:
        sources = _sources()
        command = [sys.executable, "-m", "tarry", *arguments]
        worker = subprocess.Popen(command, start_new_session=True)
        reaper.watch(worker.pid)
        # A worker that fails, as on a syntax error, is left down until the next change.
        while not signals and worker.poll() != 0 and _sources() == sources:
            time.sleep(0.3)
        finished = worker.poll() == 0
        if not signals and not finished:
            log.info("A source file changed, so restarting")
        worker.terminate()
        while worker.poll() is None:
            time.sleep(0.05)
            if len(signals) > 1:
                worker.terminate()
        reaper.forget(worker.pid)
        if finished:
            break
    reaper.close()


def _sources() -> dict[str, int]:
    found = {}
    for folder, subfolders, names in os.walk("."):
        skipped = "pyvenv.cfg" in names
        subfolders[:] = [
            name for name in subfolders if not (skipped or name[0] == "." or name == "node_modules")
        ]
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError):
                found[path] = os.stat(path).st_mtime_ns
    return found
