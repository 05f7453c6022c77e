"""Faults in the proxies between the processes and the server, and in where the data is."""

import contextlib
import time

import tarry
from tests.chaos.settings import LEASE, MAX_WAIT
from tests.chaos.system import one_of, wait_up_to


def cut_connections(system, random):
    for proxy in system.proxies:
        proxy.cut()
    return 1


def move_slot(system, random):
    source, target = random.sample(system.redis_nodes, 2)
    if slots := system.backend.slots_of(source):
        system.backend.move_slot(random.choice(slots), source, target)
    return int(bool(slots))


def silence_producer(system, random):
    with one_of(system.producers, random) as host:
        host.proxy.silence()
        time.sleep(random.uniform(0.5, 1.5))
        host.proxy.restore()
    return 1


@contextlib.contextmanager
def _counting_lost_replies(proxies):
    before = sum(proxy.replies_lost for proxy in proxies)
    try:
        yield lambda: sum(proxy.replies_lost for proxy in proxies) - before
    finally:
        for proxy in proxies:
            proxy.lose_reply(None)


def lose_any_replies(system, random):
    """The server answers a request, often a commit, and the client never gets the answer."""
    with _counting_lost_replies(system.proxies) as lost:
        for _ in range(5):
            for proxy in system.proxies:
                proxy.lose_reply(random.choice([b"", b"COMMIT" if system.has_sql else b"EVALSHA"]))
            time.sleep(0.2)
        return lost()


def lose_enqueue_reply(system, random):
    """A producer sends the name of this task only when it enqueues a single job."""
    proxies = [host.proxy for host in system.producers]
    with _counting_lost_replies(proxies) as lost:
        for proxy in proxies:
            proxy.lose_reply(b"awaiting")
        return wait_up_to(2 * LEASE, lost)


def lose_claim_reply(system, random):
    """The store marks a job as running, and the worker never learns that it has the job.

    The first reply to a worker that names the job's task is the reply to its claim. On MySQL the
    claim is a transaction of several requests, so the reply to its COMMIT is dropped instead.
    """
    proxies = [host.proxy for host in system.workers]
    commit = b"COMMIT" if system.kind == "mysql" else None
    with _counting_lost_replies(proxies) as lost, contextlib.suppress(tarry.StoreUnavailable):
        for proxy in proxies:
            proxy.lose_reply(commit, after_reply=b"claim_reply_lost")
        job = system.app.send("claim_reply_lost", queue="faults")
        system.journal.note("ack", request=job.id, jobs=[job.id], duplicate=False)
        return wait_up_to(MAX_WAIT, lost)
    return 0
