"""`tarry worker --reload`: a worker that restarts when a source file in this folder changes."""

import contextlib
import logging
import subprocess
import sys
import time
from collections.abc import Generator
from pathlib import Path

from tarry._worker.platform.posix import GroupKiller

log = logging.getLogger("tarry")

_CHECK_EVERY_MS = 300


def run_with_reload(arguments: list[str], signals: list[int]) -> None:
    reaper = GroupKiller()
    with contextlib.closing(_watch_sources()) as changes:
        while not signals:
            next(changes)  # the watch must be active, and hold no old changes, before the import
            command = [sys.executable, "-m", "tarry", *arguments]
            worker = subprocess.Popen(command, start_new_session=True)
            reaper.watch(worker.pid)
            # A worker that fails, for example on a syntax error, starts again at the next change.
            while not signals and worker.poll() != 0:
                if next(changes):
                    log.info("A source file changed, so the worker restarts")
                    break
            finished = worker.poll() == 0
            worker.terminate()
            while worker.poll() is None:
                time.sleep(0.05)
                if len(signals) > 1:
                    worker.terminate()
            reaper.forget(worker.pid)
            if finished:
                break
    reaper.close()


def _watch_sources() -> Generator[bool, None, None]:
    """Yield a few times each second whether a source file has changed."""
    import watchfiles

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    root = Path.cwd()
    # Its own filter is not used. It would yield nothing while only a database or a log changes.
    for changes in watchfiles.watch(
        root,
        watch_filter=None,
        debounce=_CHECK_EVERY_MS,
        rust_timeout=_CHECK_EVERY_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield any(_is_source(root, Path(path)) for _, path in changes)


def _is_source(root: Path, path: Path) -> bool:
    """Whether it is a Python file outside hidden folders and virtual environments."""
    return path.suffix == ".py" and not any(
        folder.name.startswith(".")
        or folder.name == "node_modules"
        or (folder / "pyvenv.cfg").exists()
        for folder in path.parents
        if root in folder.parents
    )
