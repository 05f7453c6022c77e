"""A narrated tour: `python -m hospital.demo`. It checks each thing that it says."""

import argparse
import os
import time
from contextlib import closing
from pathlib import Path

import tarry
from hospital import settings
from hospital.local import tour
from hospital.local.stack import Stack, run


def main() -> None:
    parser = argparse.ArgumentParser(description="A narrated tour of the example.")
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="for the files")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()

    # The tour breaks its stand-ins and reads their mail, so it never uses your own servers.
    kept = ("HOSPITAL_DATABASE_URL", "HOSPITAL_ENCRYPTION_KEYS")
    environ = {k: v for k, v in os.environ.items() if not k.startswith("HOSPITAL_") or k in kept}
    environ["HOSPITAL_RATES_CRON"] = "*/2 * * * * *"
    tour.say("Filling a database, and starting two web servers, a worker and the stand-ins.")
    with (
        Stack(environ) as stack,
        closing(tarry.App(stack.env["TARRY_URL"], encryption_keys=settings.ENCRYPTION_KEYS)) as app,
    ):
        tour.Tour(stack, app, output).give()
    tour.say("")
    tour.say(f"That took {time.monotonic() - began:.0f} s, and left these files:", style="bold")
    for name in tour.FILES:
        tour.say(str(output / name), 3)


if __name__ == "__main__":
    run(main)
