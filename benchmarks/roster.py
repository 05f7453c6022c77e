"""The memory that the example's staff roster takes, from the database to the SFTP server."""

import argparse
import contextlib
import os
import sys
import time
import zipfile

import psutil

import tarry
from benchmarks.harness import table
from benchmarks.servers import server
from hospital.local.stack import Stack

LIMIT = 150  # MiB


def rows_in(path):
    rows = 0
    with zipfile.ZipFile(path) as workbook:
        for name in workbook.namelist():
            if name.startswith("xl/worksheets/sheet"):
                with workbook.open(name) as sheet:
                    tail, rows = b"", rows - 1  # the header
                    while part := sheet.read(1 << 20):
                        rows += (tail + part).count(b"</row>")
                        tail = part[-5:]
    return rows


def measure(url, rows):
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("TARRY_", "HOSPITAL_"))}
    with (
        Stack(environ | {"TARRY_URL": url}, appointments=0, employees=rows) as stack,
        contextlib.closing(tarry.App(url)) as app,
    ):
        worker = stack.start_worker("--no-cron")
        job, peak = app.send("hospital.roster.send_roster", queue="exports"), 0
        while not (status := job.status()).ended:
            stack.check()
            for process in worker.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, process.memory_info().rss / 2**20)
            time.sleep(0.05)
        path = stack.standins.uploads / job.result()["name"]
        if (arrived := rows_in(path)) != rows:
            raise AssertionError(f"{arrived:,} of {rows:,} rows arrived")
        seconds = (status.finished_at - status.started_at).total_seconds()
        return seconds, path.stat().st_size / 2**20, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="sqlite")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    options = parser.parse_args()
    lines, peaks = [], []
    for rows in options.rows:
        print(f"roster: {rows:,} rows on {options.store}", file=sys.stderr)
        with server(options.store) as backend:
            seconds, size, peak = measure(backend.url, rows)
        lines.append([f"{rows:,}", f"{seconds:.1f}", f"{size:.1f}", f"{peak:.0f}"])
        peaks.append(peak)
    print(table(["Rows", "Seconds", "Workbook, MiB", "Peak RSS of a worker process, MiB"], lines))
    if max(peaks) >= LIMIT:
        sys.exit(f"the roster took {max(peaks):.0f} MiB, and should take under {LIMIT}")


if __name__ == "__main__":
    main()
