"""Each process reaches the one in-memory store through a network with faults."""

import hashlib
from collections import Counter
from functools import partial

from tarry import StoreUnavailable
from tarry._stores import open_store

EPOCH = 1_800_000_000
REQUESTS = (
    "insert", "poll", "claim_many", "finish", "transact", "get", "find", "count", "read", "scan",
    "purge", "now", "insert_if", "checkpoint", "fronts",
)  # fmt: skip


class Network:
    def __init__(self, kernel):
        self.kernel = kernel
        self.store = open_store("memory://")
        self.store.dialect.clock = lambda: EPOCH + kernel.now() + self.clock_offset
        self.clock_offset = 0.0
        self.down_until = 0.0
        self.lost_replies = self.lost_notifications = 0.0  # probabilities
        self.listeners = []
        self.requests = Counter()
        self.trace = hashlib.sha256()  # of every request, to show that a run repeats exactly

    def request(self, process, name, *args, **kwargs):
        kernel, chance = self.kernel, self.kernel.random.random
        kernel.sleep(chance() * 0.002)
        if kernel.now() < max(self.down_until, process.cut_off_until):
            kernel.sleep(chance() * 0.3)
            raise StoreUnavailable("the store did not answer")
        self.trace.update(f"{kernel.now()} {process.name} {name}".encode())
        self.requests[name] += 1
        call = partial(getattr(self.store, name), *args, **kwargs)
        if chance() < self.lost_replies:
            if name == "claim_many" and chance() < 0.3:  # it arrives after the client gave up
                kernel.spawn(process, call, after=chance() * 3)
            else:
                call()
            raise StoreUnavailable("the reply was lost")
        result = call()
        kernel.sleep(chance() * 0.002)
        return result

    def publish(self, channel, message=""):
        for process, own_channel, callback in self.listeners:
            if own_channel == channel and self.kernel.random.random() >= self.lost_notifications:
                self.kernel.spawn(process, partial(callback, message), after=0.001)

    def listen(self, process, channel, callback):
        self.listeners.append(listener := (process, channel, callback))
        return partial(self.listeners.remove, listener)


class RemoteStore:
    """The store as one process sees it."""

    description, timeout, pushes, shared = "the simulated store", 2.0, True, True
    rewrites_rows = False

    def __init__(self, network, process):
        for name in REQUESTS:
            setattr(self, name, partial(network.request, process, name))
        self.publish, self.id_filter = network.publish, network.store.id_filter
        self.listen = partial(network.listen, process)
