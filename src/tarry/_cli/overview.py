"""Commands on the store as a whole: status, queues and migrate."""

import functools
from typing import Any

import click
import msgspec

from tarry._app import App
from tarry._cli.options import json_option, with_app
from tarry._cli.output import plural, print_json, print_table, span
from tarry._core.checks import moment
from tarry._jobs import workers
from tarry._jobs.features import unknown
from tarry._jobs.queues import paused
from tarry._stores.contract import State


def _queues(app: App) -> list[dict[str, Any]]:
    store = app._core.store
    outlook, counts, stopped = store.poll(), store.count(), paused(store)
    backlog = app._engine.broker.backlog() if app._engine.broker else {}
    declared = {task.policy.queue for task in app._engine.tasks.values()}
    return [
        {
            "name": name,
            "paused": name in stopped,
            "counts": {state: counts.get(name, {}).get(state, 0) for state in State},
            "broker": backlog.get(name),
            "wait": outlook.now - outlook.ready[name] if name in outlook.ready else None,
        }
        for name in sorted({*counts, *stopped, *declared, *backlog})
    ]


def _print_queues(queues: list[dict[str, Any]]) -> None:
    if not queues:
        click.echo("No jobs yet.")
        return
    brokered = any(queue["broker"] is not None for queue in queues)
    print_table(
        ("queue", *["at broker"] * brokered, *State, "next has waited"),
        (
            (
                queue["name"] + " (paused)" * queue["paused"],
                *[queue["broker"] or 0] * brokered,
                *queue["counts"].values(),
                None if queue["wait"] is None else span(queue["wait"]),
            )
            for queue in queues
        ),
    )


@click.command()
@with_app
@json_option
def status(app: App, as_json: bool) -> None:
    """Show queues and workers."""
    store = app._core.store
    queues, waiting = _queues(app), unknown.waiting(store)
    known, now = workers.registered(store), store.now()
    if as_json:
        print_json(
            {
                "store": store.description,
                "namespace": app._core.namespace,
                "queues": queues,
                "workers": [
                    msgspec.structs.asdict(w)
                    | {"started": moment(w.started), "seen": moment(w.seen), "live": w.is_live(now)}
                    for w in known
                ],
                "unknown_tasks": waiting,
            }
        )
        return
    click.echo(f"{store.description}, namespace {app._core.namespace}\n")
    _print_queues(queues)
    click.echo()
    if known:
        print_table(
            ("worker", "state", "queues", "jobs", "slots", "up for", "last seen"),
            (
                (
                    w.id,
                    "lost" if not w.is_live(now) else "stopping" if w.stopping else "live",
                    ", ".join(w.queues) or "all",
                    w.running,
                    w.slots,
                    span(w.seen - w.started),
                    f"{span(now - w.seen)} ago",
                )
                for w in known
            ),
        )
    if not any(worker.is_live(now) for worker in known):
        click.echo("No worker is running. Start one with `tarry worker MODULE:APP`.")
    for task, count in waiting.items():
        click.echo(f"Waiting for a worker that knows the task {task}: {plural(count, 'job')}.")


@click.command()
@with_app
@click.argument(
    "action", type=click.Choice(["pause", "resume"], case_sensitive=False), required=False
)
@click.argument("names", metavar="[QUEUE]...", nargs=-1)
@json_option
def queues(app: App, action: str | None, names: tuple[str, ...], as_json: bool) -> None:
    """List queues, or pause or resume some."""
    if action and not names:
        raise click.UsageError(f"name the queue to {action}")
    for queue in map(app.queue, names):
        (queue.pause if action == "pause" else queue.resume)()
    (print_json if as_json else _print_queues)(_queues(app))


@click.command()
@functools.partial(with_app, creates=True)
@click.option("--sql", is_flag=True, help="Print the statements instead of running them.")
def migrate(app: App, sql: bool) -> None:
    """Create or upgrade the store's schema."""
    store = app._core.store
    if sql:
        click.echo(store.migration_sql() or "-- The schema is up to date.")
        return
    before, after = store.migrate()
    change = "is at" if before == after else f"went from version {before} to"
    click.echo(f"The schema of {store.description} {change} version {after}.")
