"""What the parts of `Run` share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tarry._errors import InvalidState
from tarry._jobs.model.definition import Definition
from tarry._jobs.model.job_log import Entry
from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.requests import Link
from tarry._jobs.state.engine import Engine
from tarry._stores.contract import Claimed

if TYPE_CHECKING:
    import asyncio


class RunState:
    _engine: Engine
    _job: Claimed
    _token: str
    _task: Definition
    _metadata: JobMetadata

    # Set on the instance when they change, which keeps the start of a tiny job cheap.
    _cancelled = False
    _saw_cancel = False  # its code has read `cancelled`, and that was true
    _completed = False
    _worker_stops = False
    _last_in_process = False  # its isolated child is replaced after it
    _timer: "asyncio.Timeout | None" = None
    _passed_breaker = False
    _on_main_thread = False  # of a child process in which it runs alone
    _job_loop: Callable[[], Any] | None = None  # returns the loop of its worker child
    _error: BaseException | None = None  # what ended the attempt
    _link: Link | None = None  # to its worker's supervisor
    _on_log: Callable[[Any, Entry], None] | None = None  # takes the run, and a line that it logged
    _thread: int | None = None  # on which the job's function was called
    _root: "asyncio.Task[Any] | None" = None  # in which an async job's function was called

    def _must_stop(self) -> bool:
        """Whether an async job is being cancelled for a reason that cannot wait for a step."""
        return self._worker_stops or bool(self._timer and self._timer.expired())

    def _check_open(self) -> None:
        if self._task.item:
            raise InvalidState(
                "one run of a bulk task stands for many jobs, so it has no steps, no progress and "
                "no complete()"
            )
        if self._completed:
            raise InvalidState(f"job {self._job.id} has called complete(), so it can write no more")
