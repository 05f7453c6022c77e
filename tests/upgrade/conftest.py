"""Processes of the first release and of this tree, on one store."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

FIRST_RELEASE = "95a852b"
HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def old_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    command = ["git", "archive", FIRST_RELEASE, "src/tarry"]
    try:
        archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this needs git, and a clone that has commit {FIRST_RELEASE}: fetch it all")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder / "src"


class Release:
    """Calling it evaluates an expression in a producer process that runs `application.py`.

    The value of an expression that raises one of tarry's errors is the name of the error.
    """

    def __init__(self, name, cluster, old_source, stack):
        self.name, self._cluster, self._stack = name, cluster, stack
        source = old_source if name == "old" else HERE.parents[1] / "src"
        self._env = {"PYTHONPATH": str(source), "OLD_SOURCE": str(old_source)}
        (cluster.folder / "application.py").write_bytes((HERE / "application.py").read_bytes())
        self._producer = None

    def __call__(self, expression):
        if self._producer is None:
            self._producer = subprocess.Popen(
                [sys.executable, "application.py"],
                env=self._cluster.env | self._env,
                cwd=self._cluster.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self._stack.enter_context(self._producer)
            self._stack.callback(self._producer.kill)
            assert self("RELEASE") == self.name
        print(expression, file=self._producer.stdin, flush=True)
        line = self._producer.stdout.readline()
        assert line, f"the {self.name} producer crashed on {expression}"
        return json.loads(line)["value"]

    def worker(self, *flags):
        return self._cluster.worker("application:app", *flags, lease=3, env=self._env)

    def result(self, job_id):
        return self(f"app.job({job_id!r}).result(60)")

    def state(self, job_id):
        return self(f"app.job({job_id!r}).status().state")


@pytest.fixture
def releases(cluster, old_source):
    with contextlib.ExitStack() as stack:
        yield {name: Release(name, cluster, old_source, stack) for name in ("old", "new")}
