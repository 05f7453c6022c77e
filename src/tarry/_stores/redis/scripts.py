"""The Lua scripts, each put together from its own file and the shared ones."""

import hashlib
from collections.abc import Collection
from importlib.resources import files

FORMAT = 1  # of the stored data; code refuses a namespace whose format is higher than its own

Argument = bytes | str | int | float


class Script:
    """A `grows` script is refused by a server that is out of memory; the others help drain it.

    A `signed` one would do harm if it ran twice, so it starts with the arguments of `receipt`.
    """

    def __init__(self, *parts: str, grows: bool = False, signed: bool = False) -> None:
        folder = files(__package__) / "lua"
        texts = [(folder / f"{part}.lua").read_text("utf-8") for part in ("prelude", *parts)]
        shebang = "#!lua" if grows else "#!lua flags=allow-oom"
        self.source = "\n".join([shebang, f"local FORMAT = {FORMAT}", *texts]).encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()
        self.signed = signed


def counted(*lists: Collection[Argument]) -> list[Argument]:
    """Lists in the form that `take_list` reads."""
    flat: list[Argument] = []
    for items in lists:
        flat.append(len(items))
        flat.extend(items)
    return flat


MIGRATE = Script("migrate")
INSERT = Script("jobs", "insert", grows=True)
INSERT_ONE = Script("insert_one", grows=True)
POLL = Script("jobs", "poll")
CLAIM = Script("jobs", "claim", signed=True)
FINISH = Script("jobs", "finish", signed=True)
LOAD = Script("load")
COMMIT = Script("jobs", "records", "commit", signed=True)
COMMIT_GROWING = Script("jobs", "records", "commit", signed=True, grows=True)
CANDIDATES = Script("jobs", "candidates")
HEADS = Script("jobs", "heads")
COUNT = Script("jobs", "count")
SCAN = Script("records", "scan")
PURGE = Script("jobs", "records", "purge")
