"""`Store.insert_if`, as one call of lua/insert_if.lua."""

import os
from collections.abc import Sequence

from tarry._stores.contract import MAX_ESTIMATE_LAG, InsertAnswer, JobRow, RecordChange
from tarry._stores.redis import rows, scripts
from tarry._stores.redis.client import RedisClient
from tarry._stores.redis.errors import OutOfMemory
from tarry._stores.redis.scripts import counted


def insert_if(
    client: RedisClient, job: JobRow, changes: Sequence[RecordChange]
) -> InsertAnswer | None:
    version = os.urandom(rows.VERSION_BYTES)
    puts = [(c.key, c.value, c.expires) for c in changes if c.value is not None]
    lists = counted(
        [change.key for change in changes],
        [rows.optional(change.expected) for change in changes],
        [key for key, _, _ in puts],
        [rows.encode_record(version, value, expires) for _, value, expires in puts],
        [b"" if expires is None else rows.last_millisecond(expires) for _, _, expires in puts],
        rows.pause_records([job]),
    )
    try:
        inserted, now, *found = client.run_script(
            scripts.INSERT_IF, job.id, job.payload, float(job.enqueued_at), MAX_ESTIMATE_LAG,
            *lists, rows.encode(job), 1,
        )  # fmt: skip
    except OutOfMemory:
        return None  # a transaction may still find that the job is a duplicate
    pairs = zip(changes, found[0], strict=True) if found else ()
    return InsertAnswer(bool(inserted), float(now), {c.key: v for c, v in pairs if v is not None})
