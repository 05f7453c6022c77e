"""Doing the work of an init process, for a worker that is a container's first process."""

import contextlib
import os
import signal

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def fork_under_init() -> None:
    """If this is PID 1, return in a new child, while PID 1 only reaps and forwards signals.

    PID 1 inherits every orphan, such as the programs of a killed job, and each stays a zombie
    until it is reaped. The supervisor cannot do that itself: waiting for any child would take the
    exit statuses of its own children.
    """
    if os.getpid() != 1:
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    if worker := os.fork():
        _reap_until_exit(worker)
    os.setpgid(0, 0)  # or a terminal's Ctrl-C would reach it twice, and end the grace period
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)


def _reap_until_exit(worker: int) -> None:
    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    while True:
        pid, status = os.wait()
        if pid == worker:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)
