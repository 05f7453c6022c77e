"""The program that a worker's child process runs."""

import os
import sys
from functools import partial
from typing import NoReturn

from tarry._cli.streams import use_utf8
from tarry._core.exit_handlers import run_exit_handlers
from tarry._loading import load_app
from tarry._stores.common.turns import Turns
from tarry._worker import logs, protocol
from tarry._worker.child.isolated import IsolatedRunner
from tarry._worker.child.main_thread import MainThreadRunner
from tarry._worker.child.runner import Runner
from tarry._worker.platform import system


def main(spec: str, log_style: str, log_level: str, handles: str, argument: str) -> NoReturn:
    stream, permits, slots = system.connect(handles, argument)
    use_utf8()
    Turns.at_once = 2
    app = load_app(spec, for_worker=True)
    configure_logs = partial(logs.configure, log_style or None, log_level)
    configure_logs()
    app._engine.on_start.append(configure_logs)  # an earlier hook may replace the handlers
    send, commands = partial(protocol.send, stream), protocol.receive(stream, protocol.Command)
    runner: Runner
    if slots == 1:
        engine = app._engine
        runner = (
            IsolatedRunner(engine, send, permits) if permits else MainThreadRunner(engine, send)
        )
        runner.start()
        runner.serve(commands)
    else:
        runner = Runner(app._engine, slots, send)
        runner.start()
        for command in commands:
            runner.handle_command(command)
    runner.run_stop_hooks()
    run_exit_handlers()  # as on a normal exit, which would wait for any thread that a job left
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
