"""Schedules, alerts and files beside a caller's open transaction, and beside a later release."""

import json

import pytest
from sqlalchemy import create_engine

import tarry
from tarry._core.alerting import post_alert
from tarry._jobs.features.file_refs import TIMER
from tarry._jobs.state.timers import set_timer
from tarry.testing import drain
from tests.cron.conftest import at
from tests.support.waiting import until


@pytest.mark.stores("postgres", "mysql")
def test_an_open_transaction_delays_only_the_schedule_and_the_file_that_it_holds(app, url):
    store, alerts = app._core.store, []
    app.on_alert(alerts.append, name="listener", kinds="stampede")
    unique = app.task(name="unique", unique=True)(lambda: None)
    plain = app.task(name="plain")(lambda: None)

    @app.task(name="use")
    def use(file: tarry.File) -> None: ...

    def expire_files(tx):
        for file in (held, unused):
            set_timer(tx, TIMER, file.id, tx.now + 0.01)

    def file_records():
        return [record.key for record in store.scan("file/", 10)]

    held, unused = app.files.save(b"held"), app.files.save(b"unused")
    driver = url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    database = create_engine(driver)
    with database.connect() as connection:
        app.enqueue_many([unique.prepare(), use.prepare(held)], connection=connection)
        for name, task in (("a", plain), ("held", unique), ("z", plain)):
            app.schedules.add(name, task, every=0.2, overlap=True)
        app._engine.transact(expire_files)
        store.transact(lambda tx: post_alert(tx, "stampede", "lookup", "too many loads"))
        with app.worker():
            until(lambda: all(len(app.schedules.history(name)) >= 3 for name in "az"))
            until(lambda: alerts and file_records() == [f"file/{held.id}"])
            assert app.schedules.history("held") == []
            connection.rollback()
            until(lambda: app.schedules.get("held").last_run and not file_records())
    database.dispose()


def test_rewritten_records_keep_the_fields_of_a_later_release(cron_app):
    app, store = cron_app.app, cron_app.app._core.store

    @app.task
    def use(file: tarry.File) -> None: ...

    def read():
        prefixes = ("schedule/", "schedule-history/", "schedule-changes", "alert-groups", "file/")
        return {it.key: json.loads(it.value) for p in prefixes for it in store.scan(p, 1)}

    file = app.files.save(b"rows")
    app.schedules.add("job", cron_app.work, every=60)
    cron_app.fire(at(minutes=1, seconds=30))
    cron_app.alerts()
    before = {key: value | {"later": [1]} for key, value in read().items()}
    store.transact(lambda tx: [tx.put(key, json.dumps(it).encode()) for key, it in before.items()])

    use.enqueue(file)
    store.transact(lambda tx: post_alert(tx, "stampede", "lookup", "too many loads"))
    drain(app)
    app.schedules.pause("job")
    after = read()
    assert len(after) == 5
    assert all(after[key] != before[key] and after[key]["later"] == [1] for key in before)
