"""Brokers, chosen by URL. Drivers are imported only when their broker is opened."""

import importlib

from tarry._brokers.contract import Broker
from tarry._errors import ConfigError

_RABBITMQ = ("rabbitmq", "RabbitMQ")
_KINDS = {"amqp": _RABBITMQ, "amqps": _RABBITMQ, "kafka": ("kafka", "Kafka")}


def kind_of(url: str) -> tuple[str, str]:
    """The module, which is also the extra to install, and the class."""
    scheme, separator, _ = url.partition("://")
    if not separator or scheme.lower() not in _KINDS:
        raise ConfigError("a broker's URL must start with amqp://, amqps:// or kafka://")
    return _KINDS[scheme.lower()]


def open_broker(url: str, namespace: str, timeout: float) -> Broker:
    extra, name = kind_of(url)
    try:
        module = importlib.import_module(f"{__name__}.{extra}")
    except ImportError as error:
        raise ConfigError(
            f"the broker needs the driver {error.name or error}: "
            f"install tarry with the extra [{extra}]"
        ) from None
    broker: Broker = getattr(module, name)(url, namespace, timeout)
    return broker
