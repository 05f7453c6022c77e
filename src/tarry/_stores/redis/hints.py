"""Hints over one pub/sub channel per namespace, sent and heard by background threads."""

import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable

import msgspec
import redis

from tarry._errors import TarryError
from tarry._forking import reset_after_fork
from tarry._stores.hints import Hear, Listeners
from tarry._stores.redis.link import Link
from tarry._stores.redis.pool import Pool

log = logging.getLogger("tarry")

_GAP = 0.005  # between sends, in which equal hints merge
_LINGER = 10.0  # how long the sending thread waits for another hint
_FLUSH = 1.0  # how long closing or exiting waits for the last hints to go
_BACKLOG = 10_000
_PING = 1.0

_decode = msgspec.msgpack.Decoder(tuple[bytes, list[tuple[str, str]]]).decode
_everyone: "weakref.WeakSet[Hints]" = weakref.WeakSet()


class Hints:
    def __init__(self, pool: Pool, channel: bytes) -> None:
        self._pool = pool
        self._channel = channel
        self.after_fork()
        reset_after_fork(self)
        _everyone.add(self)

    def after_fork(self) -> None:
        self._origin = os.urandom(8)
        self._listeners = Listeners()
        self._changed = threading.Condition(threading.Lock())
        self._outbox: dict[tuple[str, str], None] = {}
        self._sender: threading.Thread | None = None
        self._subscription: _Subscription | None = None

    def publish(self, channel: str, message: str) -> None:
        self._listeners.tell(channel, message)
        with self._changed:
            if (channel, message) in self._outbox or len(self._outbox) >= _BACKLOG:
                return
            self._outbox[channel, message] = None
            if self._sender:
                self._changed.notify_all()
            else:
                self._sender = _start(self._send, "tarry-redis-publish")

    def listen(self, channel: str, hear: Hear) -> Callable[[], None]:
        stop = self._listeners.add(channel, hear)
        with self._changed:
            if self._subscription is None:
                self._subscription = _Subscription(self._pool, self._channel, self._deliver)
        return stop

    def flush(self) -> None:
        """Let the sending thread send what is left and end."""
        with self._changed:
            sender, self._sender = self._sender, None
            self._changed.notify_all()
        if sender:
            sender.join(_FLUSH)

    def close(self) -> None:
        self.flush()
        with self._changed:
            subscription, self._subscription = self._subscription, None
        if subscription:
            subscription.end()

    def _send(self) -> None:
        me, wanted = threading.current_thread(), True
        while wanted:
            with self._changed:
                if not self._outbox and self._sender is me:
                    self._changed.wait(_LINGER)
                hints, self._outbox = list(self._outbox), {}
                if not hints and self._sender is me:
                    self._sender = None
                wanted = self._sender is me
            if hints:
                try:
                    packed = msgspec.msgpack.encode((self._origin, hints))
                    self._pool.ask(b"PUBLISH", self._channel, packed)
                except (TarryError, UnicodeError) as error:
                    log.debug("Hints were dropped: %s", error)
            if wanted:
                time.sleep(_GAP)

    def _deliver(self, packed: bytes | None) -> None:
        if packed is None:
            origin, hints = b"", [(channel, "") for channel in self._listeners.channels()]
        else:
            origin, hints = _decode(packed)
        if origin != self._origin:
            for channel, message in hints:
                self._listeners.tell(channel, message)


class _Subscription:
    """Passes each message to `deliver`, and None whenever some may have been missed."""

    def __init__(self, pool: Pool, channel: bytes, deliver: Callable[[bytes | None], None]) -> None:
        self._pool = pool
        self._channel = channel
        self._deliver = deliver
        self._ended = threading.Event()
        self._link: Link | None = None
        _start(self._run, "tarry-redis-listen")

    def end(self) -> None:
        self._ended.set()
        if link := self._link:
            link.interrupt()

    def _run(self) -> None:
        pause = 0.0
        while not self._ended.wait(pause):
            pause = min(2 * pause + 0.05, 1.0)
            try:
                link = self._link = self._pool.server.connect(self._deadline())
                with contextlib.closing(link):
                    link.ask(self._deadline(), b"SUBSCRIBE", self._channel)
                    pause = 0.05
                    self._deliver(None)
                    self._hear(link)
            except (redis.RedisError, TarryError, OSError, msgspec.DecodeError) as error:
                log.debug("Not hearing hints: %s", self._pool.server.explain(error))

    def _hear(self, link: Link) -> None:
        deadline = self._deadline() + _PING
        while not self._ended.is_set():
            message = link.receive(_PING)
            if message is None:
                link.send(deadline, b"PING")  # raises once pings have gone unanswered for too long
                continue
            deadline = self._deadline() + _PING
            if message[0] == b"message":
                self._deliver(message[2])

    def _deadline(self) -> float:
        return time.monotonic() + self._pool.timeout


def _start(work: Callable[[], None], name: str) -> threading.Thread | None:
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is shutting down, and hints may be lost
        return None
    return thread


@atexit.register
def _flush_all() -> None:
    for hints in list(_everyone):
        hints.flush()
