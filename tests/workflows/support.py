from tarry._core.paging import records

_PREFIXES = ("step/", "steplog/", "children/", "signal/", "unwind/", "timer/")


def timeline(job):
    return [(step.name, step.state) for step in job.steps()]


def last_error(job):
    error = job.status().errors[-1]
    return f"{error.type}: {error.message}"


def stored_keys(app):
    return [record.key for prefix in _PREFIXES for record in records(app._core.store, prefix)]
