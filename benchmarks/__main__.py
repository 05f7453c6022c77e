"""Run benchmarks, and put what each prints between its markers in docs/stores/performance.md."""

import argparse
import os
import platform
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT

PAGE = ROOT / "docs/stores/performance.md"
SECTION = r"(<!-- ({}) -->\n).*?(<!-- /\2 -->)"


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{platform.system()}, Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}.\n"
    )


def write(name, text):
    def replace(found):
        return f"{found[1]}\n{text}\n{found[3]}"

    PAGE.write_text(re.sub(SECTION.format(name), replace, PAGE.read_text(), flags=re.DOTALL))


def main():
    found = re.findall(SECTION.format(r"\w+"), PAGE.read_text(), re.DOTALL)
    known = [name for _, name, _ in found if name != "machine"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; the default is all")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    write("machine", machine())
    for name in names:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        text = subprocess.check_output(command, cwd=ROOT, text=True)
        print(text, flush=True)
        write(name, text)


if __name__ == "__main__":
    main()
