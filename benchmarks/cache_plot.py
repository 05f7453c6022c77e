"""The picture of database load through an expiry."""

from benchmarks.cache_crowd import CALLERS, LOAD_SECONDS, PROCESSES, Run, crowd

_TTL, _SECONDS = 5, 8
_CASES = [
    ("Plain get and set", "plain", {}, "#c2410c"),
    ("tarry, lease alone (early=0)", "tarry_cached", {"early": 0}, "#1d4ed8"),
    ("tarry, with stale= (early=0)", "tarry_cached", {"early": 0, "stale": 60}, "#047857"),
]


def _running(loads):
    """The points of a step chart of how many loads are running."""
    times, counts = [0], [0]
    for at, step in sorted([(start, 1) for start, _ in loads] + [(end, -1) for _, end in loads]):
        times.append(at)
        counts.append(counts[-1] + step)
    return [*times, _SECONDS], [*counts, 0]


def plot(url, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams |= {"font.size": 10, "axes.spines.top": False, "axes.spines.right": False}
    figure, (top, bottom) = pyplot.subplots(
        2, len(_CASES), figsize=(10, 5), sharex=True, sharey="row", layout="constrained"
    )
    for number, (title, peer, options, colour) in enumerate(_CASES):
        options = {"ttl": _TTL, "name": f"plot{number}", **options}
        loads, calls = crowd(Run(peer, url, options, _SECONDS))
        times, counts = _running(loads)
        top[number].fill_between(times, counts, step="post", color=colour, alpha=0.25, linewidth=0)
        top[number].step(times, counts, where="post", color=colour)
        top[number].set_title(title)
        label = f"{len(loads)} {'query' if len(loads) == 1 else 'queries'}"
        top[number].annotate(
            label, (loads[0][0], max(counts)), (-6, 5), textcoords="offset points", ha="right",
            color=colour, weight="bold",
        )  # fmt: skip
        slowest = {}
        for start, end in calls:
            slot = round(start, 1)
            slowest[slot] = max(slowest.get(slot, 0), (end - start) * 1000)
        slots = [slot / 10 for slot in range(_SECONDS * 10 + 1)]
        bottom[number].bar(slots, [slowest.get(slot, 0) for slot in slots], 0.1, color=colour)
        waited = sum(end - start > 0.05 for start, end in calls)
        bottom[number].set_title(f"{waited} of {len(calls):,} calls took over 50 ms", size=10)
        bottom[number].set(xlabel="Seconds", xlim=(0, _SECONDS))
    top[0].set(ylabel="Queries running", ylim=(-3, PROCESSES * CALLERS * 1.12))
    bottom[0].set_ylabel("Slowest call (ms)")
    figure.suptitle(
        f"One key expires under {PROCESSES * CALLERS} callers in {PROCESSES} processes, on Redis. "
        f"The query is a {LOAD_SECONDS} s sleep."
    )
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
