"""With `connection=`, jobs and the application's rows commit together or not at all."""

from collections import Counter

from tests.chaos.history import grouped


def once(history):
    rows = grouped(history.events["effects"], lambda row: row["job"])
    completing = {job for job, stored in history.stored.items() if stored["task"] == "effect"}
    for job in completing | rows.keys():
        run = history.winner(job)
        expected = [run.name] if run and history.stored[job]["state"] == "succeeded" else []
        found = [row["run"] for row in rows[job]]
        yield found != expected and f"job {job} has effects by {found}, not by {expected}"


def with_data(history):
    rows = Counter(row["request"] for row in history.events["bookings"])
    for request in (r for r in history.requests.values() if r.get("booked")):
        name = request["request"]
        jobs = len(history.jobs_of[name])
        apart = jobs != rows[name] * request["size"]
        yield apart and f"booking {name} has {rows[name]} rows and {jobs} jobs"
