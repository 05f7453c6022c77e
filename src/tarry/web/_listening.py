"""The socket of a standalone dashboard or a worker's probe."""

import ipaddress
import socket

from tarry._errors import ConfigError


def listen(host: str, port: int) -> socket.socket:
    host = host.strip().strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not host:  # a socket would take that to mean every interface
        raise ConfigError("the host is empty: give 0.0.0.0 to listen on every interface")
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if ipaddress.ip_address(host).is_unspecified else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
