"""Sending jobs' requests to the supervisor, and waiting for its replies."""

import asyncio
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from tarry._jobs.features.step_storage import DirectLink
from tarry._jobs.model.requests import Answer, Request
from tarry._jobs.state.engine import Engine
from tarry._worker.protocol import Replies, Reply, Requests

_GATHER = 0.0002  # jobs that got their replies together tend to send their next requests together


class SupervisorLink:
    """It has no timeout: the supervisor replies within the store's, and its death ends the child.

    One thread does the sending. So requests move in batches, and a soft timeout, which is raised
    on the job's thread, cannot cut a message in two.
    """

    def __init__(self, engine: Engine, send: Callable[[Requests], None]) -> None:
        self._direct, self._send = DirectLink(engine, None), send
        self._numbers = itertools.count()
        self._resumed = 0  # the jobs that the latest replies were for
        self._unsent: SimpleQueue[tuple[int, Request] | None] = SimpleQueue()
        self._waiting: dict[int, Callable[[Reply], None]] = {}
        self._open_in: int | None = None  # a process that a job has forked would get no replies

    def start(self) -> None:
        self._open_in = os.getpid()
        threading.Thread(target=self._send_all, name="tarry requests", daemon=True).start()

    def close(self) -> None:
        """From now on, the jobs that outlive their worker use the store themselves."""
        self._open_in = None
        self._unsent.put(None)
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

    def _submit(self, request: Request, on_reply: Callable[[Reply], None]) -> None:
        number = next(self._numbers)
        self._waiting[number] = on_reply  # before the check, so that `close` cannot miss it
        if self._open_in == os.getpid():
            self._unsent.put((number, request))
        else:
            self._deliver(Reply(number, unanswered=True))

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):  # the supervisor is gone
            while True:
                items = [self._unsent.get()]
                if self._resumed > 1:
                    self._resumed = 0
                    time.sleep(_GATHER)
                items += [self._unsent.get() for _ in range(self._unsent.qsize())]
                if None in items:
                    return
                self._send(Requests([item for item in items if item]))

    def on_replies(self, replies: Replies) -> None:
        self._resumed = len(replies.items)
        for reply in replies.items:
            self._deliver(reply)

    def _deliver(self, reply: Reply) -> None:
        if on_reply := self._waiting.pop(reply.number, None):
            on_reply(reply)
