"""Commands on jobs: jobs, job, enqueue, replay and cancel."""

import functools
import sys
from collections.abc import Callable
from datetime import datetime
from difflib import get_close_matches
from itertools import islice
from typing import Any

import click
import msgspec

from tarry._app import App
from tarry._cli.options import Command, Seconds, json_option, with_app
from tarry._cli.output import plural, print_json, print_table
from tarry._cli.steps import print_timeline
from tarry._codec import MAX_BYTES
from tarry._core.checks import moment, printable
from tarry._errors import InvalidArgument, InvalidState, TarryError, TooLarge
from tarry._jobs.api import timeline
from tarry._jobs.api.job import Job
from tarry._jobs.features.workflows.replay import replay_from
from tarry._jobs.state import actions, bulk
from tarry._jobs.state.queues import find_pages, job_filter
from tarry._jobs.state.status import JobStatus, plain_status, status_of, visible_arguments
from tarry._jobs.state.transaction import JobTransaction, LoadedJob
from tarry._stores.contract import FINAL, JobFilter, State


def with_filter(command: Command) -> Command:
    @click.option(
        "--state",
        type=click.Choice([s.value for s in State], case_sensitive=False),
        help="Only jobs in this state.",
    )
    @click.option("--queue", help="Only jobs in this queue.")
    @click.option("--task", help="Only jobs of this task. With --app, its aliases match too.")
    @click.option("--owner", help="Only jobs of this owner.")
    @functools.wraps(command)
    def wrapper(app: App, state: str, queue: str, task: str, owner: str, **params: Any) -> None:
        command(app, job_filter(state, queue, task, owner), **params)

    return wrapper


def _remark(status: JobStatus) -> str:
    if status.reason:
        return status.reason
    if status.errors and status.state is not State.SUCCEEDED:
        return f"{status.errors[-1].type}: {status.errors[-1].message}"[:100]
    return _progress(status) or ""


def _progress(status: JobStatus) -> str | None:
    if (progress := status.progress) is None:
        return None
    total = f" of {progress.total:,}" if progress.total else ""
    return f"{progress.done:,}{total} {progress.message}".strip()


