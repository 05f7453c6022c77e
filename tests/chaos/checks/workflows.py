"""Each effect, signal, child and undo of an order is accounted for."""

from tests.chaos.history import grouped

TASKS = ("parcel", "refund")  # of the jobs that an order enqueues


def _orders(history):
    return [(history.stored[e["order"]], e) for e in history.events["timeline"]]


def undone(history):
    charges = grouped(history.events["charge"], lambda e: e["order"])
    refunds = grouped(history.events["refund"], lambda e: e["key"])
    for stored, timeline in _orders(history):
        job, key = stored["job"], timeline["charge"]
        keys = {e["key"] for e in charges[job]}
        if len(keys) > 1 or (key and keys != {key}):
            yield f"order {job} was charged under the keys {keys}, and stored {key}"
        undos = {e["job"] for one in keys for e in refunds[one]}
        is_due = bool(key) and stored["state"] != "succeeded"
        yield len(undos) != is_due and f"order {job} is {stored['state']}, with the undos {undos}"


def signals_kept(history):
    sent = grouped(history.events["signalled"], lambda e: e["order"])
    for stored, timeline in _orders(history):
        taken, confirmed = timeline["signals"], {e["number"] for e in sent[stored["job"]]}
        is_whole = taken == [1, 2][: len(taken)] and len(taken) + timeline["kept"] >= len(confirmed)
        yield not is_whole and f"order {stored['job']} got {confirmed}, and took {taken}"


def children_once(history):
    ran = grouped(history.runs_by_task["parcel"], lambda run: run.facts["order"])
    for stored, timeline in _orders(history):
        ids, seen = set(timeline["children"]), {run.job for run in ran[stored["job"]]}
        is_whole = seen == ids and len(ids) == 3 if stored["state"] != "cancelled" else seen <= ids
        yield not is_whole and f"order {stored['job']} has the children {ids}, and {seen} ran"
