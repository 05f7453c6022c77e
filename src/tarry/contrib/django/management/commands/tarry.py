"""`manage.py tarry ...`: the whole `tarry` command, on the project's app."""

import argparse
import os
import runpy
import sys
from contextlib import redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand, CommandError


class Command(BaseCommand):
    """Runs any `tarry` command, as in `manage.py tarry worker`."""

    help = "Run and inspect tarry's jobs: worker, status, jobs, replay and the rest."
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Accept any arguments. tarry parses them."""
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Run from the command line. tarry gets every option, including `--help`.

        The exceptions are `--settings` and `--pythonpath`, which Django has already applied.
        """
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        _run(parser.parse_known_args(argv[2:])[1])

    def handle(self, *args: str, **options: Any) -> None:
        """Run from `call_command`. Raises `CommandError` if the command fails."""
        try:
            with redirect_stdout(options.get("stdout") or sys.stdout):
                _run(list(args))
        except SystemExit as end:
            if end.code:
                raise CommandError(f"tarry {args[0]} failed", returncode=end.code) from None


def _run(arguments: list[str]) -> None:
    # A worker's children are new interpreters, which must find the project as manage.py did.
    os.environ["TARRY_APP"] = "tarry.contrib.django.worker:app"
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path)))
    before, sys.argv = sys.argv, ["tarry", *arguments]
    try:
        runpy.run_module("tarry", run_name="__main__")
    finally:
        sys.argv = before
