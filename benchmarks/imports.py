"""How long `import tarry` takes in a new process."""

import statistics
import subprocess
import sys

from benchmarks import figures

CODE = "import time; t = time.perf_counter(); import tarry; print(time.perf_counter() - t)"


def main():
    runs = [float(subprocess.check_output([sys.executable, "-c", CODE])) for _ in range(15)]
    milliseconds = 1000 * statistics.median(runs)
    figures.put("any", {"imports.milliseconds": milliseconds})
    print(f"`import tarry` takes {milliseconds:.0f} ms.")


if __name__ == "__main__":
    main()
