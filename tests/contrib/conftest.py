import contextlib
import socket

import pytest

import tarry


@pytest.fixture
def cut_off_app():
    """An app whose store refuses connections: the port is ours, and nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{held.getsockname()[1]}"
        with contextlib.closing(tarry.App(url, timeout=0.1)) as app:
            yield app
