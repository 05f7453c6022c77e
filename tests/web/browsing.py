"""Serving a site on a loopback port, and using its pages."""

import contextlib
import socket
import threading

import pytest
import uvicorn

from tests.support.waiting import until

IN_A_BROWSER = [
    pytest.mark.slow,
    pytest.mark.stores("sqlite"),
    pytest.mark.xdist_group("dashboard"),
]


@contextlib.contextmanager
def serving(site):
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            until(lambda: server.started)
            server.should_exit = server.force_exit = True
            thread.join()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).first.click()
