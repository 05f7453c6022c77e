"""`tarry worker --reload`: a worker that restarts when a source file in this folder changes."""

import contextlib
import logging
import time
from collections.abc import Generator
from pathlib import Path

from tarry._worker.platform import system

log = logging.getLogger("tarry")

_CHECK_EVERY_MS = 300


def run_with_reload(arguments: list[str], signals: list[None]) -> None:
    starter = system.starter(["-m", "tarry", *arguments])
    with contextlib.closing(_watch_sources()) as changes:
        while not signals:
            next(changes)  # the watch must be active, and hold no old changes, before the import
            worker = starter.start_worker()
            # A worker that fails, for example on a syntax error, starts again at the next change.
            while not signals and worker.poll() != 0:
                if next(changes):
                    log.info("A source file changed, so the worker restarts")
                    break
            finished = worker.poll() == 0
            worker.request_stop()
            while worker.poll() is None:
                time.sleep(0.05)
                if len(signals) > 1:
                    worker.request_stop()
            worker.close()
            if finished:
                break
    starter.close()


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
