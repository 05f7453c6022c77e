"""The in-process half of `publish` and `listen`, which every store shares."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger("tarry")

Hear = Callable[[str], None]


class Listeners:
    """Who in this process listens to which channel."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_channel: dict[str, tuple[Hear, ...]] = {}

    def add(self, channel: str, hear: Hear) -> Callable[[], None]:
        def stop() -> None:
            with self._lock:
                rest = tuple(h for h in self._by_channel.pop(channel, ()) if h is not hear)
                if rest:
                    self._by_channel[channel] = rest

        with self._lock:
            self._by_channel[channel] = (*self._by_channel.get(channel, ()), hear)
        return stop

    def channels(self) -> list[str]:
        return list(self._by_channel)

    def tell(self, channel: str, message: str) -> None:
        for hear in self._by_channel.get(channel, ()):
            try:
                hear(message)
            except Exception:
                log.exception("A listener on %r failed", channel)
