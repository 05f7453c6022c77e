"""Mail through STARTTLS, and SFTP to a real OpenSSH server."""

import os
import pwd
import socket
import ssl
import subprocess
from contextlib import contextmanager, suppress

import asyncssh
import openpyxl
import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from hospital import core, mail
from tests.support.server import HOST, Server, binary, free_port

pytestmark = pytest.mark.slow


class Mailbox:
    def __init__(self):
        self.logins, self.received = [], []

    def authenticate(self, server, session, envelope, mechanism, given):
        self.logins.append(given.login)
        return AuthResult(success=given.password == b"p@ss word", handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        envelope.rcpt_tos.append(address)
        return {"gone": "550 No such user", "grey": "450 Greylisted"}.get(address[:4], "250 OK")

    async def handle_DATA(self, server, session, envelope):
        self.received.append((envelope.rcpt_tos, session.ssl is not None, session.authenticated))
        return "250 OK"


@pytest.fixture
def certificate(tmp_path):
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    options = ["-addext", f"subjectAltName=IP:{HOST}", "-out", files[0], "-keyout", files[1]]
    command = [binary("openssl", "openssl"), *make.split(), *options]
    subprocess.run(command, check=True, capture_output=True)
    return files


@contextmanager
def mail_server(monkeypatch, certificate, password="p%40ss%20word"):
    mailbox, port, tls = Mailbox(), free_port(), None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(*certificate)
    options = {
        "tls_context": tls,
        "authenticator": mailbox.authenticate,
        "auth_require_tls": bool(tls),
    }
    server = Controller(mailbox, HOST, port, ready_timeout=60, server_hostname=HOST, **options)
    server.start()
    monkeypatch.setenv("HOSPITAL_SMTP_URL", f"smtp://hospital:{password}@{HOST}:{port}")
    try:
        yield mailbox
    finally:
        server.stop()


def send(site, to="patient@example.com"):
    job = mail.send.enqueue(to, "Subject", "Text")
    site.drain()
    status = job.status()
    job.cancel()
    return status.state, status.errors and status.errors[-1].message


def test_mail_goes_through_starttls_with_a_login(site, monkeypatch, certificate):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    with mail_server(monkeypatch, certificate) as mailbox:
        assert send(site) == ("succeeded", [])
        assert send(site, "gone@example.com") == (
            "failed",
            'The mail server said "550 No such user".',
        )
        assert send(site, "grey@example.com")[0] == "scheduled"
    assert mailbox.received == [(["patient@example.com"], True, True)]
    with mail_server(monkeypatch, certificate, password="wrong") as mailbox:
        state, why = send(site)
    assert (state, "535" in why, mailbox.received) == ("failed", True, [])


@pytest.mark.parametrize("has_tls", [True, False], ids=["untrusted", "plain"])
def test_the_password_goes_only_to_a_trusted_server(site, monkeypatch, certificate, has_tls):
    with mail_server(monkeypatch, has_tls and certificate) as mailbox:
        state, why = send(site)
    assert (state, "no secure connection" in why) == ("scheduled", True)
    assert mailbox.logins == mailbox.received == []
    assert send(site) == ("scheduled", "The mail server does not answer.")


class OpenSSH(Server):
    """Run by an ordinary user, sshd lets only that user in, and needs nothing of the system."""

    account = "daemon"  # sshd may take "nobody" for a locked account

    def prepare(self):
        self.login = self.user or pwd.getpwuid(os.geteuid()).pw_name
        for name in ("host", "client"):
            key = asyncssh.generate_private_key("ssh-ed25519")
            key.write_private_key(self.path / name)
            key.write_public_key(self.path / f"{name}.pub")
        (self.path / "inbox").mkdir()
        (self.path / "host").chmod(0o600)
        for name in ("host", "inbox"):
            os.chown(self.path / name, pwd.getpwnam(self.login).pw_uid, -1)
        host_key = (self.path / "host.pub").read_text()
        (self.path / "known_hosts").write_text(f"[{HOST}]:{self.port} {host_key}")

    def command(self):
        options = [
            f"ListenAddress={HOST}:{self.port}",
            f"HostKey={self.path}/host",
            f"AuthorizedKeysFile={self.path}/client.pub",
            "AuthenticationMethods=publickey",
            "StrictModes=no",
            "PidFile=none",
            "Subsystem=sftp internal-sftp",
            "ForceCommand=internal-sftp",
        ]
        sshd = binary("sshd", "openssh-server")
        return [sshd, "-D", "-e", "-f", os.devnull, *(f"-o{option}" for option in options)]

    def answers(self):
        with suppress(OSError), socket.create_connection((HOST, self.port), 5) as connection:
            return connection.recv(64).startswith(b"SSH-2.0-OpenSSH")
        return False


@pytest.fixture
def sshd():
    with OpenSSH() as server:
        yield server


def test_the_roster_reaches_openssh_and_each_refusal_is_explained(site, sshd, monkeypatch):
    def send_roster(folder="inbox", key="client"):
        url = f"sftp://{sshd.login}@{HOST}:{sshd.port}{sshd.path}/{folder}"
        monkeypatch.setenv("HOSPITAL_SFTP_URL", url)
        monkeypatch.setenv("HOSPITAL_SFTP_KEY", str(sshd.path / key))
        site.finish(site.admin, site.admin.post("/roster"))
        job = site.admin.get("/roster").json()[0]["job"]
        return job["state"], job["problem"], job["id"]

    monkeypatch.setenv("HOSPITAL_KNOWN_HOSTS", str(sshd.path / "known_hosts"))
    *outcome, id = send_roster()
    assert outcome == ["succeeded", None], sshd.log()
    (path,) = (sshd.path / "inbox").iterdir()
    assert openpyxl.load_workbook(path).active.max_row == 26

    whole = path.read_bytes()
    path.write_bytes(b"from an earlier attempt")
    core.app.job(id).replay(from_step="upload")
    site.drain()
    assert [file.read_bytes() for file in path.parent.iterdir()] == [whole]

    state, why, _ = send_roster(key="host")
    assert (state, "refused our user name" in why) == ("failed", True)
    state, why, _ = send_roster(folder="missing")
    assert (state, "folder does not exist" in why) == ("failed", True)
    sshd.kill()
    state, why, _ = send_roster()
    assert (state, "upload by SFTP failed" in why) == ("scheduled", True)
