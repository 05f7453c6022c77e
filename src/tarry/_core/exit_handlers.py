"""The only place that uses a private part of `atexit`."""

import atexit


def run_exit_handlers() -> None:
    """Call the functions that are registered with `atexit`, as a normal exit does.

    A process calls this before `os._exit`. A normal exit would first wait for every thread.
    """
    atexit._run_exitfuncs()
