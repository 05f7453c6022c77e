"""Sending jobs' requests to the supervisor, and waiting for its replies."""

import asyncio
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from tarry._jobs.features.workflows.storage import DirectLink
from tarry._jobs.model.requests import Answer, Request, SaveStep
from tarry._jobs.state.engine import Engine
from tarry._worker.protocol import Replies, Reply, Requests

_GATHER = 0.0002  # jobs that got their replies together tend to send their next requests together
_SLOW = 0.1  # a step that runs for this long is stored as running


class SupervisorLink:
    """It has no timeout: the supervisor always replies, and its death ends the child.

    One thread does the sending. So requests move in batches, and a soft timeout, which is raised
    on the job's thread, cannot cut a message in two.
    """

    def __init__(self, engine: Engine, send: Callable[[Requests], None]) -> None:
        self._direct, self._send = DirectLink(engine, None), send
        self._numbers = itertools.count()
        self._resumed = 0  # the jobs that the latest replies were for
        self._unsent: SimpleQueue[tuple[int, Request] | bool] = SimpleQueue()  # False to stop
        self._if_slow: dict[object, tuple[float, Callable[[], SaveStep]]] = {}
        self._is_watching = False  # the sending thread wakes up by itself, to look at `_if_slow`
        self._waiting: dict[int, Callable[[Reply], None]] = {}
        self._open_in: int | None = None  # a process that a job has forked would get no replies

    def start(self) -> None:
        self._open_in = os.getpid()
        threading.Thread(target=self._send_all, name="tarry requests", daemon=True).start()

    def close(self) -> None:
        """From now on, the jobs that outlive their worker use the store themselves."""
        self._open_in = None
        self._unsent.put(False)
        for number in list(self._waiting):
            self._deliver(Reply(number, unanswered=True))

    def ask(self, request: Request) -> Answer:
        replies: SimpleQueue[Reply] = SimpleQueue()
        self._submit(request, replies.put)
        reply = replies.get()
        return self._direct.ask(request) if reply.unanswered else reply.unwrap()

    async def aask(self, request: Request) -> Answer:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Reply] = loop.create_future()

        def resolve(reply: Reply) -> None:
            if not future.cancelled():
                future.set_result(reply)

        def on_reply(reply: Reply) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(resolve, reply)

        self._submit(request, on_reply)
        reply = await future
        return await self._direct.aask(request) if reply.unanswered else reply.unwrap()

    def tell_if_slow(self, key: object, request: Callable[[], SaveStep]) -> None:
        self._if_slow[key] = time.monotonic() + _SLOW, request
        if not self._is_watching:
            self._is_watching = True
            self._unsent.put(True)

    def forget(self, key: object) -> None:
        self._if_slow.pop(key, None)

    def _slow_requests(self) -> list[tuple[int, Request]]:
        now = time.monotonic()
        due = [key for key, (at, _) in self._if_slow.copy().items() if at <= now]
        taken = filter(None, [self._if_slow.pop(key, None) for key in due])
        requests: list[tuple[int, Request]] = [(next(self._numbers), make()) for _, make in taken]
        self._is_watching = False  # first, so that a step that begins now is not missed
        self._is_watching |= bool(self._if_slow)
        return requests

    def _submit(self, request: Request, on_reply: Callable[[Reply], None]) -> None:
        number = next(self._numbers)
        self._waiting[number] = on_reply  # before the check, so that `close` cannot miss it
        if self._open_in == os.getpid():
            self._unsent.put((number, request))
        else:
            self._deliver(Reply(number, unanswered=True))

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):  # the supervisor is gone
            look_at = 0.0
            while True:
                items: list[tuple[int, Request] | bool] = []
                with contextlib.suppress(Empty):
                    items.append(self._unsent.get(timeout=_SLOW if self._is_watching else None))
                if self._resumed > 1:
                    self._resumed = 0
                    time.sleep(_GATHER)
                items += [self._unsent.get() for _ in range(self._unsent.qsize())]
                if False in items:
                    return
                requests = [item for item in items if isinstance(item, tuple)]
                if not items or time.monotonic() >= look_at:
                    look_at, requests = time.monotonic() + _SLOW, self._slow_requests() + requests
                if requests:
                    self._send(Requests(requests))

    def on_replies(self, replies: Replies) -> None:
        self._resumed = len(replies.items)
        for reply in replies.items:
            self._deliver(reply)

    def _deliver(self, reply: Reply) -> None:
        if on_reply := self._waiting.pop(reply.number, None):
            on_reply(reply)
