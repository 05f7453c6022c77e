"""Broker URLs as people, frameworks and providers write them. No test here needs a broker."""

import ssl
from urllib.parse import urlencode

import pika
import pytest

import tarry
from tarry._brokers.kafka.settings import KafkaSettings
from tarry._brokers.rabbitmq.parameters import connection_parameters

pytestmark = pytest.mark.logic


def node(url):
    (found,) = connection_parameters(url, 5)
    return found


@pytest.mark.parametrize(
    ("url", "port", "vhost", "tls"),
    [
        ("pyamqp://me:a+b@mq//", 5672, "/", False),
        ("librabbitmq://me:a%2Bb@mq:5673/jobs/", 5673, "jobs", False),
        ("'amqp://me:a+b@mq//jobs?connect_timeout=3&login_method=AMQPLAIN'", 5672, "/jobs", False),
        ("amqp://me:a+b@mq/%2f?connection_timeout=3000&heartbeat=&ssl=false", 5672, "/", False),
        ("amqps://me:a+b@mq/me", 5671, "me", True),
        ("amqp+ssl://me:a+b@mq", 5671, "/", True),
        ("pyamqp://me:a+b@mq?ssl=1", 5671, "/", True),
        ("pyamqp://me:a+b@mq?ssl_cert_reqs=CERT_REQUIRED", 5671, "/", True),
        ("amqp://me:a+b@mq:1?ssl_options={}", 1, "/", True),
    ],
)
def test_amqp_urls(url, port, vhost, tls):
    found = node(url)
    assert (found.host, found.port, found.virtual_host) == ("mq", port, vhost)
    assert found.credentials == pika.PlainCredentials("me", "a+b")
    assert bool(found.ssl_options) == tls
    if tls:
        context = found.ssl_options.context
        assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)


@pytest.mark.parametrize(
    ("options", "mode", "check_hostname"),
    [
        ("verify=verify_none", ssl.CERT_NONE, False),
        ("ssl_cert_reqs=none", ssl.CERT_NONE, False),
        ("ssl_options={'cert_reqs':0}", ssl.CERT_NONE, False),
        ("ssl_check_hostname=False", ssl.CERT_REQUIRED, False),
    ],
)
def test_tls_checks_are_turned_off_only_on_request(options, mode, check_hostname):
    context = node(f"amqps://mq?{options}").ssl_options.context
    assert (context.verify_mode, context.check_hostname) == (mode, check_hostname)


def test_pikas_options_can_be_written_with_urlencode():
    options = {"ssl_options": {"server_hostname": "a"}, "client_properties": {"team": "C++ users"}}
    found = node(f"amqps://mq?{urlencode(options)}")
    assert found.ssl_options.server_hostname == "a"
    assert found.client_properties == {"connection_name": "tarry", "team": "C++ users"}


def kafka_settings(url, monkeypatch):
    monkeypatch.setattr("tarry._brokers.kafka.settings.Producer", dict)
    return KafkaSettings(url, "group", 5).producer(print)


@pytest.mark.parametrize(
    ("url", "protocol"),
    [
        ("kafka://me:p%40s@s@a:1, b:2/?sasl.mechanism=SCRAM-SHA-512", "SASL_SSL"),
        ("kafka+ssl://a:1,kafka+ssl://b:2", "SSL"),
        ("kafka://a:1,b:2?ssl_ca_location=/ca.pem", "SSL"),
        ("kafka://a:1,b:2?ssl.ca.location=/ca.pem&sasl.username=me", "SASL_SSL"),
        ("kafka://a:1,b:2,?acks=all&Topic.Auto.Offset.Reset=smallest", None),
    ],
)
def test_kafka_uses_tls_when_the_url_has_a_login_or_a_tls_option(url, protocol, monkeypatch):
    settings = kafka_settings(url, monkeypatch)
    assert (settings["bootstrap.servers"], settings["acks"]) == ("a:1,b:2", "all")
    assert settings.get("security.protocol") == protocol


@pytest.mark.parametrize("prefix", ["", "topic.", "TOPIC_"])
@pytest.mark.parametrize(
    "option",
    [
        *("acks=0", "acks=1", "request.required.acks=1", "request_required_acks=0"),
        *(f"auto.offset.reset={value}" for value in ("latest", "largest", "end", "error")),
        *("enable.auto.offset.store=true", "enable.auto.commit=false", "auto.commit.enable=0"),
        *("auto.commit.interval.ms=0", "topic.metadata.refresh.interval.ms=-1"),
        *("offset.store.method=none", "delivery.report.only.error=true", "transactional.id=a"),
        *("topic.blacklist=.*", "test.mock.num.brokers=1", "default.topic.config=acks"),
    ],
)
def test_a_kafka_option_that_can_lose_jobs_is_refused(prefix, option):
    with pytest.raises(tarry.ConfigError, match="jobs could be lost"):
        KafkaSettings(f"kafka://127.0.0.1:1?{prefix}{option}", "group", 5)


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("redis://:hunter2@127.0.0.1", "must start with amqp://"),
        ("amqp+tls://me:hunter2@127.0.0.1:1", "must start with amqp://"),
        ("amqp://me:hunter2@127.0.0.1:port", "host:port"),
        ("amqp://me:hunter2", "host:port"),
        ("amqp://me:hunter2@127.0.0.1:1;kafka://127.0.0.1:1", "must be an AMQP URL"),
        ("amqp://me:hunter2@127.0.0.1:1?heartbeet=1", "heartbeet"),
        ("amqp://127.0.0.1:1?cacertfile=ca.pem", "need amqps://"),
        ("amqp://127.0.0.1:1?keyfile=key.pem", "need amqps://"),
        ("amqp://127.0.0.1:1?sslmode=require", "sslmode"),
        ("amqps://127.0.0.1:1?cacertfile=missing.pem", "No such file"),
        ("amqps://127.0.0.1:1?keyfile=key.pem&password=hunter2", "need certfile"),
        ("amqps://127.0.0.1:1?ssl=false", "contradicts"),
        ("amqps://127.0.0.1:1?verify=maybe", "verify_peer or verify_none"),
        ("amqps://127.0.0.1:1?cafile=a&ssl_ca_certs=b", "given twice"),
        ("amqps://127.0.0.1:1?ssl_options={'crl':'a','password':'hunter2'}", "crl is not"),
        ("kafka://", "kafka://host:port"),
        ("kafka://127.0.0.1:1/topic", "kafka://host:port"),
        ("kafka://127.0.0.1:1?sasl.pasword=hunter2", "sasl.pasword"),
        ("kafka://127.0.0.1:1?security.protocol=plaintext&ssl.key.password=hunter2", "needs TLS"),
    ],
)
def test_a_url_that_cannot_work_is_refused_without_its_password(connect, url, why):
    with pytest.raises(tarry.ConfigError, match=why) as error:
        connect(url).echo.enqueue(1)
    assert "hunter2" not in str(error.value)
