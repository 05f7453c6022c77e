"""A job's timeline, and the command `signal`."""

from datetime import datetime
from typing import Any

import click
import msgspec

from tarry._app import App
from tarry._cli.options import json_option, with_app
from tarry._cli.output import print_json, print_table
from tarry._errors import InvalidArgument
from tarry._jobs.api.timeline import StepStatus
from tarry._stores.contract import State

_LONGEST_VALUE = 100
_MOST_IDS = 3
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def print_timeline(steps: list[StepStatus], now: datetime, hides_values: bool) -> None:
    print_table(
        ("step", "kind", "state", "started", "took", "detail"),
        (
            (s.name, s.kind, s.state, s.started_at, _took(s, now), _detail(s, hides_values))
            for s in steps
        ),
    )


def _took(step: StepStatus, now: datetime) -> str | None:
    end = now if step.state in (State.RUNNING, State.WAITING) else step.finished_at
    if step.started_at is None or end is None:
        return None
    return f"{max((end - step.started_at).total_seconds(), 0):,.3f} s"


def _detail(step: StepStatus, hides_values: bool) -> str:
    parts = []
    if step.state is State.SUCCEEDED and step.kind != "sleep":
        parts.append("(hidden)" if hides_values else _cut(msgspec.json.encode(step.value).decode()))
    elif step.error:
        parts.append(_cut(f"{step.error.type}: {step.error.message}"))
    if step.state is State.WAITING and step.signals:
        parts.append(f"for the signal {' or '.join(step.signals)}")
    if step.state is State.WAITING and step.until:
        parts.append(f"until {step.until.astimezone():%Y-%m-%d %H:%M:%S}")
    if ids := step.job_ids:
        more = f" and {len(ids) - _MOST_IDS:,} more" if len(ids) > _MOST_IDS else ""
        parts.append(f"children: {' '.join(ids[:_MOST_IDS])}{more}")
    if step.undo_task:
        ran = f" {step.undo_state} as job {step.undo_job_id}" if step.undo_job_id else ""
        parts.append(f"undo: {step.undo_task}{ran}")
    return "; ".join(parts)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def _value(text: str) -> Any:
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise InvalidArgument(f"the value looks like JSON, but is not: {error}") from None
        return text


@click.command(context_settings={"ignore_unknown_options": True})  # for a negative number
@with_app
@click.argument("words", metavar="[ID] NAME [VALUE]", nargs=-1)
@click.option("--key", help="The job's key, in place of its id.")
@click.option("--id", "signal_id", help="Your own id for the signal. A repeat of it is dropped.")
@json_option
def signal(
    app: App, words: tuple[str, ...], key: str | None, signal_id: str | None, as_json: bool
) -> None:
    """Send a signal to a job. VALUE is JSON, or else text. The default is null."""
    if unknown := [word for word in words if word.startswith("--")]:
        raise click.NoSuchOption(unknown[0])
    job_ids, given = (words[:1], words[1:]) if key is None else ((), words)
    if len(given) not in (1, 2):
        raise click.UsageError("give a job's id or --key, then the signal's name, and then a value")
    job = app.job(*job_ids, key=key)
    is_new = job.signal(given[0], _value(given[1]) if given[1:] else None, id=signal_id)
    if as_json:
        print_json({"job_id": job.id, "duplicate": not is_new})
    else:
        click.echo(f"Sent to job {job.id}." if is_new else "Dropped, because it is a repeat.")
