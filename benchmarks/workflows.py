"""Jobs of five steps on PostgreSQL: tarry and its peers, in alternating rounds."""

import argparse
import importlib
import statistics

from benchmarks import figures
from benchmarks.drains import drain
from benchmarks.harness import Workers, drain_seconds, table
from benchmarks.peers.counting import count_of
from benchmarks.trial import trial

# How many jobs give each peer a drain of a few seconds.
PEERS = {"absurd": 600, "dbos": 300}
OURS = {"steps": "tarry over it", "steps_100": "With 100 slots"}


def drain_peer(name):
    peer, jobs = importlib.import_module(f"benchmarks.peers.{name}"), PEERS[name]
    peer.fill(jobs)
    with Workers(peer.WORKERS):
        return jobs / drain_seconds(jobs, lambda: count_of(peer.SUCCEEDED) == jobs, limit=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rates = {name: [] for name in (*PEERS, *OURS)}
    for _ in range(parser.parse_args().rounds):
        for name in PEERS:
            rates[name].append(trial(drain_peer, "postgres", name))
        for name in OURS:
            rates[name].append(trial(drain, "postgres", name, 2)["rate"])

    def ratio(ours, peer):
        return statistics.median(a / b for a, b in zip(rates[ours], rates[peer], strict=True))

    figures.put("postgres", {f"workflows.{name}.ratio": ratio(name, "absurd") for name in OURS})
    rows = [
        (
            peer,
            f"{statistics.median(rates[peer]):,.0f}",
            f"{min(rates[peer]):,.0f}-{max(rates[peer]):,.0f}",
            *(f"{ratio(name, peer):.1f}x" for name in OURS),
        )
        for peer in PEERS
    ]
    print(table(("Peer", "Jobs a second", "Range", *OURS.values()), rows))


if __name__ == "__main__":
    main()
