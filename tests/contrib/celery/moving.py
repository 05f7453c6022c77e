"""Checks of `tarry celery move` that hold for every kind of old broker."""

import contextlib

import pytest
from celery import Celery
from kombu import Producer

from tarry.contrib.celery import _move, _old_brokers, app_of
from tarry.testing import drain
from tests.contrib.celery.project import connect

TASKS, BATCH = 45, 20


@contextlib.contextmanager
def both_sides(old_url, store_url, namespace, **options):
    """The project on its old broker and on tarry. The namespace also keeps its queue apart."""
    old, new = Celery(broker=old_url, set_as_current=False), connect(store_url, namespace)
    options = {"confirm_publish": True, "tarry": {"namespace": namespace}, **options}
    for celery in (old, new):
        celery.conf.update(task_default_queue=namespace, broker_transport_options=options)
    new.ran = []

    @new.task(name="keep", shared=False)
    def keep(value):
        new.ran.append(value)

    with old, new, contextlib.closing(app_of(new)):
        yield old, new


def move(new, old_url, *queues, back=False):
    mover = _move.Mover(new, old_url, queues)
    return (mover.to_broker if back else mover.to_store)(lambda done, total: None)


def check_an_interrupted_move(old, new, old_url, monkeypatch):
    """It is cut off after it has stored a batch, and before the broker knows."""
    queue, app = old.conf.task_default_queue, app_of(new)
    with old.connection() as connection:
        other = Producer(connection)
        other.publish({"not": "a task"}, routing_key=queue, declare=[old.amqp.queues[queue]])
    for number in range(TASKS):
        old.send_task("keep", [number], compression="gzip" if number % 2 else None)
    delayed = old.send_task("keep", ["later"], countdown=3600, headers={"tenant": "north"})

    monkeypatch.setattr(_old_brokers, "_BATCH", BATCH)
    for kind in (_old_brokers.OldRedis, _old_brokers.OldRabbitMQ):

        def remove(self, messages, really=kind.remove):
            if len(list(app.jobs())) > BATCH:
                raise KeyboardInterrupt
            really(self, messages)

        monkeypatch.setattr(kind, "remove", remove)
    with pytest.raises(KeyboardInterrupt):
        move(new, old_url)
    monkeypatch.undo()
    report = move(new, old_url)
    drain(app)

    assert new.ran == list(range(TASKS))
    assert app.job(key=delayed.id).status().state == "scheduled"
    assert dict(report.left) == {"they are not Celery tasks, or cannot be read": 1}

    run_at = app.job(key=delayed.id).status().run_at
    assert dict(move(new, old_url, back=True).moved) == {queue: 1}
    assert list(app.jobs(state="scheduled")) == []
    assert dict(move(new, old_url).moved) == {queue: 1}
    assert app.job(key=delayed.id).status().run_at == run_at
