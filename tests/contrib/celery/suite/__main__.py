"""Run Celery's own integration tests against `tarry worker`: `make celery-suite`.

The tests are downloaded, and changed in three ways. An external worker replaces theirs. A failed
test is not run again. And the tests that skip without Celery's Redis backend are run.
"""

import argparse
import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from tests.support import backends
from tests.support.cluster import ROOT, Cluster
from tests.support.server import Server

VERSION = "5.7.0"
SHA256 = "6a5dfcf6662287204f009a02002b9e66c83d4105e47ebabdc7079108772fc6f0"
FILES = ("t/integration/test_tasks.py", "t/integration/test_canvas.py")
PROJECT = f"{__package__}.project"
KNOWN_FAILURES = Path(__file__).with_name("known_failures.txt")

NEEDS_REDIS = re.compile(r"not manager\.app\.conf\.result_backend\.startswith\(\(?.redis.*:")
ABOUT_REDIS = "class test_task_redis_result_backend"


def download(folder):
    archive = folder / f"celery-{VERSION}.tar.gz"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        subprocess.run([*pip, "--no-binary", "celery", f"celery=={VERSION}"], check=True)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        sys.exit(f"{archive} does not have the expected checksum")
    return archive


def extract_tests(archive, folder):
    """Without Celery's package, which would hide the installed one."""
    source = folder / f"celery-{VERSION}"
    with tarfile.open(archive) as tar:
        wanted = [m for m in tar if Path(m.name).parts[1:2] in (("t",), ("pyproject.toml",))]
        tar.extractall(folder, wanted, filter="data")
    for name in FILES:
        classes = re.split(r"(?m)^(?=class )", (source / name).read_text())
        lifted = [c if c.startswith(ABOUT_REDIS) else NEEDS_REDIS.sub("False:", c) for c in classes]
        (source / name).write_text("".join(lifted))
    return source


def start_part(stack, options, store, source, number):
    """Each part has its own namespace and worker, and a Redis that the suite's tasks write to."""
    redis = stack.enter_context(backends.backend("redis"))
    folder = options.folder / f"{options.store}-{number}"
    folder.mkdir(exist_ok=True)
    cluster = Cluster(store.url, f"suite{number}", folder)
    stack.callback(lambda: [process.kill() for process in cluster.processes])
    url = f"tarry+{store.url}"
    cluster.env |= dict.fromkeys(("TEST_BROKER", "CELERY_BROKER_URL"), url)
    cluster.env |= dict.fromkeys(("TEST_BACKEND", "CELERY_RESULT_BACKEND"), url)
    cluster.env |= {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(source)]),
        "REDIS_HOST": "127.0.0.1",
        "REDIS_PORT": str(redis.port),
        "SUITE_PORTS": f"{redis.port},{getattr(store, 'port', 0)}",
        "SUITE_PART": f"{number}/{options.parts}",
    }
    cluster.worker(f"{PROJECT}:app", processes=2).logs("serves")
    plugins = ("celery.contrib.pytest", f"{__package__}.plugin", "no:tarry", "no:django")
    report = folder / "report.xml"
    report.unlink(missing_ok=True)
    argv = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"]
    argv += [f"-p{plugin}" for plugin in plugins] + ["-k", options.k]
    return cluster.start(*argv, *(source / name for name in FILES)), report


def outcomes(report):
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}"
        tags = {child.tag for child in case}
        failed = tags & {"failure", "error"}
        yield name, "failed" if failed else "skipped" if "skipped" in tags else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="postgres", choices=backends.NAMES)
    parser.add_argument("--parts", type=int, default=3, help="how many run side by side")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "tarry-celery"))
    parser.add_argument("-k", default="", help="as for pytest")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    Server.durable = False
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = extract_tests(download(options.folder), scratch)
        store = stack.enter_context(backends.backend(options.store))
        parts = [start_part(stack, options, store, source, n) for n in range(options.parts)]
        for process, _ in parts:
            if process.popen.wait() not in (0, 1, 5):
                sys.exit(process.log())
    results = {}
    for name, outcome in (pair for _, report in parts for pair in outcomes(report)):
        results[name] = "failed" if results.get(name) == "failed" else outcome
    known = {line for line in KNOWN_FAILURES.read_text().splitlines() if "::" in line}
    new = sorted(name for name, outcome in results.items() if outcome == "failed")
    new = [name for name in new if name not in known]
    print(f"{options.store}: {dict(Counter(results.values()))}; logs are in {options.folder}")
    print("".join(f"unexpected failure: {name}\n" for name in new), end="")
    sys.exit(bool(new or not results))


main()
