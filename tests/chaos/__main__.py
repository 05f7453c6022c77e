"""`python -m tests.chaos --store postgres --jobs 100000 --seed 1`

See docs/contributing/chaos.md.
"""

import argparse
import shutil
import signal
import sys
import tempfile

from tests.chaos.run import run
from tests.support import backends
from tests.support.server import Missing


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    stores = [name for name in backends.NAMES if name != "memory"]
    parser.add_argument("--store", choices=stores, default="sqlite")
    parser.add_argument("--jobs", type=int, default=2000, help="the fewest to enqueue")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-fencing", action="store_true", help="show that the checker can fail")
    parser.add_argument("--keep", action="store_true", help="keep a clean run's journal and logs")
    parser.add_argument(
        "--only", action="append", default=[], help="inject only faults with this in their name"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends its processes
    folder = tempfile.mkdtemp(prefix="tarry-chaos-")
    print(f"Chaos on {options.store} with seed {options.seed}, in {folder}", flush=True)
    try:
        report = run(
            options.store, options.jobs, options.seed, folder, not options.no_fencing, options.only
        )
    except Missing as error:
        sys.exit(str(error))
    print(report)
    if report.clean and not options.keep:
        shutil.rmtree(folder)
    sys.exit(not report.clean)


if __name__ == "__main__":
    main()
