"""The TLS options of an AMQP URL. Each one is applied or refused, and never ignored."""

import ast
import ssl
from typing import Any

import pika

from tarry._stores.common.url import URL

# The names that RabbitMQ, pika and aio-pika use, mapped to ours. Celery puts "ssl_" before them.
_NAMES = {
    **dict.fromkeys(["cacertfile", "cafile", "ca_certs"], "cafile"),
    **dict.fromkeys(["capath", "ca_path"], "capath"),
    **dict.fromkeys(["cadata", "ca_data"], "cadata"),
    **dict.fromkeys(["server_name_indication", "server_hostname"], "server_hostname"),
    **dict.fromkeys(["verify", "cert_reqs"], "verify"),
    **{n: n for n in ("certfile", "keyfile", "password", "ciphers", "check_hostname", "protocol")},
}
_VERIFY_OFF = ("verify_none", "cert_none", "none", "false", "0")
# For a client, "optional" means the same as "required".
_VERIFY_ON = (
    "verify_peer", "cert_required", "required", "cert_optional", "optional", "true", "1", "2",
)  # fmt: skip


def pop_tls(url: URL, options: dict[str, str]) -> tuple[pika.SSLOptions | None, int]:
    """Remove the TLS options from `options`. Return pika's TLS settings and the default port."""
    switch = url.pop_switch(options, "ssl")
    given: list[tuple[str, Any]] = list(_pop_pika_options(url, options).items())
    from_pika = bool(given)
    celery_names = [name for name in options if name.startswith("ssl_")]
    given += [(name, options.pop(name)) for name in [*celery_names, *_NAMES] if name in options]

    named = url.scheme.endswith("amqps") or url.suffix == "ssl" or switch or celery_names
    if not (named or from_pika):
        if given:
            raise url.error(f"TLS options such as {given[0][0]} need amqps://")
        return None, pika.URLParameters.DEFAULT_PORT
    if switch is False:
        raise url.error("ssl=false contradicts the rest of the URL, which asks for TLS")

    settings: dict[str, Any] = {}
    for name, value in given:
        if (ours := _NAMES.get(name.removeprefix("ssl_"))) is None:
            raise url.error(f"the TLS option {name} is not supported")
        if settings.setdefault(ours, value) != value:
            raise url.error(f"the TLS option {name} is given twice, with different values")
    tls = pika.SSLOptions(_context(url, settings), settings.get("server_hostname"))
    return tls, pika.URLParameters.DEFAULT_SSL_PORT if named else pika.URLParameters.DEFAULT_PORT


def _pop_pika_options(url: URL, options: dict[str, str]) -> dict[str, Any]:
    """pika's `ssl_options` is a Python dict. If it is there, it turns TLS on."""
    try:
        given = ast.literal_eval(options.pop("ssl_options", "None"))
        return {} if given is None else {"protocol": ssl.PROTOCOL_TLS_CLIENT} | given
    except (ValueError, SyntaxError, TypeError):
        raise url.error("ssl_options must be a Python dict") from None


def _context(url: URL, settings: dict[str, Any]) -> ssl.SSLContext:
    authorities = {n: settings[n] for n in ("cafile", "capath", "cadata") if settings.get(n)}
    if "protocol" not in settings:
        context = ssl.create_default_context(**authorities)
    else:
        context = ssl.SSLContext(int(settings["protocol"]))
        if authorities:
            context.load_verify_locations(**authorities)
        else:
            context.load_default_certs()

    verify = str(settings.get("verify", "true")).lower()
    if verify not in (*_VERIFY_ON, *_VERIFY_OFF):
        raise url.error(f"verify must be verify_peer or verify_none, got {verify!r}")
    check_hostname = url.pop_switch({n: str(v) for n, v in settings.items()}, "check_hostname")
    if check_hostname and verify in _VERIFY_OFF:
        raise url.error("check_hostname needs the server's certificate to be verified")
    context.check_hostname = verify in _VERIFY_ON and check_hostname is not False
    context.verify_mode = ssl.CERT_REQUIRED if verify in _VERIFY_ON else ssl.CERT_NONE

    if certificate := settings.get("certfile"):
        # With no password, OpenSSL would ask for one on the terminal.
        password = settings.get("password") or ""
        context.load_cert_chain(certificate, settings.get("keyfile"), password)
    elif settings.get("keyfile") or settings.get("password"):
        raise url.error("keyfile and its password need certfile")
    if ciphers := settings.get("ciphers"):
        context.set_ciphers(ciphers)
    return context
