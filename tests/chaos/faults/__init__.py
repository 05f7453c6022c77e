"""The faults. Each is a function of the system and a random generator.

It returns how many times it saw the fault take effect. So a fault that had no effect returns 0.
"""

from tests.chaos.faults import capacity, network, processes, transactions


def by_name(system):
    """The faults that can occur on this system's store, apart from the takeovers."""
    faults = {
        "worker killed with its children": processes.kill_worker,
        "supervisor killed alone": processes.kill_supervisor,
        "worker stopped by SIGTERM": processes.stop_worker,
        "child killed": processes.kill_child,
        "child paused": processes.pause_child,
        "producer killed": processes.kill_producer,
        "store full": capacity.fill_store,
    }
    if system.has_sql:
        faults["open transaction, then commit"] = transactions.hold_and_commit
        faults["open transaction, then rollback"] = transactions.hold_and_roll_back
    if system.kind == "partitions":
        faults["one primary killed and restarted"] = processes.kill_primary
        faults["slot moved to another primary"] = network.move_slot
    if not system.has_server:
        return faults | {"database file locked": processes.lock_database}
    return faults | {
        "server killed and restarted": processes.kill_server,
        "connections exhausted": capacity.exhaust_connections,
        "all connections cut": network.cut_connections,
        "producer's network silent": network.silence_producer,
        "reply lost: any request": network.lose_any_replies,
        "reply lost: enqueue": network.lose_enqueue_reply,
        "reply lost: claim": network.lose_claim_reply,
    }
