"""`tarry cron`, and the list of the commands on schedules and alerts."""

import os
from contextlib import suppress
from datetime import UTC, datetime

import click

from tarry._cli.check import check
from tarry._cli.options import json_option
from tarry._cli.output import print_json
from tarry._cli.schedules import schedules
from tarry._cron.expression import Cron, InvalidCron


@click.command()
@click.argument("expression", metavar="EXPR", nargs=-1, required=True)
@click.option("--tz", default="UTC", show_default=True, help="A zone, such as Asia/Bangkok.")
@click.option(
    "--count",
    "-n",
    type=click.IntRange(0, 1000),
    default=5,
    show_default=True,
    help="Runs to show.",
)
@click.option("--after", metavar="TIME", help="As 2030-03-31 or 2030-03-31T01:00. [default: now]")
@json_option
def cron(
    expression: tuple[str, ...], tz: str, count: int, after: str | None, as_json: bool
) -> None:
    """Explain a cron expression, and show its next runs."""
    if len(expression) > 1 and any(os.path.exists(field) for field in expression):
        raise click.UsageError("put the expression in quotes, or the shell turns * into file names")
    parsed = Cron(" ".join(expression), tz)
    try:
        at = datetime.fromisoformat(after.strip().upper()) if after else datetime.now(UTC)
    except ValueError:
        raise click.UsageError(
            f"--after takes a time like 2030-03-31T01:00, got {after!r}"
        ) from None
    if not 1970 <= at.year <= 3000:
        raise click.UsageError(f"--after must be from 1970 to 3000, got {after!r}")
    at, runs = at.replace(tzinfo=at.tzinfo or parsed.tz), []
    with suppress(InvalidCron):  # its last year has passed
        for _ in range(count):
            runs.append(at := parsed.next(at))
    if as_json:
        print_json(
            {
                "cron": parsed.expression,
                "tz": str(parsed.tz),
                "sentence": parsed.explain(),
                "warnings": parsed.warnings,
                "next_runs": runs,
            }
        )
        return
    click.echo(parsed.explain())
    for run in runs:
        click.echo(f"  {run:%a} {run.isoformat(' ')}")
    for warning in parsed.warnings:
        click.echo(f"Warning: {warning}")


COMMANDS: list[click.Command] = [schedules, cron, check]
