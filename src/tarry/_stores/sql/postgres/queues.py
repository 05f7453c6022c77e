"""Polling and claiming on PostgreSQL. Each is one statement, for any number of queues."""

from collections.abc import Sequence

from tarry._stores.common.marked_queues import claimable_names, real_names
from tarry._stores.contract import FORMAT, Claimed, ClaimRequest
from tarry._stores.sql.statements import Program, Statement

NOW = "date_part('epoch', statement_timestamp())"
_IN_ORDER = "ORDER BY priority DESC, due, seq"

_FIRST = (
    "SELECT queue, priority, due FROM {{jobs}} WHERE state = 'ready'{} "
    "ORDER BY queue, priority DESC, due LIMIT 1"
)
# One index probe for each queue, however long it is.
HEADS = f"""
WITH RECURSIVE heads AS (
    ({_FIRST.format("")}) UNION ALL
    SELECT next.* FROM heads, LATERAL ({_FIRST.format(" AND queue > heads.queue")}) AS next
)
SELECT queue, -priority, due FROM heads
"""

# A queue has one stored name for each format.
_NAMES = [f"name{number}" for number in range(FORMAT)]
_MERGED = " UNION ALL ".join(
    f"(SELECT ctid, priority, due, seq FROM {{jobs}} "
    f"WHERE state = 'ready' AND queue = asked.{name} {_IN_ORDER})"
    for name in _NAMES
)
# The server merges the stored queues and locks one job at a time, until it has enough. So it locks
# no job that it does not take. The || hides the index of ready jobs from that step.
# ARRAY() runs its query exactly once. As a join or an IN, it can run again and claim too many.
_CLAIM = f"""
WITH claimed AS (
    UPDATE {{jobs}}
    SET state = 'running', attempt = attempt + 1, token = ?, started_at = (SELECT {NOW})
    WHERE ctid = ANY(ARRAY(
        SELECT taken.ctid
        FROM unnest(?::int8[], ?::text[]{", ?::text[]" * FORMAT})
            AS asked(n, unless, {", ".join(_NAMES)}),
        LATERAL (
            SELECT locked.ctid FROM ({_MERGED} {_IN_ORDER}) AS front, LATERAL (
                SELECT ctid FROM {{jobs}} WHERE ctid = front.ctid AND state || '' = 'ready'
                FOR UPDATE SKIP LOCKED
            ) AS locked
            LIMIT COALESCE((
                SELECT 0 FROM {{records}}
                WHERE name = asked.unless AND COALESCE(expires > {NOW}, true)
            ), asked.n)
        ) AS taken
    ))
    RETURNING id, task, attempt, payload, notes, queue, priority, due, seq
)
SELECT id, task, attempt, payload, notes, queue FROM claimed {_IN_ORDER}
"""


def claim(requests: Sequence[ClaimRequest], token: str) -> Program[list[Claimed]]:
    asked = [(r.limit, r.unless, *claimable_names(r.queue, r.max_format)) for r in requests]
    rows = yield Statement(_CLAIM, (token, *map(list, zip(*asked, strict=True))), alone=True)
    real = real_names(request.queue for request in requests)
    return [
        Claimed(id, task, attempt, payload, metadata, real[name])
        for id, task, attempt, payload, metadata, name in rows
    ]
