"""The program that a worker's child process runs."""

import atexit
import os
import signal
import socket
import sys
from typing import NoReturn

from tarry._loading import load_app
from tarry._worker import logs, protocol
from tarry._worker.child.runner import Runner

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def _restore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def main(spec: str, log_style: str, log_level: str, fd: str, slots: str) -> NoReturn:
    # Service managers signal every process, but only the supervisor may end a child. A handler,
    # since SIG_IGN would pass on to the programs that jobs start.
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=_restore_signals)
    sock = socket.socket(fileno=int(fd))
    sock.set_inheritable(False)
    app = load_app(spec)
    logs.configure(log_style or None, log_level)
    runner = Runner(app._engine, int(slots), lambda event: protocol.send(sock, event))
    runner.start()
    for command in protocol.receive(sock, protocol.Command):
        runner.handle_command(command)
    atexit._run_exitfuncs()  # as on a normal exit, which would wait for any thread that a job left
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
