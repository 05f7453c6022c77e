"""One caller's trouble, or a full server, doesn't stop work that could go on."""


def outcomes_stored(history):
    for e in history.events["flow"]:
        problem = f"while job {e['held']} was held, its worker stored no {e['kind']} job's outcome"
        yield not e["stored"] and problem


def open_connections_used(history):
    for e in history.events["connections_exhausted"]:
        yield e["errors"] and f"producer {e['producer']} had connections, but got: {e['errors'][0]}"
