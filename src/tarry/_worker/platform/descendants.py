"""Finding and killing the programs that a process started."""

import contextlib


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, also those that have left its process group."""
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        root.suspend()  # so that it starts no more
        try:
            for process in root.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        finally:
            root.kill()
