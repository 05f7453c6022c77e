"""The log lines of a child's jobs, until the next report takes them."""

from time import monotonic
from weakref import WeakKeyDictionary

from tarry._jobs.api.run import Run
from tarry._jobs.model.job_log import Entry, LogChunk
from tarry._jobs.runtime.log_capture import LogBuffer

# A line is sent at once, because the last lines before a crash or a kill matter most. Above this
# rate, lines wait a few milliseconds for the next report.
_AT_ONCE_PER_SECOND = 200


class LogOutbox:
    def __init__(self) -> None:
        self.unsent: dict[Run, None] = {}
        self._buffers: WeakKeyDictionary[Run, LogBuffer] = WeakKeyDictionary()
        self._second = self._lines = 0

    def add(self, run: Run, entry: Entry) -> bool:
        """Return whether to send the line at once."""
        buffer = self._buffers.get(run) or self._buffers.setdefault(
            run, LogBuffer(run._engine.core.cipher, run.attempt)
        )
        buffer.add(entry)
        self.unsent[run] = None
        second = int(monotonic())
        self._second, self._lines = second, self._lines + 1 if second == self._second else 1
        return self._lines <= _AT_ONCE_PER_SECOND

    def take(self) -> list[tuple[str, str, list[LogChunk]]]:
        taken = []
        for run in list(self.unsent):
            del self.unsent[run]  # first, so that a line that comes now is not forgotten
            if chunks := self._buffers[run].take():
                taken.append((run.id, run._token, chunks))
        return taken
