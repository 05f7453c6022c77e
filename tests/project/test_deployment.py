"""The systemd unit, the Kubernetes manifest and the example's compose.yaml suit a real worker."""

import configparser
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tarry._cli.worker import worker
from tests.support.server import binary

ROOT = Path(__file__).parents[2]
(PAGE,) = [path.read_text() for path in (ROOT / "docs").rglob("deployment.md")]
TIME_AFTER_GRACE = int(re.search(r"`--grace` plus (\d+) s", PAGE)[1])


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def worker_options(argv):
    """Parse a command as `tarry worker` does, so an option that it doesn't have fails here."""
    assert [Path(argv[0]).name, argv[1]] == ["tarry", "worker"]
    return worker.make_context("worker", argv[2:]).params


def time_to_stop(argv):
    return worker_options(argv)["grace"] + TIME_AFTER_GRACE


def test_the_unit_waits_for_the_network_and_survives_a_killed_child():
    unit = configparser.ConfigParser()
    unit.read_string(block("ini"))
    service = unit["Service"]
    assert unit["Unit"]["Wants"] == unit["Unit"]["After"] == "network-online.target"
    assert (service["OOMPolicy"], service["KillMode"]) == ("continue", "mixed")
    assert int(service["TimeoutStopSec"]) >= time_to_stop(shlex.split(service["ExecStart"]))


@pytest.mark.slow
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "tarry.service"
    unit.write_text(re.sub(r"(?<=ExecStart=)\S+", sys.executable, block("ini")))
    command = [binary("systemd-analyze", "systemd"), "verify", unit]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    # For an unknown key or value, it only prints a warning.
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr


def test_the_manifest_allows_time_to_stop_and_probes_the_workers_port():
    pod = yaml.safe_load(block("yaml"))["spec"]
    (container,) = pod["containers"]
    assert pod["terminationGracePeriodSeconds"] >= time_to_stop(container["command"])
    assert (
        f"--probe=0.0.0.0:{container['livenessProbe']['httpGet']['port']}" in container["command"]
    )


def test_the_examples_compose_file_allows_time_to_stop():
    compose = yaml.safe_load((ROOT / "examples/hospital/compose.yaml").read_text())
    service = compose["services"]["worker"]
    allowed = int(service["stop_grace_period"].removesuffix("s"))
    assert allowed >= time_to_stop(shlex.split(service["command"]))
