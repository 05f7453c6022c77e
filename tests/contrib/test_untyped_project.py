"""A Django project with no annotations, on a real worker."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parent / "untyped_project"


@pytest.mark.slow
def test_untyped_tasks_and_cached_functions_work_as_they_are_written(tmp_path):
    env = {key: value for key, value in os.environ.items() if not key.startswith("TARRY_")}
    done = subprocess.run(
        [sys.executable, PROJECT / "check.py"],
        env=env | {"PYTHONPATH": str(PROJECT), "DJANGO_SETTINGS_MODULE": "shop.settings"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stdout + done.stderr
