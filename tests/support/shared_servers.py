"""One server per store for a whole test run, however many runners it has.

The first test that needs a server starts an owner process, which runs this module. The owner starts
the server and then waits for a file lock that pytest's main process holds. So the server outlives
any one runner, and it stops when the run ends, even if pytest is killed.
"""

import contextlib
import functools
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import backends
from tests.support.server import Missing, Server, file_lock

_ROOT = Path(__file__).parents[2]
_owners = []  # Python warns if it collects a `Popen` that is still running
_CHANGES_THE_SERVER = re.compile(
    r"\s*(SET\s+(GLOBAL|PERSIST|@@GLOBAL)|ALTER\s+SYSTEM|CONFIG SET|SCRIPT FLUSH|FLUSH(ALL|DB)"
    # PostgreSQL keeps privileges in the object's own row, and two changes of one row conflict.
    r"|(GRANT|REVOKE|ALTER|COMMENT)\b.*\b(SCHEMA\s+public|DATABASE\s+postgres)\b)",
    re.IGNORECASE | re.DOTALL,
)


@contextlib.contextmanager
def run_folder():
    """The folder of one test run. Leaving the block stops the run's servers and waits for that."""
    folder = Path(tempfile.mkdtemp(prefix="tarry-run-"))
    try:
        with file_lock(folder / "running"):
            yield folder
    finally:
        with file_lock(folder / "owners"):
            pass
        shutil.rmtree(folder)


class SharedServer:
    """A backend without the calls that would disturb the other tests on it."""

    def __init__(self, server):
        self._server = server

    def __getattr__(self, name):
        assert name not in ("kill", "start", "process"), _needs_private(f"backend.{name}")
        return getattr(self._server, name)

    def sql(self, text, *args, **options):
        assert not _CHANGES_THE_SERVER.match(text), _needs_private(text)
        return self._server.sql(text, *args, **options)

    def ask(self, *command):
        text = " ".join(map(str, command[:2]))
        assert not _CHANGES_THE_SERVER.match(text), _needs_private(text)
        return self._server.ask(*command)


def _needs_private(action):
    return f"`{action}` would disturb other tests. Mark this test @pytest.mark.private_server."


@functools.cache
def get(kind):
    """The run's server of this kind, started on first use. Raises `Missing` if not installed."""
    folder = Server.run_folder
    description = folder / f"{kind}.pickle"
    with file_lock(folder / f"{kind}.lock"):
        if not description.exists():
            description.write_bytes(_start_owner(kind, folder))
    server = pickle.loads(description.read_bytes())
    if isinstance(server, Missing):
        raise server
    return SharedServer(server)


def _start_owner(kind, folder):
    log = folder / f"{kind}.log"
    with open(log, "w") as errors:
        owner = subprocess.Popen(
            [sys.executable, "-m", __name__, kind, folder],
            cwd=_ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            # Ctrl-C must not interrupt it while it stops the server. Nor must the SIGHUP that a
            # mere process group gets, if its parent dies while the server is stopped by a signal.
            start_new_session=True,
        )
    _owners.append(owner)
    with owner.stdout:
        size = owner.stdout.readline()
        assert size, f"The {kind} server did not start:\n{log.read_text()}"
        return owner.stdout.read(int(size))


def _own(kind, folder):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    Server.durable, Server.run_folder = False, folder
    with file_lock(folder / "owners", shared=True), contextlib.ExitStack() as stack:
        try:
            answer = stack.enter_context(backends.backend(kind))
        except Missing as error:
            answer = error
        data = pickle.dumps(answer)
        sys.stdout.buffer.write(b"%d\n%s" % (len(data), data))
        sys.stdout.flush()
        stack.enter_context(file_lock(folder / "running", shared=True))


if __name__ == "__main__":
    _own(sys.argv[1], Path(sys.argv[2]))
