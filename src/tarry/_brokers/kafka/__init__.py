"""Kafka: a topic for each queue, and one consumer group for the app's workers."""

from tarry._brokers.kafka.broker import Kafka

__all__ = ["Kafka"]
