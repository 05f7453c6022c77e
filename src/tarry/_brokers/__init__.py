"""Brokers, chosen by URL. A driver is imported only when its broker is opened."""

import importlib

from tarry._brokers.contract import Broker
from tarry._errors import ConfigError
from tarry._stores.common.url import scheme_of

# The names of the module and of its class. The extra to install has the same name as the module.
RABBITMQ = ("rabbitmq", "RabbitMQ")
KAFKA = ("kafka", "Kafka")
_DRIVERS = {
    **dict.fromkeys(["amqp", "amqps", "pyamqp", "pyamqps", "librabbitmq"], RABBITMQ),
    "kafka": KAFKA,
}


def driver_for(url: str) -> tuple[str, str]:
    scheme, suffix = scheme_of(url)
    if scheme not in _DRIVERS or suffix not in ("", "ssl"):
        raise ConfigError("a broker's URL must start with amqp://, amqps:// or kafka://")
    return _DRIVERS[scheme]


def open_broker(url: str, namespace: str, timeout: float) -> Broker:
    extra, name = driver_for(url)
    try:
        module = importlib.import_module(f"{__name__}.{extra}")
    except ImportError as error:
        raise ConfigError(
            f"the broker needs the driver {error.name or error}: "
            f"install tarry with the extra [{extra}]"
        ) from None
    broker: Broker = getattr(module, name)(url, namespace, timeout)
    return broker