@click.command()
@with_app
@with_filter
@click.option(
    "--limit", type=click.IntRange(1), default=50, show_default=True, help="The most jobs to list."
)
@json_option
def jobs(app: App, where: JobFilter, limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    pages = find_pages(app._engine, where, min(limit, 500))
    rows = list(islice((row for page in pages for row in page), limit))
    if as_json:
        print_json([plain_status(app._engine, row) for row in rows])
    elif rows:
        print_table(
            ("id", "task", "queue", "state", "attempt", "enqueued", "remark"),
            (
                (s.id, s.task, s.queue, s.state, s.attempt, s.enqueued_at, _remark(s))
                for s in (status_of(app._engine, row) for row in rows)
            ),
        )
    else:
        click.echo("No jobs." if where == JobFilter() else "No jobs match.")


@click.command()
@with_app
@click.argument("job_id", metavar="[ID]", required=False)
@click.option("--key", help="The job's key, in place of its id.")
@click.option("--args", "show_args", is_flag=True, help="Show its arguments too.")
@json_option
def job(app: App, job_id: str | None, key: str | None, show_args: bool, as_json: bool) -> None:
    """Show one job, with its steps and the error of each attempt."""
    if job_id is None and key is None:
        raise click.UsageError("give a job's id, or --key")
    row = app.job(job_id, key=key)._row()
    data, steps = plain_status(app._engine, row), timeline.visible_steps(app._engine, row)
    if show_args:
        arguments = visible_arguments(app._engine, row).items()
        data["args"] = {name: "(hidden)" if value is None else value for name, value in arguments}
    if as_json:
        print_json(data | {"steps": steps} if steps else data)
        return
    status = status_of(app._engine, row)
    shown: dict[str, Any] = {
        field: getattr(status, field) for field in data if hasattr(status, field)
    }
    shown |= {"progress": _progress(status), "errors": None}
    shown |= {
        f: msgspec.json.encode(data[f]).decode()
        for f in ("result", "args")
        if data.get(f) is not None
    }
    print_table(("", ""), [pair for pair in shown.items() if pair[1] is not None])
    if steps:
        click.echo()
        now = moment(app._core.store.now())
        print_timeline(steps, now, timeline.hides_values(app._engine, row))
    for error in status.errors:
        click.secho(
            f"\nAttempt {error.attempt}, {error.at.astimezone():%Y-%m-%d %H:%M:%S}", bold=True
        )
        click.echo(error.traceback.rstrip() or f"{error.type}: {error.message}")


def _arguments(words: tuple[str, ...], is_text: Callable[[str, str], bool]) -> dict[str, Any]:
    """From one JSON object, "-" for one on standard input, or name=value pairs."""
    if words == ("-",):
        text = sys.stdin.buffer.read(8 * MAX_BYTES + 1)
        if len(text) > 8 * MAX_BYTES:
            raise TooLarge("the arguments are over 1 MiB")
        words = (text.decode("utf-8-sig", "surrogateescape"),)
    try:
        if len(words) == 1 and ("=" not in words[0] or words[0].lstrip()[:1] in "{["):
            return msgspec.json.decode(words[0], type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgument(
            f"the arguments must be one JSON object or name=value pairs: {error}"
        ) from None
    arguments: dict[str, Any] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or name in arguments:
            raise InvalidArgument(f"expected name=value, once for each name, got {word!r}")
        try:
            arguments[name] = value if is_text(name, value) else msgspec.json.decode(value)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            arguments[name] = value
    return arguments


def _time(_context: click.Context, _param: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time like 2027-01-31T03:30+07:00") from None


@click.command()
@functools.partial(with_app, creates=True)
@click.argument("task")
@click.argument("words", metavar="[JSON | NAME=VALUE...]", nargs=-1)
@click.option("--queue", help="The queue, instead of the task's own.")
@click.option("--priority", type=int, help="Higher numbers run first.")
@click.option("--delay", type=Seconds(), help="Run it after this long.")
@click.option(
    "--at", callback=_time, metavar="TIME", help="Run it at this ISO 8601 time, with offset."
)
@click.option("--expires", type=Seconds(), help="Cancel it if it has not started in this long.")
@click.option("--owner", help="The user who may see the job.")
@click.option("--key", help="Your own name for the job. The same key again makes no second job.")
@click.option("--timeout", type=Seconds(), help="Its timeout, instead of the task's own.")
@click.option("--attempts", type=int, help="Its attempts, instead of the task's own.")
@json_option
def enqueue(app: App, task: str, words: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Enqueue a job by its task's name, and print its id."""
    tasks = app._engine.tasks
    known = tasks.get(task)
    if tasks and not known:
        guesses = [n for n in tasks if n.endswith(f".{task}")] or get_close_matches(task, tasks, 1)
        advice = f"Did you mean {guesses[0]!r}?" if guesses else "To send it anyway, use --url."
        raise InvalidArgument(f"the app has no task {task!r}. {advice}")

    def is_text(name: str, value: str) -> bool:
        """Whether the parameter accepts this as a string, so that code=007 can stay text."""
        try:
            annotation = known.signature.annotation(name) if known else Any
            app._core.codec.value(annotation).decode(msgspec.json.encode(value), name)
        except (TarryError, KeyError):
            return False
        return annotation is not Any

    made = app.send(task, _arguments(words, is_text), **options)
    if as_json:
        print_json({"id": made.id, "duplicate": made.duplicate})
    else:
        click.echo(made.id)


def _apply(
    app: App,
    ids: tuple[str, ...],
    where: JobFilter,
    states: list[State],
    act: Callable[[Job[Any]], object],
    change: bulk.Change,
) -> str:
    """`act` on the given jobs, or `change` those that match. `states` is the default --state."""
    if bool(ids) == (where != JobFilter()):
        raise click.UsageError("give either job ids or a filter, such as --state or --queue")
    chosen = [app.job(job_id) for job_id in ids]  # so that one wrong id changes no job
    for job in chosen:
        act(job)
    count = len(chosen)
    for state in [] if ids else [where.state] if where.state else states:
        pages = find_pages(app._engine, msgspec.structs.replace(where, state=state), bulk.PAGE)
        for changed, refusals in bulk.change_pages(app._engine, pages, change):
            count += changed
            for error in refusals:
                click.echo(f"Left: {printable(str(error))}", err=True)
    return plural(count, "job")


@click.command()
@with_app
@with_filter
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--from-step", metavar="NAME", help="Undo and forget this step and the later ones.")
def replay(app: App, where: JobFilter, ids: tuple[str, ...], from_step: str | None) -> None:
    """Run ended jobs again. A filter without --state selects only failed jobs."""
    act = functools.partial(Job.replay, from_step=from_step)

    def change(tx: JobTransaction, job: LoadedJob) -> bool:
        try:
            return replay_from(app._engine, tx, job, from_step)
        except InvalidArgument as error:  # only this job lacks the step
            raise InvalidState(str(error)) from None

    click.echo(f"Replayed {_apply(app, ids, where, [State.FAILED], act, change)}.")


@click.command()
@with_app
@with_filter
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--kill", is_flag=True, help="Also stop sync code, by killing its process.")
def cancel(app: App, where: JobFilter, ids: tuple[str, ...], kill: bool) -> None:
    """Cancel jobs, including running jobs."""

    def act(job: Job[Any]) -> None:
        if not job.cancel(kill=kill):
            raise InvalidState(f"job {job.id} has already ended as {job.status().state}")

    change = functools.partial(actions.cancel, app._engine, kill=kill)
    unfinished = [state for state in State if state not in FINAL]
    click.echo(f"Cancelled {_apply(app, ids, where, unfinished, act, change)}.")


@click.command("run-now")
@with_app
@with_filter
@click.argument("ids", metavar="[ID]...", nargs=-1)
def run_now(app: App, where: JobFilter, ids: tuple[str, ...]) -> None:
    """End the delay or the sleep of scheduled jobs, or their wait for a retry."""
    count = _apply(app, ids, where, [State.SCHEDULED], Job.run_now, actions.run_now)
    click.echo(f"Made {count} ready.")
