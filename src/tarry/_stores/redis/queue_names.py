"""Turning the stored queue name of a marked job back into its real queue and `min_format`."""

from collections.abc import Callable, Collection, Iterable

from tarry._stores.common import marked_queues
from tarry._stores.contract import JobRow
from tarry._stores.redis import rows


class QueueNames:
    def __init__(self, read: Callable[[Collection[str]], dict[str, bytes]]) -> None:
        self._read = read
        self._long_names: dict[str, str] = {}

    def learn(self, names: Iterable[str]) -> None:
        """Read the real names that these stored names are too short to hold, in one request."""
        unknown = {
            marked_queues.pause_key(stored): stored
            for stored in names
            if stored not in self._long_names and marked_queues.parse(stored)[0] is None
        }
        for key, queue in self._read(unknown).items():
            self._long_names[unknown[key]] = queue.decode()

    def resolve(self, stored: str) -> tuple[str, int]:
        """Return the real queue name and the `min_format`."""
        queue, min_format = marked_queues.parse(stored)
        if queue is None:
            self.learn([stored])
            queue = self._long_names.get(stored, stored)  # the record may have been evicted
        return queue, min_format

    def decode_job(self, job_id: str, header: bytes, payload: bytes | None) -> JobRow:
        job = rows.decode(job_id, header, payload)
        if job.queue.startswith(marked_queues.MARK):
            job.queue, job.min_format = self.resolve(job.queue)
        return job
