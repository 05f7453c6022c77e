"""A server on a reserved loopback port, which tests can kill and start again."""

import atexit
import contextlib
import glob
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.waiting import until

if psutil.WINDOWS:
    from tarry._win32 import lock_file
else:
    import fcntl

HOST = "127.0.0.1"
_reservations = {}


class Missing(Exception):
    """A program that a test needs is not installed. Fixtures turn this into a skip."""


def binary(name, package):
    """The path of a program. $TARRY_TEST_BIN is searched first, to try other versions.

    With $TARRY_TEST_BARE set, every program counts as missing.
    """
    folders = [os.environ.get("TARRY_TEST_BIN", ""), os.environ["PATH"], "/usr/sbin"]
    folders += sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    if not found or os.environ.get("TARRY_TEST_BARE"):
        raise Missing(f"{name} is not installed: apt-get install {package}")
    return found


def free_port():
    """Reserve a port until this process ends. It refuses connections until a server takes it.

    A socket stays bound to the port, so Linux gives it to no one who asks for any free port.
    A server that sets SO_REUSEADDR, as nearly all do, can still listen on it.
    """
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind((HOST, 0))
    port = sock.getsockname()[1]
    _reservations[port] = sock
    if not psutil.LINUX:  # other systems would refuse the server too
        _release_port(port)
    return port


def _release_port(port):
    if sock := _reservations.pop(port, None):
        sock.close()


@atexit.register
def _release_all_ports():
    for port in list(_reservations):
        _release_port(port)


@contextlib.contextmanager
def file_lock(path, shared=False):
    """Wait for a lock between processes. The system releases it if its holder dies."""
    with open(path, "a+") as file:
        if psutil.WINDOWS:  # only the servers need a shared lock, and none runs there
            lock_file(file.fileno(), wait=True)
        else:  # unlike flock, a forked child doesn't keep it
            fcntl.lockf(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


class Server:
    """Subclasses give `command()` and `answers()`, and `prepare()` if there is data to create."""

    account = None  # databases refuse to run as root, so root runs them as this user
    has_own_session = False
    settings = ()
    # A test run changes these two. Benchmarks and the full chaos run keep `durable`.
    durable = True  # False turns fsync off and makes buffers small. A kill still loses nothing.
    run_folder = None  # what all the processes of a test run share

    def __init__(self, *settings):
        self.settings = (*self.settings, *settings)
        self.user = self.account if os.geteuid() == 0 else None
        self.port = free_port()
        self.path = None
        self.process = None

    def prepare(self):
        pass

    def command(self):
        raise NotImplementedError

    def answers(self):
        raise NotImplementedError

    def environment(self):
        return None

    def run(self, argv):
        done = subprocess.run(argv, cwd=self.path, user=self.user, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def create_data(self, argv, variant=()):
        """Make the folder "data" with `argv`. A test run does that once, and then copies it.

        `variant` holds the options that change what `argv` creates.
        """
        if self.run_folder is None:
            self.run(argv)
            return
        name = hashlib.sha256(repr((argv[0], variant)).encode()).hexdigest()[:16]
        template = self.run_folder / f"data-{name}"
        with file_lock(template.with_suffix(".lock")):
            if not template.exists():
                self.run(argv)
                (self.path / "data").rename(template)
        subprocess.run(["cp", "-a", template, self.path / "data"], check=True)

    def log(self):
        return (self.path / "server.log").read_text(errors="replace")

    def start(self):
        with open(self.path / "server.log", "a") as log:
            self.process = subprocess.Popen(
                self.command(),
                cwd=self.path,
                user=self.user,
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=self.has_own_session,
            )
        until(lambda: self.process.poll() is not None or self.answers(), 180, self.log)
        assert self.process.poll() is None, self.log()

    def kill(self):
        """SIGKILL the server and its children, as a crash would."""
        if self.process is None or self.process.poll() is not None:
            return
        root = psutil.Process(self.process.pid)
        root.send_signal(signal.SIGSTOP)
        until(lambda: is_stopped(root) or not alive(root))  # till then it can start another child
        children = root.children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.wait()
        until(lambda: not any(map(alive, children)))

    def __getstate__(self):
        """A copy in another process can connect to the server, but doesn't own its process."""
        return vars(self) | {"process": None}

    def __enter__(self):
        self.path = Path(tempfile.mkdtemp(prefix="tarry-test-"))
        try:
            if self.user:
                shutil.chown(self.path, self.user)
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.path, ignore_errors=True)
        _release_port(self.port)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_stopped(process):
    """A signal reaches each thread in its own time. Only Linux shows a thread's state."""
    ids = [thread.id for thread in process.threads()] if psutil.LINUX else [process.pid]
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(psutil.Process(id).status() == psutil.STATUS_STOPPED for id in ids)
