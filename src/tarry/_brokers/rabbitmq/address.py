"""From an AMQP URL to pika's parameters."""

import math
import re
import ssl
from urllib.parse import parse_qsl, quote, urlencode

import pika

from tarry._errors import ConfigError


def parameters_of(url: str, timeout: float) -> pika.URLParameters:
    scheme, _, rest = url.partition("://")
    # Up to the last "@", because people paste passwords without escaping them.
    login, at, rest = rest.rpartition("@")
    place, _, query = rest.partition("?")
    if not re.fullmatch(r"([\w.-]*|\[[\w:.]+\])(:\d{1,5})?(/.*)?", place):
        raise ConfigError("an AMQP URL must be amqp://user:password@host:port/vhost, with one host")
    options = {
        "heartbeat": str(math.ceil(max(timeout, 2))),
        "socket_timeout": str(timeout),
        "stack_timeout": str(timeout),
        # Past this pika drops the connection, so such a message would block its queue.
        "max_inbound_message_body_size": str(
            pika.URLParameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
        ),
        **dict(parse_qsl(query)),
    }
    authority, certificate, key = (
        options.pop(n, None) for n in ("cacertfile", "certfile", "keyfile")
    )
    try:
        parameters = pika.URLParameters(
            f"{scheme.lower()}://{quote(login, safe=':%')}{at}{place}?{urlencode(options)}"
        )
        if authority or certificate:
            if not parameters.ssl_options:
                raise ValueError("certificates need amqps://")
            context = ssl.create_default_context(cafile=authority)
            if certificate:
                context.load_cert_chain(certificate, key)
            parameters.ssl_options = pika.SSLOptions(context)
    except (ValueError, TypeError, SyntaxError, OSError) as error:
        raise ConfigError(f"the broker's URL is not usable: {error}") from None
    parameters.virtual_host = parameters.virtual_host or "/"  # amqp://host//, as Celery writes it
    parameters.client_properties = {
        "connection_name": "tarry",
        **(parameters.client_properties or {}),
    }
    return parameters
