"""`tarry dashboard`, and the probe of `tarry worker`."""

import logging
import os
import secrets
from typing import TYPE_CHECKING

import click

from tarry import web
from tarry._app import App
from tarry._cli.options import with_app
from tarry._errors import ConfigError
from tarry._worker import logs
from tarry.web._extra import needs_extra
from tarry.web._listening import is_loopback, listen, url_of
from tarry.web._tokens import Role

if TYPE_CHECKING:
    from tarry._worker.supervisor.supervisor import Supervisor

log = logging.getLogger("tarry")

_LOOPBACK = "127.0.0.1"


def _token(variable: str) -> str:
    """Tokens come from the environment, because every user of the host can see options."""
    return os.environ.get(variable, "").strip()


@click.command(context_settings={"show_default": True})
@with_app
@click.option("--host", default=_LOOPBACK, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8765, help="0 picks a free port.")
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.option("--root-path", default="", help="The path that a proxy strips, such as /tarry.")
@click.option("--log-format", type=click.Choice(["text", "json"], case_sensitive=False))
def dashboard(
    app: App, host: str, port: int, read_only: bool, root_path: str, log_format: str | None
) -> None:
    """Serve the dashboard, the HTTP API and /metrics.

    $TARRY_TOKEN may read and change. $TARRY_READ_TOKEN may only read. If neither is set, the
    command makes a token and prints it.
    """
    with needs_extra("the dashboard"):
        import uvicorn

    writer, reader = _token("TARRY_TOKEN"), _token("TARRY_READ_TOKEN")
    generated = "" if writer or reader else secrets.token_urlsafe(24)
    roles: dict[str, Role] = {writer or generated: "read" if read_only else "write", reader: "read"}
    application = web.asgi(app, auth={token: role for token, role in roles.items() if token})
    app._core.store.now()  # so that a wrong URL fails here, not on every page
    logs.configure(log_format, "info")
    root_path = f"/{root_path.strip('/')}".rstrip("/")
    with listen(host, port) as listener:
        if not is_loopback(listener):
            log.warning(
                "Tokens travel unencrypted to this address, so put a TLS proxy in front of it"
            )
        # A browser sends no fragment, so the token reaches no access log.
        fragment = generated and f"#token={generated}"
        click.echo(f"Dashboard: {url_of(listener)}/{fragment}")
        config = uvicorn.Config(
            application,
            root_path=root_path,
            log_config=None,
            log_level="warning",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        uvicorn.Server(config).run([listener])


COMMANDS: list[click.Command] = [dashboard]


def serve_probe(address: str, supervisor: "Supervisor") -> None:
    host, _, port = address.strip().rpartition(":")
    if not port.isdecimal() or float(port) > 65535:
        raise ConfigError(f"--probe takes a port or HOST:PORT, such as 9100, got {address!r}")
    with needs_extra("--probe"):
        from tarry.web._probe import ProbeServer

    listener = listen(host or _LOOPBACK, int(port))
    ProbeServer(listener, supervisor, _token("TARRY_READ_TOKEN")).start()
    log.info("Probe: %s/healthz", url_of(listener))
