"""Decides which fault comes next, and when there have been enough."""

import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from random import Random

from tests.chaos import faults
from tests.chaos.faults.takeovers import Takeovers
from tests.chaos.settings import STALLED


class Injector:
    """One thread injects takeovers and another the other faults, so that faults overlap.

    They go on until each fault has taken effect and `jobs` jobs are enqueued. With `only`, they
    inject just the faults whose name contains one of those strings.
    """

    def __init__(self, system, jobs, seed, only=()):
        def chosen(group):
            return {n: f for n, f in group.items() if not only or any(s in n for s in only)}

        self._system, self._jobs, self._seed = system, jobs, seed
        self._takeovers = Takeovers(system)
        self._takeover_faults = chosen(self._takeovers.by_name())
        self._groups = list(filter(None, [chosen(faults.by_name(system)), self._takeover_faults]))
        if not self._groups:
            raise ValueError(f"no fault on {system.kind} has a name that contains one of {only}")
        self._counts = {name: 0 for group in self._groups for name in group}
        self._stop = threading.Event()

    def run(self):
        """Return how many times each fault took effect."""
        with ThreadPoolExecutor() as pool:
            threads = [pool.submit(self._inject, group) for group in self._groups]
            try:
                self._wait_until_done(threads)
            finally:
                self._stop.set()
            for thread in threads:
                thread.result()
        return self._counts

    def _wait_until_done(self, threads):
        before, since = None, 0
        while not wait(threads, 0.2, FIRST_EXCEPTION).done:
            left = self._jobs_left(), self._missing(self._counts), self._late_writes_left()
            if not any(left) or self._system.has_lost_a_process():
                return
            if left != before:
                before, since = left, time.monotonic()
            elif time.monotonic() - since > 3 * STALLED:
                self._system.journal.note("unexpected_error", text=f"the run stalled at {left}")
                return

    def _jobs_left(self):
        acks = self._system.journal.read()["ack"]
        return max(self._jobs - sum(len(e["jobs"]) for e in acks if not e["duplicate"]), 0)

    def _late_writes_left(self):
        return len(self._takeovers.pending) if self._takeover_faults else 0

    def _missing(self, names):
        return [name for name in names if not self._counts[name]]

    def _inject(self, group):
        random = Random(f"{self._seed}/{min(group)}")
        while not self._stop.is_set():
            # Once the jobs are enqueued, only missing faults are injected. Otherwise outages could
            # prevent takeovers for ever, because after each outage a takeover waits a whole lease.
            again = self._jobs_left() or (
                group is self._takeover_faults and self._takeovers.pending
            )
            names = self._missing(group) or (list(group) if again else [])
            for name in random.sample(names, len(names)):
                if self._stop.wait(random.uniform(0.1, 0.7)):
                    return
                began = time.monotonic()
                count = group[name](self._system, random)
                self._system.journal.note("fault", name=name, began=began, count=count)
                self._counts[name] += count
            self._stop.wait(0.2)
