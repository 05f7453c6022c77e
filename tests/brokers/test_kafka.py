"""What is particular to Kafka."""

from unittest import mock

import confluent_kafka
import pytest

import tarry
from tests.brokers.refusing_kafka import RefusingKafka
from tests.brokers.support import backlog, message, settle, with_option
from tests.support.server import HOST, free_port
from tests.support.waiting import until

SASL = "security.protocol=sasl_plaintext&sasl.mechanism=PLAIN&sasl.username=me"


def test_settings_reach_the_client(connect, kafka):
    app = connect(with_option(kafka.url, "Message_Max_Bytes=2000"))
    with pytest.raises(tarry.TooLarge, match="larger than the broker"):
        app.echo.enqueue(1, "x" * 5000)
    app.echo.enqueue(1)


def test_the_newer_group_protocol_works_with_a_transactional_producer(connect, kafka, name):
    url = kafka.url.partition("session.timeout.ms")[0].rstrip("?&")
    app = connect(with_option(url, "group.protocol=consumer"))
    producer = confluent_kafka.Producer(kafka.client_settings() | {"transactional.id": name})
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


def test_a_worker_starts_with_a_message_limit_above_its_batch_size(connect, kafka):
    app = connect(with_option(kafka.url, "message.max.bytes=200000000"))
    with app.worker():
        assert app.echo.enqueue(1).result(60) == 1


@pytest.fixture
def refusing():
    with RefusingKafka() as server:
        server.url = f"kafka://{HOST}:{server.port}?{SASL}"
        yield server


@pytest.mark.slow
def test_a_wrong_password_is_a_config_error(connect, refusing, caplog):
    app = connect(f"{refusing.url}&sasl.password=hunter2")
    for _ in range(2):
        with pytest.raises(tarry.ConfigError, match="Invalid username or password") as error:
            app.echo.enqueue(1)
    with app.worker():
        until(lambda: "refused: SASL authentication error" in caplog.text)
    assert "hunter2" not in caplog.text + str(error.value)
    with pytest.raises(tarry.ConfigError, match="Invalid username or password"):
        backlog(connect(f"{refusing.url}&sasl.password=hunter2", timeout=1))


def test_a_fatal_error_ends_the_consumer_so_that_the_worker_makes_a_new_one(connect, monkeypatch):
    # librdkafka delivers it as a message with this code, for which `fatal()` is false.
    error = confluent_kafka.KafkaError(confluent_kafka.KafkaError._FATAL, "Fatal error: fenced")
    client = mock.MagicMock()
    client.poll.return_value.error.return_value = error
    client.poll.return_value.topic.return_value = None
    monkeypatch.setattr("tarry._brokers.kafka.settings.Consumer", lambda _: client)
    consumer = connect(f"kafka://{HOST}:1")._engine.broker._broker.consumer(["default"])
    with pytest.raises(tarry.BrokerUnavailable, match="fenced"):
        consumer.receive(["default"], 0)


@pytest.mark.slow
def test_a_connection_that_breaks_during_the_login_is_an_outage(connect, refusing):
    refusing.hangs_up = True
    with pytest.raises(tarry.BrokerUnavailable):
        connect(f"{refusing.url}&sasl.password=a+b/c", timeout=1).echo.enqueue(1)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["login", "option"])
def test_a_password_with_a_plus_logs_in_and_a_missing_topic_is_named(
    connect, refusing, name, place
):
    url = f"{refusing.url}&sasl.password=a+b/c"
    if place == "login":
        url = refusing.url.replace("//", "//me:a+b/c@")
    app = connect(url, timeout=4)
    with pytest.raises(tarry.BrokerUnavailable, match=f"topic {name} does not exist"):
        app.echo.enqueue(1)
