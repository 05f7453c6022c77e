"""Run seeds of the simulation, and stop at the first that breaks a promise."""

import argparse
import hashlib
import logging
import multiprocessing
import os
import sys
import traceback
from collections import Counter

from tests.simulation.bugs import BUGS
from tests.simulation.world import simulate


def run(seed):
    try:
        checks, digest = simulate(seed)
    except Exception:
        return [traceback.format_exc()], Counter(), ""
    return checks.violations, checks.seen, digest


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds")
    parser.add_argument("--processes", type=int, default=1, help="how many seeds at once")
    parser.add_argument("--bug", choices=BUGS, help="put a known bug back")
    parser.add_argument("--log", action="store_true", help="show the workers' log")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set of strings depends on it
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    if options.log:
        logging.basicConfig(level="INFO", format="%(message)s")
    if options.bug:
        BUGS[options.bug].start()

    seen, trace = Counter(), hashlib.sha256()
    seeds = range(options.seed, options.seed + options.count)
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        for seed, (violations, checked, digest) in zip(seeds, pool.imap(run, seeds), strict=True):
            if violations:
                print(*violations[:5], sep="\n")
                flags = f"--seed {seed}" + (f" --bug {options.bug}" if options.bug else "")
                sys.exit(f"Seed {seed} failed. Repeat it with: {parser.prog} {flags} --log")
            seen += checked
            trace.update(digest.encode())
    for name, count in sorted(seen.items()):
        print(f"{count:8} checks: {name}")
    print(f"{options.count} seeds passed, with the trace {trace.hexdigest()[:16]}")


main()
