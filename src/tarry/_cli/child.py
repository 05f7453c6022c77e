"""The program that a worker's child process runs."""

import os
import signal
import socket
import sys
from functools import partial
from typing import NoReturn

from tarry._core.exit_handlers import run_exit_handlers
from tarry._loading import load_app
from tarry._stores.common.turns import Turns
from tarry._worker import logs, protocol
from tarry._worker.child.isolated import IsolatedRunner
from tarry._worker.child.main_thread import MainThreadRunner
from tarry._worker.child.runner import Runner
from tarry._worker.platform import fork_server
from tarry._worker.platform.permits import PermitTaker

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def _restore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def main(spec: str, log_style: str, log_level: str, fds: str, slots: str) -> NoReturn:
    # Service managers signal every process, but only the supervisor may end a child. A handler,
    # since SIG_IGN would pass on to the programs that jobs start.
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    if slots == fork_server.FLAG:
        sys.argv[-2:] = fds, slots = fork_server.serve(int(fds))
    os.register_at_fork(after_in_child=_restore_signals)
    socket_fd, _, permits_fd = fds.partition(",")  # only an isolated child has permits
    permits = PermitTaker(int(permits_fd)) if permits_fd else None
    sock = socket.socket(fileno=int(socket_fd))
    sock.set_inheritable(False)
    Turns.at_once = 2
    app = load_app(spec, for_worker=True)
    configure_logs = partial(logs.configure, log_style or None, log_level)
    configure_logs()
    app._engine.on_start.append(configure_logs)  # an earlier hook may replace the handlers
    send, commands = partial(protocol.send, sock), protocol.receive(sock, protocol.Command)
    runner: Runner
    if slots == "1":
        engine = app._engine
        runner = (
            IsolatedRunner(engine, send, permits) if permits else MainThreadRunner(engine, send)
        )
        runner.start()
        runner.serve(commands)
    else:
        runner = Runner(app._engine, int(slots), send)
        runner.start()
        for command in commands:
            runner.handle_command(command)
    runner.run_stop_hooks()
    run_exit_handlers()  # as on a normal exit, which would wait for any thread that a job left
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
