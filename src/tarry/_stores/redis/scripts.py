"""The Lua scripts. Each is built from its own file and the shared files that it needs."""

import copy
import hashlib
from collections.abc import Collection
from functools import cache, cached_property
from importlib.resources import files

# The layout of the keys. It stays 1, because the first release stops working when it is higher.
# A change that only adds something needs a counter of its own in the `meta` hash.
BASE_FORMAT = 1

Argument = bytes | str | int | float


class Script:
    """A full server refuses a script that is `new_work`, and runs all others.

    A `deduplicated` script would do harm if it ran twice. The client puts a request id before its
    arguments, for `deduplicate` in lua/prelude.lua.
    """

    def __init__(self, *parts: str, new_work: bool = False, deduplicated: bool = False) -> None:
        self._body = "\n".join(
            [f"local BASE_FORMAT = {BASE_FORMAT}", *map(_read, ("prelude", *parts))]
        )
        self._set_source("#!lua" if new_work else "#!lua flags=allow-oom", self._body)
        self.deduplicated = deduplicated

    def _set_source(self, *lines: str) -> None:
        self.source = "\n".join(lines).encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()

    @cached_property
    def on_many(self) -> "Script":
        """This script, for all the partitions of one node. See lua/many.lua."""
        many = copy.copy(self)
        shebang = "#!lua flags=no-writes,allow-cross-slot-keys"
        many._set_source(
            shebang, "local function run(KEYS, ARGV)", self._body, "end", _read("many")
        )
        return many


@cache
def _read(part: str) -> str:
    return (files(__package__) / "lua" / f"{part}.lua").read_text("utf-8")


def counted(*lists: Collection[Argument]) -> list[Argument]:
    """Flatten lists into the form that `take_list` reads: a length, and then the items."""
    flat: list[Argument] = []
    for items in lists:
        flat.append(len(items))
        flat.extend(items)
    return flat


MIGRATE = Script("migrate")
INSERT = Script("jobs", "insert", new_work=True)
INSERT_ONE = Script("insert_one", new_work=True)
INSERT_IF = Script("jobs", "records", "write_records", "insert_if", new_work=True)
POLL = Script("jobs", "poll")
FRONTS = Script("jobs", "fronts")
CLAIM = Script("jobs", "claim", deduplicated=True)
FINISH = Script("jobs", "finish", deduplicated=True)
CHECKPOINT = Script("jobs", "records", "checkpoint")
LOAD = Script("load")
_PLAN = ("jobs", "records", "write_records", "endings", "plan_commit")
COMMIT = Script(*_PLAN, "commit", deduplicated=True)
COMMIT_NEW_WORK = Script(*_PLAN, "commit", deduplicated=True, new_work=True)
PREPARE = Script(*_PLAN, "two_phase", "prepare", deduplicated=True)
PREPARE_NEW_WORK = Script(*_PLAN, "two_phase", "prepare", deduplicated=True, new_work=True)
RESOLVE = Script(*_PLAN, "two_phase", "resolve")
OUTCOME = Script("outcome")
PREPARED = Script("prepared")
HEADS = Script("heads")
CANDIDATES = Script("jobs", "candidates")
HEADERS = Script("jobs", "headers")
COUNT = Script("jobs", "count")
SCAN = Script("records", "scan")
PURGE = Script("jobs", "records", "purge")
SUCCEEDED = Script("jobs", "succeeded")
CHECK_MEMORY = Script(new_work=True)  # does nothing, but a full server refuses it
