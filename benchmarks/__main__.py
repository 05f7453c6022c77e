"""Run benchmarks, and put what each prints between its markers in docs/stores/performance.md."""

import argparse
import os
import platform
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

from benchmarks import figures, summary
from benchmarks.harness import ROOT

PAGE = ROOT / "docs/stores/performance.md"
README = ROOT / "README.md"
SECTION = r"(<!-- ({}) -->\n).*?(<!-- /\2 -->)"


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{platform.system()}, Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}.\n"
    )


def write(name, text, page=PAGE):
    def replace(found):
        return f"{found[1]}\n{text}\n{found[3]}"

    if text:
        page.write_text(re.sub(SECTION.format(name), replace, page.read_text(), flags=re.DOTALL))


def run(name, options):
    """Whether all its trials worked. If only some did, it still prints its table."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *options]
    env = os.environ | {figures.KEEP: "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    write(name, done.stdout)
    write("speed", summary.headline(figures.saved()), README)
    return done.returncode == 0


def main():
    found = re.findall(SECTION.format(r"\w+"), PAGE.read_text(), re.DOTALL)
    known = [name for _, name, _ in found if name != "machine"]
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Options after the names are passed to each benchmark."
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; the default is all")
    args, options = parser.parse_known_args()
    names = args.names or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    write("machine", machine())
    failed = [name for name in names if not run(name, options)]
    print(summary.targets(figures.saved()))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
