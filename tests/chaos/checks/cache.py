"""A read reflects every invalidation that it was promised."""

from tests.chaos.history import grouped
from tests.chaos.settings import CACHE_LAG


def fresh(function, history):
    """Strict reads, and reads in the invalidating process, must see an invalidation at once."""
    changes = grouped(history.events["invalidated"], lambda e: e["key"])
    for read in history.events["read"]:
        if read["by"] != function:
            continue
        must_see = [
            change
            for change in changes[read["key"]]
            if read["asked"] - change["time"]
            > (0 if function == "strict" or change["pid"] == read["pid"] else CACHE_LAG)
        ]
        missed = [change for change in must_see if change["version"] > read["version"]]
        if missed:
            yield (
                f"process {read['pid']} read version {read['version']} of {read['key']} "
                f"{read['asked'] - missed[0]['time']:.2f} s after it was invalidated"
            )
        # A slow load counts as checked only if another process invalidated it.
        elif any(function != "slow_load" or change["pid"] != read["pid"] for change in must_see):
            yield None
