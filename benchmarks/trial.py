"""Running a function in a process of its own, which has the store's URL and a fresh stopwatch."""

import importlib
import json
import sys
import time

from benchmarks.harness import in_subprocess
from benchmarks.servers import server


def trial(function, store, *args):
    """The function's result, on a fresh server."""
    module = function.__globals__["__spec__"].name
    start = time.monotonic()
    with server(store) as fresh:
        call = (module, function.__name__, json.dumps(args))
        result = json.loads(in_subprocess("benchmarks.trial", fresh.url, *call))
    shown = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    took = f"({time.monotonic() - start:.1f} s)"
    print(store, function.__name__, *args, shown, took, file=sys.stderr)
    return result


if __name__ == "__main__":
    module, name, args = sys.argv[1:]
    print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(args))))
