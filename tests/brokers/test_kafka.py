"""What is particular to Kafka."""

import confluent_kafka
import pytest

import tarry
from tests.brokers.support import backlog, message, settle, with_option
from tests.support.server import HOST, free_port
from tests.support.waiting import until


def test_settings_reach_the_client(connect, kafka):
    app = connect(with_option(kafka.url, "Message_Max_Bytes=2000"))
    with pytest.raises(tarry.TooLarge, match="larger than the broker"):
        app.echo.enqueue(1, "x" * 5000)
    app.echo.enqueue(1)


def test_the_newer_group_protocol_works_with_a_transactional_producer(connect, kafka, name):
    url = kafka.url.partition("session.timeout.ms")[0].rstrip("?&")
    app = connect(with_option(url, "group.protocol=consumer"))
    producer = confluent_kafka.Producer(kafka.settings() | {"transactional.id": name})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(name, message(args={"number": 1}))
    producer.commit_transaction(60)
    with app.worker() as worker:
        settle(worker)
    assert (app.ran, backlog(app)) == ([1], 0)


def test_no_offset_is_committed_until_it_is_acknowledged(connect, kafka, name):
    app = connect(kafka.url)
    kafka.produce(name, [message(), None])
    consumer, got = app._engine.broker._broker.consumer(["default"]), []
    try:
        until(lambda: got.extend(consumer.receive(["default"], 0.1)) or len(got) == 2, 60)
    finally:
        consumer.close()
    assert got[1] == ("default", b"")
    assert backlog(app) == 2


def test_a_worker_says_once_that_the_cluster_is_out_of_reach(connect, caplog):
    with connect(f"kafka://{HOST}:{free_port()}").worker():
        until(lambda: "Connection refused" in caplog.text)
    assert len([r for r in caplog.records if r.levelname != "INFO"]) == 1


def test_a_login_means_sasl_over_tls(connect, monkeypatch):
    made = []
    monkeypatch.setattr("tarry._brokers.kafka.clients.Producer", made.append)
    url = "kafka://me:p%40s@s@a:1, b:2/?sasl.mechanism=SCRAM-SHA-512&ssl.ca.location=/ca.pem"
    connect(url)._engine.broker._broker.clients.producer()
    expected = {
        "bootstrap.servers": "a:1,b:2",
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "me",
        "sasl.password": "p@s@s",
        "ssl.ca.location": "/ca.pem",
        "enable.idempotence": True,
        "acks": "all",
    }
    assert expected.items() <= made[0].items()
