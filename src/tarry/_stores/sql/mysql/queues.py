"""Polling and claiming on MySQL and MariaDB, in a few round trips for any number of queues."""

from collections.abc import Collection, Sequence
from typing import Any

from tarry._stores.common.marked_queues import claimable_names
from tarry._stores.contract import Claimed, ClaimRequest
from tarry._stores.sql.dialect import Dialect, Heads
from tarry._stores.sql.statements import Program, Rows, Statement, together, unions

_READY = "FROM {jobs} FORCE INDEX (line) WHERE state = 'ready' AND rest_due = 0"
_IN_ORDER = "ORDER BY place, due, seq"
_HEAD = f"(SELECT queue, place, due {_READY} AND queue = ? {_IN_ORDER} LIMIT 1)"
_NEXT_HEAD = f"(SELECT queue, place, due {_READY} AND queue > ? ORDER BY queue, place, due LIMIT 1)"
_SCAN_AT_ONCE = 50_000  # index entries
_NAMES_BETWEEN = (
    f"(SELECT DISTINCT queue FROM (SELECT queue {_READY} AND queue > ? AND queue < ? "
    f"ORDER BY queue LIMIT {_SCAN_AT_ONCE}) AS some_jobs)"
)
_ABOVE_ALL = b"\xff"  # a byte that UTF-8 never has
_CLAIMED = "id, task, attempt + 1, payload, notes"
_LOCK = (
    f"SELECT {_CLAIMED} {_READY} AND queue = ? "
    f"AND (place > ? OR place = ? AND due >= ?) {_IN_ORDER} LIMIT ? FOR UPDATE SKIP LOCKED"
)
_FRONT = f"SELECT place, due, seq, id {_READY} AND queue = ? {_IN_ORDER} LIMIT ?"
# With state = 'ready', the planner could read the whole index of ready jobs.
_LOCK_BY_ID = (
    f"SELECT {_CLAIMED}, state = 'ready' AND queue IN (?) FROM {{jobs}} FORCE INDEX (PRIMARY) "
    "WHERE id IN (?) AND state <> 'running' FOR UPDATE SKIP LOCKED"
)


def _send_later(select: str, params: Sequence[Sequence[object]]) -> Program[list[Rows]]:
    """Run `select` with each set of parameters, together with the next statement that waits."""
    results = []
    for union in unions([Statement(select, one) for one in params]):
        results.append((yield union._replace(wait=False)))
    return results


def heads(sql: Dialect, expected: Collection[str]) -> Program[tuple[float, Heads]]:
    """`Dialect.heads`. It takes one round trip if `expected` names all of the stored queues.

    No statement can be trusted to skip from one queue to the next in the index. So it asks for the
    job that follows each known queue. Where that shows a new queue, it scans up to the next known
    one for more names.
    """
    found: Heads = {}
    known: set[str] = set()
    names, new = {"", *expected}, set[str]()
    while True:
        known |= names
        ordered = sorted(known)
        pairs = zip(ordered, [*ordered[1:], _ABOVE_ALL], strict=True)
        gaps = [pair for pair in pairs if pair[0] in new]
        scanned = yield from _send_later(_NAMES_BETWEEN, gaps)
        following = yield from _send_later(_NEXT_HEAD, [(name,) for name in names])
        now = yield from sql.now()
        found.update((name, (place, due)) for rows in following for name, place, due in rows)
        between = {name for rows in scanned for (name,) in rows}
        new = found.keys() - known - between
        if not (names := new | between):
            return now, found


def lock_first(sql: Dialect, requests: Sequence[ClaimRequest]) -> Program[list[Claimed]]:
    """Lock the jobs that a claim takes."""
    # The index entries of claimed jobs stay at the front until InnoDB removes them. A plain read
    # passes them ten times as fast as a read that locks.
    stored = [(name,) for request in requests for name in claimable_names(request.queue)]
    found = yield from _send_later(_HEAD, stored)
    # Inside the claim, the pause could be checked against every job of a paused queue.
    unexpired, params = yield from sql.unexpired()
    pauses = yield Statement(
        f"SELECT name FROM {{records}} WHERE name IN (?) AND {unexpired}",
        ([request.unless for request in requests], *params),
    )
    paused = {key for (key,) in pauses}
    first = {name: (place, due) for rows in found for name, place, due in rows}
    programs = []
    for request in requests:
        names = [
            name for name in claimable_names(request.queue, request.max_format) if name in first
        ]
        if names and request.unless not in paused:
            programs.append(
                _lock_merged(request, names)
                if len(names) > 1
                else _lock_from(request, names[0], *first[names[0]])
            )
    if len(programs) <= 1:
        return (yield from programs[0]) if programs else []
    *locked, _ = yield from together(programs, sql.now)
    return [job for jobs in locked for job in jobs]


def _lock_from(request: ClaimRequest, name: str, place: int, due: float) -> Program[list[Claimed]]:
    rows = yield Statement(_LOCK, (name, place, place, due, request.limit))
    return [_claimed(row, request.queue) for row in rows]


def _lock_merged(request: ClaimRequest, names: Sequence[str]) -> Program[list[Claimed]]:
    """Lock jobs of several stored queues, in one order.

    It chooses the jobs before it locks them. To lock the front of each queue first would hide
    jobs from other workers that this one then does not take.

    Until it is locked, a job can be marked with a higher format. It can then be in the fronts of
    two stored queues, or have left all of them.
    """
    limit, claimed, tried = request.limit, list[Claimed](), set[str]()
    while len(claimed) < limit:
        # Look further each time, so that a long run of locked jobs takes few rounds.
        count = max(limit, len(tried)) - len(claimed)
        fronts = []
        for name in names:
            select = Statement(_FRONT, (name, len(tried) + count), wait=name == names[-1])
            fronts.append((yield select))
        front = sorted(tuple(row) for rows in fronts for row in rows)
        if not (ids := list(dict.fromkeys([id for *_, id in front if id not in tried]))[:count]):
            break
        tried.update(ids)
        rows = yield Statement(_LOCK_BY_ID, (list(names), ids))
        locked = {row[0]: _claimed(row, request.queue) for row in rows if row[5]}
        claimed += [locked[id] for id in ids if id in locked][: limit - len(claimed)]
        if len(ids) < count:
            break
    return claimed


def _claimed(row: Sequence[Any], queue: str) -> Claimed:
    return Claimed(row[0], row[1], row[2], row[3], row[4], queue)
