"""`tarry cache`: the report, and invalidation by hand."""

import click

from tarry._app import App
from tarry._cache.report import CacheStats
from tarry._cli.options import json_option, with_app
from tarry._cli.output import print_json, print_table
from tarry._core.checks import printable

_HEADER = (
    "name", "calls", "hit ratio", "loads", "load time", "avoided", "peak waiters", "entries",
    "expiring together",
)  # fmt: skip


@click.command()
@with_app
@click.option("--cache-url", help="With --url: the app's cache_url, if it has one.")
@click.option("--invalidate", "keys", metavar="KEY", multiple=True, help="Delete this key's value.")
@click.option(
    "--invalidate-tag",
    "tags",
    metavar="TAG",
    multiple=True,
    help="Delete the values with this tag.",
)
@json_option
def cache(
    app: App, cache_url: str | None, keys: tuple[str, ...], tags: tuple[str, ...], as_json: bool
) -> None:
    """Show the last 24 hours of each cached function, or invalidate keys and tags."""
    if cache_url:
        app = App(cache_url, namespace=app._core.namespace)
        click.get_current_context().call_on_close(app.close)
    if keys or tags:
        for key in keys:
            app.cache.invalidate(key)
        for tag in tags:
            app.cache.invalidate_tag(tag)
        if as_json:
            print_json({"keys": keys, "tags": tags})
        else:
            for kind, name in [*(("key", key) for key in keys), *(("tag", tag) for tag in tags)]:
                click.echo(f"Invalidated the {kind} {printable(name)}")
    elif as_json:
        print_json(app.cache.report())
    else:
        _print_report(app.cache.report())


def _print_report(rows: list[CacheStats]) -> None:
    if not rows:
        click.echo("Nothing was cached here in the last 24 hours.")
        return
    print_table(_HEADER, map(_cells, rows))
    advice = [printable(f"{row.name}: {row.advice}") for row in rows if row.advice]
    if advice:
        click.echo("\n" + "\n".join(advice))


def _cells(row: CacheStats) -> tuple[object, ...]:
    at = row.expiring_at if row.expiring_together > 1 else None
    return (
        row.name,
        row.hits + row.misses,
        None if row.hit_ratio is None else f"{row.hit_ratio:.1%}",
        row.loads,
        None if row.load_time is None else f"{row.load_time * 1000:,.0f} ms",
        row.loads_avoided,
        row.peak_waiters,
        row.entries,
        at and f"{row.expiring_together:,} at {at.astimezone():%Y-%m-%d %H:%M:%S}",
    )


COMMANDS: list[click.Command] = [cache]
