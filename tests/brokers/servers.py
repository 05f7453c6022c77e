"""Private brokers, and plain clients that reach them with no code of tarry's."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import confluent_kafka
import pika
import psutil

from tests.support.server import HOST, Server, binary, free_port, is_stopped
from tests.support.waiting import until

_SETTINGS = """
listeners.tcp.1 = {host}:{self.port}
listeners.ssl.1 = {host}:{self.tls_port}
ssl_options.cacertfile = {self.authority}
ssl_options.certfile = {self.certificate}
ssl_options.keyfile = {self.key}
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
default_user = tester
default_pass = p@ss/w+rd
"""
_CERTIFY = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"


class Pausable(Server):
    @contextlib.contextmanager
    def paused(self):
        """Its connections stay open, and nothing answers."""
        root = psutil.Process(self.process.pid)
        family = [root, *root.children(recursive=True)]
        for process in family:
            process.send_signal(signal.SIGSTOP)
        try:
            until(lambda: all(map(is_stopped, family)))
            yield
        finally:
            for process in family:
                process.send_signal(signal.SIGCONT)


class RabbitMQ(Pausable):
    """A node with its own port mapper, name, cookie and folders."""

    # Booting takes 9 s of CPU, and Linux shares that out by session before it does by process.
    has_own_session = True

    def __init__(self, consumer_timeout=3, schedulers=1):
        super().__init__()
        # On a crowded machine, a node with several takes minutes to boot.
        self._schedulers = schedulers
        self.tls_port, self._mapper_port, self._node_port = (free_port() for _ in range(3))
        self.url = f"amqp://tester:p%40ss%2Fw+rd@{HOST}:{self.port}"
        self.consumer_timeout, self._mapper = consumer_timeout, None
        # What is on the PATH is a wrapper, which would switch to the machine's own folders.
        wrapper = Path(binary("rabbitmq-server", "rabbitmq-server"))
        self._programs, self._scripts = wrapper.parent, wrapper.resolve().parent

    def prepare(self):
        self.certificate, self.key = self.path / "cert.pem", self.path / "key.pem"
        openssl = binary("openssl", "openssl")
        authority = ["-addext", "keyUsage=keyCertSign", "-keyout", "ca.key", "-out", "ca.pem"]
        self.run([openssl, *_CERTIFY.split(), "-subj", "/CN=test authority", *authority])
        signed = f"-CA ca.pem -CAkey ca.key -subj /CN=test -addext subjectAltName=IP:{HOST}"
        leaf = "-addext basicConstraints=CA:FALSE -keyout key.pem -out cert.pem"
        self.run([openssl, *f"{_CERTIFY} {signed} {leaf}".split()])
        self.authority = self.path / "ca.pem"
        (self.path / "rabbitmq.conf").write_text(_SETTINGS.format(self=self, host=HOST))
        timeout = f"{{consumer_timeout, {self.consumer_timeout * 1000}}}"
        advanced = f"[{{rabbit, [{timeout}, {{channel_tick_interval, 500}}]}}]."
        (self.path / "advanced.config").write_text(advanced)
        (self.path / "plugins").write_text("[].")
        (self.path / "env.conf").touch()
        (self.path / ".erlang.cookie").touch(0o600)
        (self.path / ".erlang.cookie").write_text(secrets.token_hex(16))
        mapper = [binary("epmd", "erlang-base"), "-address", HOST, "-port", str(self._mapper_port)]
        self._mapper = subprocess.Popen(mapper, stdin=subprocess.DEVNULL)

    def environment(self):
        files = {
            "CONF_ENV_FILE": "env.conf",
            "CONFIG_FILE": "rabbitmq.conf",
            "ADVANCED_CONFIG_FILE": "advanced.config",
            "ENABLED_PLUGINS_FILE": "plugins",
            "MNESIA_BASE": "data",
            "LOG_BASE": "log",
        }
        return {
            "PATH": os.pathsep.join([str(self._programs), os.environ["PATH"]]),
            "HOME": str(self.path),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._mapper_port),
            # Loopback only, and no spinning while idle.
            "ERL_FLAGS": "-kernel inet_dist_use_interface {127,0,0,1} "
            f"+sbwt none +sbwtdcpu none +sbwtdio none +S {self._schedulers}",
            "RABBITMQ_NODENAME": f"tarry{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._node_port),
            "RABBITMQ_LOGS": "-",
            **{f"RABBITMQ_{name}": str(self.path / file) for name, file in files.items()},
        }

    def command(self):
        return [self._scripts / "rabbitmq-server"]

    def answers(self):
        with contextlib.suppress(pika.exceptions.AMQPError), self.channel():
            return True

    def control(self, *argv):
        command = [self._scripts / "rabbitmqctl", *argv]
        subprocess.run(command, env=self.environment(), cwd=self.path, check=True, timeout=120)

    @contextlib.contextmanager
    def channel(self):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(pika.URLParameters(self.url))
        with connection:
            yield connection.channel()

    def produce(self, name, bodies):
        quorum = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}
        with self.channel() as channel:
            channel.queue_declare(name, durable=True, arguments=quorum)
            channel.confirm_delivery()
            for body in bodies:
                channel.basic_publish("", name, body, pika.BasicProperties(delivery_mode=2), True)

    def __exit__(self, *_):
        super().__exit__()
        if self._mapper:
            self._mapper.kill()
            self._mapper.wait()


class Kafka:
    """The cluster at `url`."""

    def __init__(self, url):
        self.url = url

    def client_settings(self):
        parts = urlsplit(self.url)
        return {"bootstrap.servers": parts.netloc, "log_level": 0, **dict(parse_qsl(parts.query))}

    def produce(self, name, bodies):
        errors = []
        producer = confluent_kafka.Producer(self.client_settings() | {"message.max.bytes": 8 << 20})
        for body in bodies:
            producer.produce(name, body, partition=0, on_delivery=lambda e, _: errors.append(e))
        producer.flush(60)
        assert errors == [None] * len(bodies)


_MOCK = """
import os, signal, confluent_kafka
host = confluent_kafka.Producer({"test.mock.num.brokers": 3})
brokers = host.list_topics(timeout=60).brokers.values()
with open("starting", "w") as file:
    file.write(",".join(f"{broker.host}:{broker.port}" for broker in brokers))
os.rename("starting", "hosts")
signal.pause()
"""


class MockKafka(Pausable, Kafka):
    """librdkafka's mock cluster, which speaks Kafka's protocol on loopback ports of its own."""

    def command(self):
        return [sys.executable, "-c", _MOCK]

    def answers(self):
        with contextlib.suppress(FileNotFoundError):
            # The mock takes about a session timeout over each rebalance.
            quick = "session.timeout.ms=3000&heartbeat.interval.ms=300"
            self.url = f"kafka://{(self.path / 'hosts').read_text()}?{quick}"
            return True
