"""`Store.checkpoint`, as one script."""

import os
from collections.abc import Sequence

from tarry._stores.common.metadata_edits import edit_of
from tarry._stores.contract import Checkpoint
from tarry._stores.redis import rows, scripts
from tarry._stores.redis.client import RedisClient
from tarry._stores.redis.scripts import Argument, counted


def write(client: RedisClient, checkpoints: Sequence[Checkpoint]) -> set[str]:
    version = os.urandom(rows.VERSION_BYTES)
    arguments = [version, *counted([checkpoint.id for checkpoint in checkpoints])]
    for checkpoint in checkpoints:
        digest, kept, tail = edit_of(checkpoint, "sha1")  # the only digest that scripts have
        records: list[Argument] = []
        for key, value in checkpoint.records.items():
            records += key, rows.encode_record(version, value, None)
        arguments += rows.optional(checkpoint.token), digest.hex(), kept, tail, *counted(records)
    return {job_id.decode() for job_id in client.run_script(scripts.CHECKPOINT, *arguments)}
