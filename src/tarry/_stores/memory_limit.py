"""What a store with a memory limit offers beyond the contract, so that jobs can be pruned early."""

from typing import Protocol, runtime_checkable

from tarry._stores.contract import JobRow


@runtime_checkable
class MemoryLimited(Protocol):
    def memory_used(self) -> float:
        """The share of the memory limit that is in use. It is 0 if there is no limit."""

    def succeeded_jobs(self, skip: int, limit: int) -> list[JobRow | None]:
        """Succeeded jobs without their payloads, in the order in which they would be pruned.

        None stands for a job whose data has vanished. Fewer than `limit` means there are no more.
        """
