"""Which transactions a server refuses as it nears `maxmemory`.

There are three kinds:

- Cache writes stop early, so that the cache never takes the memory that jobs need.
- New jobs and files stop at `maxmemory`.
- Everything else is always accepted. Workers need it to drain the server.

The kind follows from what a transaction writes, so no caller has to declare it.
"""

from collections.abc import Mapping

from tarry._stores.contract import FINAL, State, Transaction
from tarry._stores.redis import rows

_CACHE_PREFIX = "cache/"
_FILE_PREFIX = "chunk/"
# A worker writes one of these when it adds the job for an alert handler or for a cron tick.
_WORKER_PREFIXES = ("alert-history/", "schedule/")

# Shares of maxmemory. Both are below the share at which early pruning starts.
_CACHE_SHARE = 0.75
_SHORT_LIVED_CACHE_SHARE = 0.80  # so that a full cache can still coordinate its loads
_SHORT_LIVED_BYTES = 4096
_SHORT_LIVED_SECONDS = 300.0


def is_new_work(tx: Transaction, headers: Mapping[str, bytes | None]) -> bool:
    """Whether a full server must refuse `tx`. `headers` are the jobs as `tx` read them."""
    if not tx.added:
        return any(key.startswith(_FILE_PREFIX) for key in tx.puts)
    # A job that ends may add another job, such as its `on_failure` callback. So may a job that is
    # suspended, and to refuse that would hold up the outcomes that are stored with it.
    moves = [(rows.state_of(headers[i] or b""), job.state) for i, job in tx.saved.items()]
    ends_a_run = tx.finished or any(
        (new in FINAL and old not in FINAL) or (old is State.RUNNING and new is not old)
        for old, new in moves
    )
    return not (ends_a_run or tx.removed or any(k.startswith(_WORKER_PREFIXES) for k in tx.puts))


def cache_limit(tx: Transaction, records: Mapping[str, bytes | None]) -> tuple[float, int]:
    """Return the share of maxmemory that `tx` must fit in, and the bytes that it adds.

    The bytes are 0 if `tx` has no limit. `records` are the records as `tx` read them.
    """
    share, growth = _SHORT_LIVED_CACHE_SHARE, 0
    for key, (value, expires) in tx.puts.items():
        # An invalidation writes a record that never expires, and it must not be refused.
        if expires is None or not key.startswith(_CACHE_PREFIX):
            return 1.0, 0
        old = records.get(key)
        if len(value) > _SHORT_LIVED_BYTES or expires > tx.now + _SHORT_LIVED_SECONDS:
            share = _CACHE_SHARE
        elif old:  # such as the renewal of a lease
            continue
        growth += max(0, rows.RECORD_HEADER_BYTES + len(value) - len(old or b""))
    return share, growth
