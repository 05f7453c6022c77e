import contextlib
import subprocess

import pytest

from tarry._stores import open_store
from tests.support.server import HOST, binary


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(kind, stack):
    """Starts a server of the test's own. Asking for `kind` lets `--stores` leave the test out."""
    return stack.enter_context


@pytest.fixture
def connect(stack, namespace):
    def connect(url, **options):
        store = open_store(url, **{"namespace": namespace} | options)
        return stack.enter_context(contextlib.closing(store))

    return connect


@pytest.fixture
def certificate(tmp_path):
    """A self-signed certificate for HOST, its key, and a server's settings that use them."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    request += f" -addext subjectAltName=IP:{HOST} -out {cert} -keyout {key}"
    subprocess.run(
        [binary("openssl", "openssl"), *request.split()], check=True, capture_output=True
    )
    return cert, key, [f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {cert}"]
