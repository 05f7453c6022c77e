"""The app's methods that report on the whole cluster."""

from tarry._app.cron import CronMethods
from tarry._core.checks import Duration
from tarry._cron.status import ScheduleStatus
from tarry._guards.overview import BreakerStatus, LockStatus, locks
from tarry._jobs.api.demand import demand
from tarry._jobs.api.history import JobHistory, history
from tarry._jobs.api.holders import breakers_with_waiters
from tarry._jobs.api.overview import Overview, overview


class OperatingMethods(CronMethods):
    def history(
        self, period: Duration = 3600, *, queue: str | None = None, task: str | None = None
    ) -> JobHistory:
        """Read what workers have done lately: counts, failures, waits and durations.

        Args:
            period: How far to go back, up to 30 days. A longer one has longer buckets.
            queue: Only the jobs of this queue.
            task: Only the jobs of the task with this name. Not with `queue`.

        Raises:
            InvalidArgument: `period` is over 30 days, or both `queue` and `task` are given.

        Example:
            app.history(timedelta(days=7), task="billing.charge").total.failed
        """
        return history(self._engine, period, queue, task)

    async def ahistory(
        self, period: Duration = 3600, *, queue: str | None = None, task: str | None = None
    ) -> JobHistory:
        """The async form of `history`."""
        return await self._core.offload(self.history, period, queue=queue, task=task)

    def locks(self) -> list[LockStatus]:
        """List the locks that are held, by name, with who holds each and who waits."""
        return locks(self._core)

    async def alocks(self) -> list[LockStatus]:
        """The async form of `locks`."""
        return await self._core.offload(self.locks)

    def breakers(self) -> list[BreakerStatus]:
        """List the breakers that have seen a failure within about a day, with who waits."""
        return breakers_with_waiters(self._engine)

    async def abreakers(self) -> list[BreakerStatus]:
        """The async form of `breakers`."""
        return await self._core.offload(self.breakers)

    def demand(self) -> dict[str, int]:
        """Return, by queue, how many jobs run or could start if there were workers for them.

        This is the number for an autoscaler. It is also right while no worker runs. It counts
        due ticks and what limits would let through, and leaves out the jobs of a paused queue.
        """
        return self._demand(overview(self._engine), self.schedules.all())

    async def ademand(self) -> dict[str, int]:
        """The async form of `demand`."""
        return await self._core.offload(self.demand)

    def _demand(self, summary: Overview, schedules: list[ScheduleStatus]) -> dict[str, int]:
        def needs_worker(one: ScheduleStatus) -> bool:
            is_due = one.next_run is not None and one.next_run.timestamp() <= summary.now
            return is_due or one.state == "new"  # only a worker stores a new one

        return demand(self._engine, summary, [one.queue for one in schedules if needs_worker(one)])
