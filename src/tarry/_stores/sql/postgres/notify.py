"""Hints between processes, by NOTIFY and LISTEN.

NOTIFY holds a server-wide lock through its commit, so it never joins a transaction that must
reach the disk. A thread sends what has gathered, and each hint once.
"""

import atexit
import logging
import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic, sleep

import msgspec

from tarry._errors import TarryError
from tarry._forking import reset_after_fork
from tarry._stores.hints import Hear, Listeners
from tarry._stores.sql.postgres.link import PostgresLink
from tarry._stores.sql.server.link import Lost, ready
from tarry._stores.sql.statements import Statement

log = logging.getLogger("tarry")

_GAP = 0.003  # between sends, so that a burst of enqueues shares one
_MOST_UNSENT = 10_000
_LINGER = 5.0
_FLUSH_WITHIN = 2.0
_PING_EVERY = 3.0
_decode = msgspec.json.Decoder(tuple[str, str, str]).decode


class Hints:
    def __init__(
        self,
        channel: str,
        send: Callable[[Statement], object],
        connect: Callable[[], PostgresLink],
        timeout: float,
    ) -> None:
        self._channel, self._send, self._connect, self._timeout = channel, send, connect, timeout
        self._listeners = Listeners()
        self.after_fork()
        reset_after_fork(self)
        _all.add(self)

    def after_fork(self) -> None:
        self._origin = secrets.token_hex(8)
        self._changed = threading.Condition(threading.Lock())
        self._unsent: dict[tuple[str, str], None] = {}
        self._has_sender = self._sending = False
        self._stop_listening: threading.Event | None = None

    def publish(self, channel: str, message: str) -> None:
        self._listeners.tell(channel, message)
        with self._changed:
            if not self._unsent:
                self._changed.notify_all()
            if len(self._unsent) < _MOST_UNSENT:
                self._unsent[channel, message] = None
            if not self._has_sender:
                self._has_sender = _start(self._keep_sending, "tarry-notify")

    def _keep_sending(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(
                    lambda: self._unsent or not self._has_sender, _LINGER
                ):
                    self._has_sender = False
                if not self._has_sender:
                    return
                hints, self._unsent, self._sending = self._unsent, {}, True
            try:
                payloads = [msgspec.json.encode((self._origin, *hint)).decode() for hint in hints]
                notify = "SELECT 1 FROM unnest(?::text[]) AS hint, pg_notify(?, hint)"
                self._send(Statement(notify, (payloads, self._channel)))
            except (TarryError, UnicodeError) as error:
                log.debug("Dropped %d hints: %s", len(hints), error)
            with self._changed:
                self._sending = False
                self._changed.notify_all()
            sleep(_GAP)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._has_sender and (self._unsent or self._sending)),
                min(self._timeout, _FLUSH_WITHIN),
            )

    def listen(self, channel: str, hear: Hear) -> Callable[[], None]:
        stop = self._listeners.add(channel, hear)
        with self._changed:
            if self._stop_listening is None:
                stopped = self._stop_listening = threading.Event()
                _start(lambda: self._keep_listening(stopped), "tarry-listen")
        return stop

    def _keep_listening(self, stopped: threading.Event) -> None:
        pause = 0.05
        while not stopped.is_set():
            with suppress(Lost, TarryError), closing(self._connect()) as link:
                if not link.direct:
                    return  # LISTEN would stay behind on a connection that others get next
                link.exchange([Statement(f'LISTEN "{self._channel}"')], self._deadline())
                pause = 0.05
                for channel in self._listeners.channels():
                    self._listeners.tell(channel, "")
                self._relay(link, stopped)
            stopped.wait(pause)
            pause = min(pause * 2, 1.0)

    def _relay(self, link: PostgresLink, stopped: threading.Event) -> None:
        heard_at = monotonic()
        while not stopped.is_set():
            for payload in link.notifications():
                with suppress(msgspec.DecodeError):  # anyone may notify any channel
                    origin, channel, message = _decode(payload)
                    if origin != self._origin:
                        self._listeners.tell(channel, message)
            if ready(link.fileno(), 0.25):
                heard_at = monotonic()
            elif monotonic() - heard_at > min(_PING_EVERY, self._timeout):
                link.exchange([Statement("SELECT 1")], self._deadline())
                heard_at = monotonic()

    def _deadline(self) -> float:
        return monotonic() + min(self._timeout, _PING_EVERY)

    def close(self) -> None:
        self.flush()
        with self._changed:
            self._has_sender = False
            self._changed.notify_all()
            if self._stop_listening:
                self._stop_listening.set()
                self._stop_listening = None


def _start(work: Callable[[], None], name: str) -> bool:
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:  # no thread starts once the interpreter is exiting
        return False
    return True


_all: weakref.WeakSet[Hints] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for hints in list(_all):
        hints.flush()
