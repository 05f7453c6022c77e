"""The parts of `Finishing` that a SQL transaction reads."""

from collections.abc import Mapping

from tarry._stores.common import marked_queues
from tarry._stores.contract import State
from tarry._stores.sql.dialect import Dialect
from tarry._stores.sql.statements import Program, Statement


def empty_queues(sql: Dialect, queues: Mapping[str, str]) -> Program[set[str]]:
    """The queues that have no ready job, and whose record does not exist. It locks nothing."""
    if not queues:
        return set()
    unexpired, params = yield from sql.unexpired()
    busy = {}
    for place, (queue, unless) in enumerate(queues.items(), 1):
        among, names = sql.among("queue", marked_queues.claimable_names(queue))
        busy[queue] = yield Statement(
            f"SELECT EXISTS (SELECT 1 FROM {{records}} WHERE name = ? AND {unexpired}) "
            f"OR EXISTS (SELECT 1 FROM {{jobs}}{sql.using('ready')} "
            f"WHERE {sql.in_state(State.READY)} AND {among})",
            (unless, *params, *names),
            wait=place == len(queues),
        )
    return {queue for queue, rows in busy.items() if not rows[0][0]}
