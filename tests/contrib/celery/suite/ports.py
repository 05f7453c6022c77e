"""Importing this keeps a process away from every server but the suite's own.

Celery's tests and its defaults name the standard ports of RabbitMQ and Redis.
"""

import os
import sys

ALLOWED = {("127.0.0.1", int(port)) for port in os.environ["SUITE_PORTS"].split(",")}


def refuse_others(event, arguments):
    address = arguments[1] if event == "socket.connect" else None
    if isinstance(address, tuple) and address[:2] not in ALLOWED:
        raise RuntimeError(f"{address} is not one of the suite's servers")


sys.addaudithook(refuse_others)
