"""The app's methods that enqueue and inspect jobs."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar, Unpack

from tarry._app.base import AppBase
from tarry._codec import encode_by_value
from tarry._core import checks
from tarry._errors import InvalidArgument, TooLarge
from tarry._jobs.api import search
from tarry._jobs.api.batch import Batch, BatchSubmission
from tarry._jobs.api.call import Call
from tarry._jobs.api.enqueue import Chain, Submission, aenqueue, enqueue
from tarry._jobs.api.job import Job
from tarry._jobs.api.options import JobOptions, with_options
from tarry._jobs.api.queue import Queue
from tarry._jobs.api.search import JobSearch
from tarry._jobs.features import keys
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.state.status import JobStatus, not_found, status_of
from tarry._stores.contract import State

R = TypeVar("R")


class JobMethods(AppBase):
    def enqueue_many(self, calls: Iterable[Call[R]], *, connection: object = None) -> list[Job[R]]:
        """Store a job for each call, in one atomic step. It is much faster than one at a time.

        Args:
            calls: Calls from `Task.prepare`.
            connection: Store them in this open transaction on the store's database.

        Returns:
            A handle on each job, in the order of the calls.

        Raises:
            InvalidArgument: An item is not a call of this app.
            StoreUnavailable: The store did not answer. Either all jobs are stored, or none.

        Example:
            app.enqueue_many(export.prepare(ward) for ward in wards)
        """
        return Submission(self._engine, calls, connection).store()

    async def aenqueue_many(
        self, calls: Iterable[Call[R]], *, connection: object = None
    ) -> list[Job[R]]:
        """The async form of `enqueue_many`."""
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
        """Enqueue a job by its task's name, without importing the task.

        Args:
            task: The task's name.
            args: The arguments, by parameter name. They are checked only if this app has the task.
            **options: The options of `Task.using`.

        Raises:
            InvalidArgument: An argument or an option is wrong.

        Example:
            app.send("billing.charge", {"invoice": 17}, queue="billing")
        """
        return enqueue(self._call(task, args, options))

    async def asend(
        self, task: str, args: Mapping[str, Any] | None = None, **options: Unpack[JobOptions]
    ) -> Job[Any]:
        """The async form of `send`."""
        return await aenqueue(self._call(task, args, options))

    def chain(self, *calls: Call[Any], connection: object = None) -> list[Job[Any]]:
        """Enqueue calls so that each runs after the one before it has succeeded.

        They are stored in one atomic step. If one fails, the later ones are cancelled.

        Args:
            *calls: Calls from `Task.prepare`.
            connection: Store them in this open transaction on the store's database.

        Example:
            app.chain(render.prepare(7), sign.prepare(7), mail.prepare(7))
        """
        return Chain(self._engine, calls, connection).store()

    async def achain(self, *calls: Call[Any], connection: object = None) -> list[Job[Any]]:
        """The async form of `chain`."""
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
        """Enqueue calls as one batch, whose jobs are counted together.

        Args:
            calls: The members, from `Task.prepare`.
            then: Runs once, when every member has succeeded.
            catch: Runs once, when the first member has failed for the last time.
            always: Runs once, when every member has ended.
            connection: Store them in this open transaction on the store's database.

        Raises:
            InvalidArgument: A call is unique, is debounced or has a key.

        Example:
            app.batch([load.prepare(row) for row in rows], then=report.prepare())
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
        """The async form of `batch`."""
        submission = BatchSubmission(self._engine, calls, then, catch, always, connection)
        await submission.astore()
        return submission.batch

    def find_batch(self, id: str) -> Batch:
        """Return a handle on the batch with this id.

        Raises:
            JobNotFound: No batch has this id. It may have been pruned.
        """
        batch = Batch(self._engine, _identifier(id))
        batch.status()
        return batch

    async def afind_batch(self, id: str) -> Batch:
        """The async form of `find_batch`."""
        return await self._core.offload(self.find_batch, id)

    def job(self, id: str | None = None, *, key: str | None = None) -> Job[Any]:
        """Return a handle on a stored job, by its id or by its key.

        Args:
            id: The job's id, as `Job.id` has it.
            key: The name that the job was given with `using(key=)`.

        Raises:
            JobNotFound: No job has this id or key. It may have been pruned.
            InvalidArgument: Both are given.

        Example:
            app.job(key="order:17").status()
        """
        if key is not None:
            if id is not None:
                raise InvalidArgument("give job() either an id or a key, not both")
            id = keys.job_id(self._core.store, checks.name(key, "key"))
        job: Job[Any] = Job(self._engine, _identifier(id))
        job._row()
        return job

    async def ajob(self, id: str | None = None, *, key: str | None = None) -> Job[Any]:
        """The async form of `job`."""
        return await self._core.offload(self.job, id, key=key)

    def _pages(self, wanted: JobSearch) -> Iterator[list[JobStatus]]:
        for page in search.pages(self._engine, wanted, 100):
            if page.rows:
                yield [status_of(self._engine, row) for row in page.rows]

    def jobs(
        self,
        *,
        state: State | str | None = None,
        queue: str | None = None,
        task: str | None = None,
        owner: str | int | None = None,
        tag: str | None = None,
        batch: str | None = None,
        parent: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[JobStatus]:
        """Iterate over the jobs that match every given filter, newest first.

        The store is read a page at a time, as you iterate.

        Args:
            state: Only jobs in this state, such as "failed".
            queue: Only jobs in this queue.
            task: Only jobs of the task with this name. Its aliases match too.
            owner: Only jobs of this owner.
            tag: Only jobs with this tag.
            batch: Only the members of the batch with this id.
            parent: Only the children of the workflow job with this id.
            since: Only jobs that were enqueued at this time or later.
            until: Only jobs that were enqueued before this time.

        Raises:
            InvalidArgument: `state` is not a state, a time has no time zone, or `since` is later
                than `until`.

        Example:
            for status in app.jobs(state="failed"):
                app.job(status.id).replay()
        """
        wanted = JobSearch.of(state, queue, task, owner, tag, None, batch, parent, since, until)
        pages = self._pages(wanted)
        return (status for page in pages for status in page)

    async def ajobs(
        self,
        *,
        state: State | str | None = None,
        queue: str | None = None,
        task: str | None = None,
        owner: str | int | None = None,
        tag: str | None = None,
        batch: str | None = None,
        parent: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncIterator[JobStatus]:
        """The async form of `jobs`."""
        wanted = JobSearch.of(state, queue, task, owner, tag, None, batch, parent, since, until)
        pages = self._pages(wanted)
        while page := await self._core.offload(lambda: next(pages, None)):
            for status in page:
                yield status

    def counts(self) -> dict[str, dict[State, int]]:
        """Return the number of jobs by queue and state. Empty queues and states are left out."""
        return self._core.store.count()

    async def acounts(self) -> dict[str, dict[State, int]]:
        """The async form of `counts`."""
        return await self._core.offload(self.counts)

    def queue(self, name: str) -> Queue:
        """Return a handle on the queue with this name, to pause or resume it."""
        return Queue(self._engine, name)


def _identifier(given: object) -> str:
    """Ids arrive from URLs and terminals, so whatever cannot be one is simply not found."""
    text = str(given).strip().lower()
    try:
        return checks.name(text, "id")
    except (InvalidArgument, TooLarge):
        raise not_found(text) from None
