"""A store's `publish` and `listen`: within this process, and through a server to others."""

import atexit
import logging
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tarry._errors import TarryError
from tarry._forking import reset_after_fork, start_thread

log = logging.getLogger("tarry")

Callback = Callable[[str], None]
Notification = tuple[str, str]  # a channel and a message

_SEND_GAP = 0.004  # between sends, so that a burst of enqueues shares one
_MAX_UNSENT = 10_000
_SENDER_IDLE = 5.0  # how long the sending thread waits for more before it ends
_FLUSH_TIMEOUT = 2.0  # how long closing or exiting waits for the last send


class Notifier:
    """Delivers notifications to the callbacks in this process."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: dict[str, tuple[Callback, ...]] = {}

    def publish(self, channel: str, message: str) -> None:
        self.dispatch(channel, message)

    def listen(self, channel: str, callback: Callback) -> Callable[[], None]:
        """Call `callback` with each message on the channel, until the result is called."""

        def stop() -> None:
            with self._lock:
                rest = tuple(c for c in self._callbacks.get(channel, ()) if c is not callback)
                if rest:
                    self._callbacks[channel] = rest
                else:
                    self._callbacks.pop(channel, None)

        with self._lock:
            self._callbacks[channel] = (*self._callbacks.get(channel, ()), callback)
        return stop

    def channels(self) -> list[str]:
        return list(self._callbacks)

    def dispatch(self, channel: str, message: str) -> None:
        """Call this process's callbacks for the channel."""
        for callback in self._callbacks.get(channel, ()):
            try:
                callback(message)
            except Exception:
                log.exception("A listener on %r failed", channel)


class Subscription:
    """One listening thread's link to its notifier."""

    def __init__(self, notifier: "ServerNotifier") -> None:
        self._notifier = notifier
        self.ended = threading.Event()
        self.retry_after = 0.0
        self.interrupt: Callable[[], None] | None = None  # makes `_receive` return at once

    @property
    def active(self) -> bool:
        """Whether the thread must go on receiving."""
        return self._notifier._subscription is self

    def connected(self) -> None:
        """Tell every callback that it may have missed messages."""
        self.retry_after = 0.0
        for channel in self._notifier.channels():
            self._notifier.dispatch(channel, "")


class _Sender:
    def __init__(self) -> None:
        self.wake = threading.Event()
        self.finished = threading.Event()


class ServerNotifier(Notifier, ABC):
    """Also sends notifications to other processes and receives theirs, on one thread for each.

    A subclass sends `origin` with each notification. It skips those that come back with its own
    `origin`, because `publish` has already delivered them.
    """

    def __init__(self, *errors: type[Exception]) -> None:
        """`errors` are what `_send` and `_receive` raise in an outage, besides tarry's own."""
        super().__init__()
        self._errors: tuple[type[Exception], ...] = (TarryError, OSError, UnicodeError, *errors)
        _notifiers.add(self)

    def after_fork(self) -> None:
        super().after_fork()
        self.origin = os.urandom(8)
        self._unsent: dict[Notification, None] = {}
        self._sender: _Sender | None = None
        self._subscription: Subscription | None = None

    @abstractmethod
    def _send(self, notifications: Sequence[Notification]) -> None:
        """Send these to the server. If it raises, they are dropped."""

    @abstractmethod
    def _receive(self, subscription: Subscription) -> None:
        """Subscribe, call `subscription.connected()`, and `dispatch` while it is `active`.

        It is called again after it returns or raises, unless it has set `subscription.ended`.
        """

    def publish(self, channel: str, message: str) -> None:
        self.dispatch(channel, message)
        with self._lock:
            first = not self._unsent
            if len(self._unsent) < _MAX_UNSENT:
                self._unsent[channel, message] = None
            running = self._sender
            sender = self._sender = running or _Sender()
        if running is None:
            if not start_thread("tarry-notify", lambda: self._keep_sending(sender)):
                self._sender = None
        elif first:
            sender.wake.set()

    def listen(self, channel: str, callback: Callback) -> Callable[[], None]:
        stop = super().listen(channel, callback)
        with self._lock:
            running = self._subscription
            subscription = self._subscription = running or Subscription(self)
        if running is None:
            start_thread("tarry-listen", lambda: self._keep_receiving(subscription))
        return stop

    def flush(self) -> None:
        """Let the sending thread send what is left, and wait a short time for it to end."""
        with self._lock:
            sender, self._sender = self._sender, None
        if sender:
            sender.wake.set()
            sender.finished.wait(_FLUSH_TIMEOUT)

    def close(self) -> None:
        """End both threads. A later `publish` or `listen` starts them again."""
        self.flush()
        with self._lock:
            subscription, self._subscription = self._subscription, None
        if subscription:
            subscription.ended.set()
            if interrupt := subscription.interrupt:
                interrupt()

    def _keep_sending(self, sender: _Sender) -> None:
        idle = False
        while True:
            sender.wake.clear()
            with self._lock:
                batch, self._unsent = list(self._unsent), {}
                if idle and not batch and self._sender is sender:
                    self._sender = None
                last = self._sender is not sender
            try:
                if batch:
                    self._send(batch)
            except self._errors as error:
                log.debug("Dropped %d notifications: %s", len(batch), type(error).__name__)
            if last:
                sender.finished.set()
                return
            time.sleep(_SEND_GAP)
            idle = not sender.wake.wait(_SENDER_IDLE)

    def _keep_receiving(self, subscription: Subscription) -> None:
        while not subscription.ended.wait(subscription.retry_after) and subscription.active:
            try:
                self._receive(subscription)
            except self._errors as error:
                # Only the type: a driver's message may quote the password.
                log.debug("Not receiving notifications: %s", type(error).__name__)
            subscription.retry_after = min(2 * subscription.retry_after + 0.05, 1.0)


_notifiers: weakref.WeakSet[ServerNotifier] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for notifier in list(_notifiers):
        notifier.flush()
