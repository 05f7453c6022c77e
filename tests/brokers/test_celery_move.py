"""`tarry celery move` from RabbitMQ. It is here so that it shares the server."""

import pytest
from kombu import Exchange, Queue
from kombu.transport import native_delayed_delivery as delays

from tarry.contrib.celery import app_of
from tests.contrib.celery import moving
from tests.contrib.celery.conftest import no_default_broker  # noqa: F401


@pytest.fixture
def sides(rabbitmq, tmp_path, namespace):
    with moving.both_sides(rabbitmq.url, f"sqlite:///{tmp_path}/store.db", namespace) as pair:
        yield pair


def test_an_interrupted_move_loses_and_repeats_nothing(rabbitmq, sides, monkeypatch):
    moving.check_an_interrupted_move(*sides, rabbitmq.url, monkeypatch)


def test_delayed_tasks_of_quorum_queues_are_moved(rabbitmq, sides, namespace):
    old, new = sides
    quorum = {"x-queue-type": "quorum"}
    for celery in sides:
        topic = Exchange(namespace, type="topic")
        celery.conf.task_queues = [Queue(namespace, topic, "visit.#", queue_arguments=quorum)]
    with old.connection() as connection:
        delays.declare_native_delayed_delivery_exchanges_and_queues(connection, "classic")
    delayed = old.send_task("keep", ["later"], countdown=5000)

    report = moving.move(new, rabbitmq.url)

    assert (dict(report.moved), dict(report.left)) == ({namespace: 1}, {})
    assert app_of(new).job(key=delayed.id).status().state == "scheduled"
