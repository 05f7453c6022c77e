"""The local clock that measures waits. Tests replace it to drive a worker step by step."""

import time


class MonotonicClock:
    """Never use it for anything that is stored. Stored times come from the store's clock."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
