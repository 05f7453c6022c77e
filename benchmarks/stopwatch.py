"""The body of every benchmark job. It writes its start time to shared memory."""

import mmap
import os
import re
import time

CAPACITY = 1_100_000
SIZE = 9 * CAPACITY
URL = os.environ.get("BENCH_URL", "")


class Stopwatch:
    def __init__(self, path):
        with open(path, "r+b") as file:
            shared = memoryview(mmap.mmap(file.fileno(), SIZE))
        self.starts, self.counts = shared[: 8 * CAPACITY].cast("d"), shared[8 * CAPACITY :]

    def mark(self, number):
        self.starts[number] = time.monotonic()
        self.counts[number] += 1

    def clear(self):
        """Let the jobs' numbers be used again."""
        self.counts[:] = bytes(CAPACITY)

    def pending(self, total):
        return self.counts[:total].tobytes().count(0)

    def first_start(self, total):
        counts = self.counts[:total].tobytes()
        return min(self.starts[found.start()] for found in re.finditer(b"\1", counts))


shared = Stopwatch(os.environ["BENCH_STOPWATCH"]) if "BENCH_STOPWATCH" in os.environ else None
mark = shared and shared.mark
