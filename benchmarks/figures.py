"""The latest figures, by name and store. Tables are made from them, so a run can be partial."""

import json
import os
import subprocess
import sys

from benchmarks.harness import ROOT
from benchmarks.trial import trial

FILE = ROOT / "benchmarks/figures.json"
# Only `make bench` sets this. A benchmark that is run by itself changes no file.
KEEP = "BENCH_KEEP_FIGURES"
KEEPING = KEEP in os.environ


def saved():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


latest = saved() if KEEPING else {}
failures = []


def get(name, store):
    return latest.get(name, {}).get(store)


def put(store, values):
    for name, value in values.items():
        latest.setdefault(name, {})[store] = float(f"{value:.4g}")
    _save()


def forget(prefix, store):
    for name, values in latest.items():
        if name.startswith(prefix):
            values.pop(store, None)
    _save()


def _save():
    if KEEPING:
        lines = (f" {json.dumps(name)}: {json.dumps(latest[name])}" for name in sorted(latest))
        FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(name, store, function, *args):
    """Keep the figures of a trial under `name`. If it fails, the other trials still run."""
    forget(f"{name}.", store)
    try:
        put(store, {f"{name}.{key}": value for key, value in trial(function, store, *args).items()})
    except subprocess.CalledProcessError:
        failures.append(f"{name} on {store}")


def exit_if_failed():
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")


def show(name, store, form=",.0f"):
    value = get(name, store)
    return "-" if value is None else format(value, form)
