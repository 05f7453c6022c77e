"""RabbitMQ: a durable quorum queue for each queue, reached through the default exchange."""

from tarry._brokers.rabbitmq.broker import RabbitMQ

__all__ = ["RabbitMQ"]
