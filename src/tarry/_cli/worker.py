"""`tarry worker`."""

import gc
import sys
import time
from dataclasses import replace
from typing import Any

import click

from tarry._app import App
from tarry._cli.dashboard import serve_probe
from tarry._cli.options import Seconds, app_option, app_spec
from tarry._loading import load_app
from tarry._worker import logs, settings

_LEVELS = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)


def _defaults_of(app: App) -> dict[str, Any]:
    """The settings that the app's features choose, without those on the command line."""
    source = click.get_current_context().get_parameter_source
    return {
        name: value
        for feature in app._engine.features
        for name, value in feature.worker_defaults().items()
        if source(name) in (None, click.ParameterSource.DEFAULT)
    }


@click.command(context_settings={"show_default": True})
@click.argument("target", metavar="[MODULE:APP]", required=False)
@app_option
@click.option("--queues", "-q", multiple=True, help="Queues to serve, as a,b. [default: all]")
@click.option("--strict", is_flag=True, help="Serve a queue only while those before it are empty.")
@click.option(
    "--processes",
    "-p",
    default=settings.default_processes(),
    show_default="cores, at most 4",
    help="Child processes.",
)
@click.option("--threads", "-t", default=settings.THREADS, help="Jobs at once in each child.")
@click.option("--grace", type=Seconds(), default=settings.GRACE, help="Time to finish on SIGTERM.")
@click.option(
    "--lease", type=Seconds(), default=settings.LEASE, help="Silence after which its jobs move on."
)
@click.option(
    "--max-memory", default=settings.MAX_MEMORY, help="Replace a child above these MiB; 0 never."
)
@click.option("--cron/--no-cron", default=True, help="Fire schedules.")
@click.option("--burst", is_flag=True, help="Exit once nothing is ready or running.")
@click.option("--reload", is_flag=True, help="Restart when a source file changes.")
@click.option("--probe", metavar="[HOST:]PORT", help="Serve /healthz and /metrics there.")
@click.option("--log-format", type=click.Choice(["text", "json"], case_sensitive=False))
@click.option("--log-level", type=_LEVELS, show_default="the app's level, or info")
def worker(
    target: str | None,
    spec: str | None,
    queues: tuple[str, ...],
    reload: bool,
    probe: str | None,
    log_format: str | None,
    log_level: str | None,
    **options: Any,
) -> None:
    """Run jobs until stopped."""
    spec = app_spec(target or spec)
    if not spec:
        raise click.UsageError("name the app, as in `tarry worker tasks:app`, or set TARRY_APP")
    chosen = settings.WorkerSettings(queues=settings.queue_names(",".join(queues)), **options)
    from tarry._cli.reload import run_with_reload  # here, so that other commands start faster
    from tarry._worker.platform import system
    from tarry._worker.supervisor.supervisor import Supervisor

    signals: list[None] = []
    system.on_stop_request(lambda: signals.append(None))
    if reload:
        logs.configure(log_format, log_level)
        run_with_reload([arg for arg in sys.argv[1:] if arg != "--reload"], signals)
        return

    app = load_app(spec, for_worker=True)
    chosen = replace(chosen, **_defaults_of(app))
    logs.configure(log_format, log_level)
    child = ["-u", "-m", "tarry._cli.child", spec, log_format or "", log_level or ""]
    supervisor = Supervisor(app._engine, chosen, child)
    if probe:
        serve_probe(probe, supervisor)
    # This process runs no job, and makes few cycles. But each batch holds thousands of objects,
    # which the collector would scan again and again at its default threshold.
    gc.freeze()
    gc.set_threshold(50_000)
    supervisor.start()
    try:
        while not signals and not (chosen.burst and supervisor.has_drained()):
            supervisor.check()
            time.sleep(0.05 if chosen.burst else 0.1)
    finally:
        supervisor.stop(hurry=lambda: len(signals) > 1)
        app.close()
