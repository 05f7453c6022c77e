"""A read reflects every invalidation that it was promised."""

from tests.chaos.history import grouped
from tests.chaos.rules import CACHE_LAG


def fresh(function, history):
    """Strict reads and those of the invalidating process have no time to hear of it."""
    changes = grouped(history.events["invalidated"], lambda e: e["key"])
    for read in history.events["read"]:
        if read["by"] != function:
            continue
        binding = [
            change
            for change in changes[read["key"]]
            if read["asked"] - change["time"]
            > (0 if function == "strict" or change["pid"] == read["pid"] else CACHE_LAG)
        ]
        missed = [change for change in binding if change["version"] > read["version"]]
        if missed:
            yield (
                f"process {read['pid']} read version {read['version']} of {read['key']} "
                f"{read['asked'] - missed[0]['time']:.2f} s after it was invalidated"
            )
        # The contest is about other runs' invalidations; each run's own proves little.
        elif any(function != "detained" or change["pid"] != read["pid"] for change in binding):
            yield None
