"""The command group, and turning users' errors into one line."""

import sys

import click

from tarry._cli import (
    cache,
    celery,
    copying,
    cron,
    dashboard,
    jobs,
    overview,
    reports,
    sharing,
    steps,
    worker,
)
from tarry._cli.options import app_option
from tarry._cli.streams import use_utf8
from tarry._core.checks import printable
from tarry._errors import TarryError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@app_option
@click.option("--url", help="The store, without loading an app. [default: $TARRY_URL]")
@click.version_option(package_name="tarry", message="tarry %(version)s")
def cli(spec: str | None, url: str | None) -> None:
    """Run and inspect durable jobs."""


for _command in (
    worker.worker,
    overview.status,
    overview.queues,
    overview.migrate,
    jobs.jobs,
    jobs.job,
    jobs.enqueue,
    jobs.replay,
    jobs.cancel,
    jobs.run_now,
    steps.signal,
    *reports.COMMANDS,
    *sharing.COMMANDS,
    *cron.COMMANDS,
    *cache.COMMANDS,
    *copying.COMMANDS,
    *dashboard.COMMANDS,
    celery.celery,
):
    cli.add_command(_command)


def main() -> None:
    use_utf8()
    try:
        # On Windows, click would replace each * of a cron expression with the names of files.
        sys.exit(cli.main(prog_name="tarry", standalone_mode=False, windows_expand_args=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except TarryError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, status: int) -> None:
    click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
    sys.exit(status)
