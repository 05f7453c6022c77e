"""The Lua scripts. Each is built from its own file and the shared files that it needs."""

import hashlib
from collections.abc import Collection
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
        folder = files(__package__) / "lua"
        texts = [(folder / f"{part}.lua").read_text("utf-8") for part in ("prelude", *parts)]
        shebang = "#!lua" if new_work else "#!lua flags=allow-oom"
        self.source = "\n".join([shebang, f"local BASE_FORMAT = {BASE_FORMAT}", *texts]).encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()
        self.deduplicated = deduplicated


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
_COMMIT = ("jobs", "records", "write_records", "endings", "commit")
COMMIT = Script(*_COMMIT, deduplicated=True)
COMMIT_NEW_WORK = Script(*_COMMIT, deduplicated=True, new_work=True)
CANDIDATES = Script("jobs", "candidates")
HEADERS = Script("jobs", "headers")
COUNT = Script("jobs", "count")
SCAN = Script("records", "scan")
PURGE = Script("jobs", "records", "purge")
SUCCEEDED = Script("jobs", "succeeded")
CHECK_MEMORY = Script(new_work=True)  # does nothing, but a full server refuses it
