"""From librdkafka's errors to tarry's."""

import contextlib
import re
from collections.abc import Iterator

from confluent_kafka import KafkaError, KafkaException

from tarry._brokers.contract import Broker
from tarry._errors import ConfigError, TarryError, TooLarge

_NOT_ALLOWED = {
    KafkaError.SASL_AUTHENTICATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
}
_NO_TOPIC = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC}
# librdkafka also reports a connection that breaks during the login as a failed login.
_INTERRUPTED = re.compile("transport failure|timed out|disconnected|handle destroyed", re.I)
# These parts differ each time, so the same problem would be logged again and again.
_DETAILS = re.compile(r"^\S+://\S+: | \(after \d+ms in state .*$")


class KafkaErrors:
    """Translates one client's errors.

    librdkafka reports a connection's problem to a callback, and then retries. The call itself only
    times out. So this class remembers the latest problem, and gives it as the cause.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.clear()

    def clear(self) -> None:
        self.latest, self._is_refusal = "", False

    def record(self, error: KafkaError) -> None:
        """The client's error callback."""
        if error.code() != KafkaError._ALL_BROKERS_DOWN or not self.latest:  # that names no cause
            self.latest, self._is_refusal = error.str(), _is_refusal(error)

    def refusal(self) -> ConfigError | None:
        """The error to raise if the latest problem was a wrong login or certificate."""
        return self._broker.refused(_DETAILS.sub("", self.latest)) if self._is_refusal else None

    def describe(self, error: KafkaError, topic: str) -> str:
        if not topic:
            return error.str()
        if error.code() in _NO_TOPIC:
            return f"the topic {topic} does not exist. Create it, or let the cluster create topics"
        return f"topic {topic}: {error.str()}"

    def translate(self, error: KafkaError, topic: str = "") -> TarryError:
        text = self.describe(error, topic)
        if _is_refusal(error):
            return self._broker.refused(text)
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            return TooLarge(f"the call is larger than the broker {self._broker.description} allows")
        cause = f" ({self.latest})" if self.latest else ""
        return self.refusal() or self._broker.unavailable(text + cause)

    @contextlib.contextmanager
    def translated(self, topic: str = "") -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.translate(error.args[0], topic) from None


def _is_refusal(error: KafkaError) -> bool:
    if error.code() == KafkaError._AUTHENTICATION:
        return not _INTERRUPTED.search(error.str())
    if error.code() == KafkaError._SSL:
        return "certificate verify failed" in error.str()
    return error.code() in _NOT_ALLOWED
