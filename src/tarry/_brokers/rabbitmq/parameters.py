"""From an AMQP URL to pika's connection parameters."""

import math
import re
from urllib.parse import urlencode

import pika

from tarry._brokers import RABBITMQ, driver_for
from tarry._brokers.rabbitmq.tls import pop_tls
from tarry._brokers.urls import parse_broker_url
from tarry._errors import ConfigError
from tarry._stores.common.url import URL, clean_url

# Celery puts ";" between the URLs of a cluster's nodes.
_NEXT_URL = re.compile(r"\s*[;,]\s*(?=[a-z+]+://)", re.IGNORECASE)


def connection_parameters(text: str, timeout: float) -> list[pika.URLParameters]:
    """Return the parameters for each node that the URL names. Raises `ConfigError`."""
    nodes = []
    for part in _NEXT_URL.split(clean_url(text).rstrip(";")):
        url = parse_broker_url(part)
        if driver_for(part) != RABBITMQ:
            raise url.error("every URL in the list must be an AMQP URL")
        try:
            nodes += [_node(url, host, port, timeout) for host, port in url.hosts]
        except ConfigError:
            raise
        except (ValueError, TypeError, SyntaxError, OSError) as error:
            raise url.error(error) from None
    return nodes


def _node(url: URL, host: str, port: int | None, timeout: float) -> pika.URLParameters:
    options = url.options
    tls, default_port = pop_tls(url, options)
    credentials = _pop_credentials(url, options)
    if "connect_timeout" in options:  # Celery's name
        options["socket_timeout"] = options.pop("connect_timeout")
    if "connection_timeout" in options:  # RabbitMQ's name, in milliseconds
        options["socket_timeout"] = str(float(options.pop("connection_timeout")) / 1000)
    if "heartbeat_interval" in options:  # the name in old releases of pika
        options["heartbeat"] = options.pop("heartbeat_interval")
    name = options.pop("name", "tarry")  # aio-pika's name for the connection's label
    defaults = {
        "heartbeat": math.ceil(max(timeout, 2)),
        "socket_timeout": timeout,
        "stack_timeout": timeout,
        # pika drops the connection on a larger message, so that message would block its queue.
        "max_inbound_message_body_size": pika.URLParameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT,
    }
    node = pika.URLParameters(f"amqp://?{urlencode(defaults | options)}")
    node.host, node.port = host or node.DEFAULT_HOST, port or default_port
    node.virtual_host = url.path.rstrip("/") or "/"
    node.credentials, node.ssl_options = credentials, tls
    node.client_properties = {"connection_name": name, **(node.client_properties or {})}
    return node


def _pop_credentials(
    url: URL, options: dict[str, str]
) -> pika.PlainCredentials | pika.credentials.ExternalCredentials:
    # The first name is Celery's, and the second is RabbitMQ's.
    mechanism = options.pop("login_method", options.pop("auth_mechanism", "plain")).lower()
    if mechanism == "external":
        return pika.credentials.ExternalCredentials()
    if mechanism not in ("plain", "amqplain"):  # both send the same user and password
        raise url.error(f"the login method must be PLAIN or EXTERNAL, got {mechanism!r}")
    return pika.PlainCredentials(
        url.user or pika.URLParameters.DEFAULT_USERNAME,
        pika.URLParameters.DEFAULT_PASSWORD if url.password is None else url.password,
    )
