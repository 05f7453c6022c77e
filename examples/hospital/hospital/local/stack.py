"""The example's processes: web servers and workers, with the stand-ins and a seeded database."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self, TypeVar

import httpx
import psutil
from sqlalchemy.exc import SQLAlchemyError

import tarry
from hospital import seed, settings
from hospital.local.standins import StandIns
from hospital.models import connect

T = TypeVar("T")

HOST = "127.0.0.1"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Failed(Exception):
    """Something that should have happened did not."""


class Process:
    def __init__(self, log: Path, env: Mapping[str, str], *arguments: str) -> None:
        self.log, self.killed = log, False
        with log.open("wb") as output:
            # In a session of its own, so that Ctrl-C reaches only the stack, which then stops it.
            self.popen = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.popen.poll() is None:
                root = psutil.Process(self.popen.pid)
                return [root, *root.children(recursive=True)]
        return []

    def kill(self) -> None:
        """SIGKILL for it and all that it started, as when a host dies."""
        self.killed = True
        _kill(self.family())
        self.popen.wait()


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Stack:
    """`environ` is what the processes see. Stand-ins and a temporary database fill its gaps."""

    def __init__(self, environ: Mapping[str, str], **sizes: int) -> None:
        self._environ, self._sizes = environ, sizes
        self.processes: list[Process] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="hospital-")))
            self.standins = stack.enter_context(StandIns(self.folder))
            urls = settings.urls(self._environ, f"sqlite:///{self.folder}/hospital.db")
            self.env = {**self.standins.settings, **self._environ}
            self.env["TARRY_URL"], self.env["HOSPITAL_DATABASE_URL"] = urls
            self.env["no_proxy"] = ",".join([HOST, self.env.get("no_proxy", "")])
            self.database = connect(urls[1])
            stack.callback(self.database.dispose)
            seed.seed(self.database, **self._sizes)
            self.tokens = seed.issue_tokens(self.database)
            stack.callback(self._stop)
            self._exit = stack.pop_all()
        return self

    def _start(self, kind: str, *arguments: str) -> Process:
        log = self.folder / f"{len(self.processes) + 1}-{kind}.log"
        with _signals_held():
            self.processes.append(Process(log, self.env, *arguments))
        return self.processes[-1]

    def start_worker(self, *options: str) -> Process:
        options = ("--processes", "1", "--grace", "1", *options)
        return self._start("worker", "tarry", "worker", "hospital.tasks:app", *options)

    def start_web(self, port: int = 0) -> str:
        """Gives its address, which may not answer yet."""
        with socket.create_server((HOST, port)) as probe:
            port = probe.getsockname()[1]
        place = ["--host", HOST, "--port", str(port), "--timeout-graceful-shutdown", "1"]
        # At the default, which is httpx's too, it closes a connection just as a client reuses it.
        self._start("web", "uvicorn", "hospital.web:api", *place, "--timeout-keep-alive", "300")
        return f"http://{HOST}:{port}"

    def client(self, address: str, user: str) -> httpx.Client:
        """A signed-in client, once the address answers."""
        headers = {"Authorization": f"Bearer {self.tokens[user]}"}
        client = httpx.Client(base_url=address, headers=headers, timeout=60, trust_env=False)
        self._exit.enter_context(client)

        def answers() -> bool:
            with contextlib.suppress(httpx.ConnectError):
                return client.post("/session").raise_for_status().is_success
            return False

        self.until(answers, "the web server to start")
        return client

    def check(self) -> None:
        for process in self.processes:
            if process.popen.poll() is not None and not process.killed:
                raise Failed(f"{process.log.stem} has stopped:\n{process.output()[-3000:]}")

    def until(self, condition: Callable[[], T | None], what: str, timeout: float = 150) -> T:
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            self.check()
            if time.monotonic() > deadline:
                raise Failed(f"waited {timeout:g} s for {what}")
            time.sleep(0.1)
        return value

    def _stop(self) -> None:
        everyone = [member for process in self.processes for member in process.family()]
        for process in self.processes:
            process.popen.terminate()
        deadline = time.monotonic() + 10
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(max(deadline - time.monotonic(), 0))
            process.kill()
        _kill(everyone)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        with _signals_held(), self._exit:
            # The log that shows the cause will be deleted.
            if isinstance(error, httpx.HTTPStatusError):
                self._stop()
                logs = [process.output() for process in self.processes]
                causes = [log[log.find("Traceback") :] for log in logs if "Traceback" in log]
                raise Failed("\n".join([str(error), *causes])) from error


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Delay Ctrl-C. In the middle of starting or stopping, it would leave a process running."""
    held: list[int] = []
    before = {number: signal.signal(number, lambda n, _: held.append(n)) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if held:
        signal.raise_signal(held[0])


def run(main: Callable[[], None]) -> None:
    """For a command: any signal to stop unwinds as Ctrl-C does, and errors get no traceback."""
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (Failed, OSError, httpx.HTTPError, SQLAlchemyError, tarry.TarryError) as error:
        sys.exit(f"Failed: {error}")
