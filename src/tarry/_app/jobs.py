"""The app's methods that enqueue and inspect jobs."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, TypeVar, Unpack

from tarry._app.base import AppBase
from tarry._codec import encode_by_value
from tarry._core import checks
from tarry._errors import InvalidArgument, TooLarge
from tarry._jobs.api.batch import Batch, BatchSubmission
from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import Chain, Submission, aenqueue, enqueue
from tarry._jobs.api.job import Job
from tarry._jobs.api.options import JobOptions, with_options
from tarry._jobs.api.queue import Queue
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.state.queues import find_pages, job_filter
from tarry._jobs.state.status import JobStatus, not_found, status_of
from tarry._stores.contract import JobFilter, State

R = TypeVar("R")


class JobMethods(AppBase):
    def enqueue_many(self, calls: Iterable[Call[R]], *, connection: object = None) -> list[Job[R]]:
        """Store a job for each call, all or none."""
        return Submission(self._engine, calls, connection).store()

    async def aenqueue_many(
        self, calls: Iterable[Call[R]], *, connection: object = None
    ) -> list[Job[R]]:
        return await Submission(self._engine, calls, connection).astore()

    def _call(self, name: str, args: Mapping[str, Any] | None, options: JobOptions) -> Call[Any]:
        task = self._engine.tasks.get(name := checks.name(name, "a task's name"))
        encoded = encode_by_value(
            {} if args is None else args, f"{name}()", self._core.codec.registry
        )
        if task:
            encoded = task.signature.normalize(encoded)
        place = with_options(CallSettings.of(task), options)
        return Call(self._engine, task.name if task else name, task, encoded, place)

    def send(
        self, task: str, args: Mapping[str, Any] | None = None, **options: Unpack[JobOptions]
    ) -> Job[Any]:
        """Enqueue by name, without importing the task. `args` are by parameter name."""
        return enqueue(self._call(task, args, options))

    async def asend(
        self, task: str, args: Mapping[str, Any] | None = None, **options: Unpack[JobOptions]
    ) -> Job[Any]:
        return await aenqueue(self._call(task, args, options))

    def chain(self, *calls: Call[Any], connection: object = None) -> list[Job[Any]]:
        """Enqueue calls, all or none, so that each runs after the one before has succeeded."""
        return Chain(self._engine, calls, connection).store()

    async def achain(self, *calls: Call[Any], connection: object = None) -> list[Job[Any]]:
        return await Chain(self._engine, calls, connection).astore()

    def batch(
        self,
        calls: Iterable[Call[Any]],
        *,
        then: Call[Any] | None = None,
        catch: Call[Any] | None = None,
        always: Call[Any] | None = None,
        connection: object = None,
    ) -> Batch:
        """Enqueue calls as one batch.

        `then` runs when all have succeeded, `catch` at the first failure, `always` when all have
        ended.
        """
        submission = BatchSubmission(self._engine, calls, then, catch, always, connection)
        submission.store()
        return submission.batch

    async def abatch(
        self,
        calls: Iterable[Call[Any]],
        *,
        then: Call[Any] | None = None,
        catch: Call[Any] | None = None,
        always: Call[Any] | None = None,
        connection: object = None,
    ) -> Batch:
        submission = BatchSubmission(self._engine, calls, then, catch, always, connection)
        await submission.astore()
        return submission.batch

    def find_batch(self, id: str) -> Batch:
        """Raises `JobNotFound`."""
        batch = Batch(self._engine, _identifier(id))
        batch.status()
        return batch

    async def afind_batch(self, id: str) -> Batch:
        return await self._core.offload(self.find_batch, id)

    def job(self, id: str) -> Job[Any]:
        """Raises `JobNotFound`."""
        job: Job[Any] = Job(self._engine, _identifier(id))
        job._row()
        return job

    async def ajob(self, id: str) -> Job[Any]:
        return await self._core.offload(self.job, id)

    def _pages(self, where: JobFilter) -> Iterator[list[JobStatus]]:
        for page in find_pages(self._engine, where):
            yield [status_of(self._engine, row) for row in page]

    def jobs(
        self,
        *,
        state: State | str | None = None,
        queue: str | None = None,
        task: str | None = None,
        owner: str | int | None = None,
    ) -> Iterator[JobStatus]:
        """Matching jobs, newest first, read a page at a time as you iterate."""
        pages = self._pages(job_filter(state, queue, task, owner))
        return (status for page in pages for status in page)

    async def ajobs(
        self,
        *,
        state: State | str | None = None,
        queue: str | None = None,
        task: str | None = None,
        owner: str | int | None = None,
    ) -> AsyncIterator[JobStatus]:
        pages = self._pages(job_filter(state, queue, task, owner))
        while page := await self._core.offload(lambda: next(pages, None)):
            for status in page:
                yield status

    def counts(self) -> dict[str, dict[State, int]]:
        """The number of jobs in each queue and state. Empty queues and states are left out."""
        return self._core.store.count()

    async def acounts(self) -> dict[str, dict[State, int]]:
        return await self._core.offload(self.counts)

    def queue(self, name: str) -> Queue:
        return Queue(self._engine, name)


def _identifier(given: object) -> str:
    """Ids arrive from URLs and terminals, so whatever cannot be one is simply not found."""
    text = str(given).strip().lower()
    try:
        return checks.name(text, "id")
    except (InvalidArgument, TooLarge):
        raise not_found(text) from None
