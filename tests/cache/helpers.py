from tests.support.waiting import until


def runtime(app):
    return app._cache_service.runtime()


def waiting(app):
    """How many callers in this app wait for a load that another runs."""
    flights = runtime(app).flights._all()
    return sum(it.followers + (not it.holds_lease and not it.loaded) for it in flights if it.lease)


def wait_for_loads(app):
    """Until no load or refresh is under way."""
    until(lambda: not runtime(app).flights._all())


def stats(app, name="doctors"):
    return next(row for row in app.cache.report() if row.name == name)
