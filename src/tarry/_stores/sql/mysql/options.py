"""From a URL to PyMySQL's arguments."""

import ssl
from typing import Any

from tarry._stores.sql.server.address import Address

# The store chooses these itself, but a URL that an application shares with tarry may have them.
_IGNORED = (
    "charset", "collation", "use_unicode", "binary_prefix", "autocommit", "local_infile",
    "connect_timeout", "read_timeout", "write_timeout",
)  # fmt: skip
_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_SWITCHES = {"true": True, "1": True, "yes": True, "on": True}
_SWITCHES |= {"false": False, "0": False, "no": False, "off": False}


def arguments(address: Address) -> tuple[dict[str, Any], dict[str, str]]:
    """Where and as whom to connect, and the TLS settings for `tls`."""
    options = {name.lower().replace("-", "_"): value for name, value in address.options.items()}
    if len(address.hosts) > 1:
        raise address.unusable("it must name one host")
    if not address.database:
        raise address.unusable("it names no database: end it with /NAME")

    def switch(name: str) -> bool | None:
        value = options.pop(name, None)
        if value is not None and value.lower() not in _SWITCHES:
            raise address.unusable(f"{name} must be true or false")
        return None if value is None else _SWITCHES[value.lower()]

    files = {n: options.pop(f"ssl_{n}") for n in ("ca", "cert", "key") if f"ssl_{n}" in options}
    wanted, disabled, verify = switch("ssl"), switch("ssl_disabled"), switch("ssl_verify_cert")
    names = {switch("ssl_verify_identity"), switch("ssl_check_hostname")}
    if disabled or wanted is False:
        mode = "disabled"
    elif True in names or verify or (verify is None and "ca" in files):
        mode = "verify_ca" if False in names else "verify_identity"
    else:
        mode = "required" if wanted or files else "preferred"
    mode = options.pop("ssl_mode", mode).lower().replace("-", "_")
    if mode not in _MODES:
        raise address.unusable(f"ssl_mode must be one of {', '.join(_MODES)}")

    (host, port), socket = address.hosts[0], options.pop("unix_socket", None)
    if unknown := sorted(options.keys() - _IGNORED):
        raise address.unusable(f"it has an unknown option, {unknown[0]}")
    return {
        "host": host or None,
        "port": port or 3306,
        "unix_socket": socket,
        "user": address.user or None,
        "password": address.password.encode(),  # PyMySQL would take text for Latin-1
        "database": address.database,
    }, {"mode": mode, **files}


def tls(settings: dict[str, str], address: Address) -> dict[str, Any]:
    mode = settings["mode"]
    if mode in ("disabled", "preferred"):
        return {"ssl_disabled": mode == "disabled"}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify_identity"
    try:
        if mode == "required":
            context.verify_mode = ssl.CERT_NONE
        elif "ca" in settings:
            context.load_verify_locations(settings["ca"])
        else:
            context.load_default_certs()
        if "cert" in settings:
            context.load_cert_chain(settings["cert"], settings.get("key"))
    except OSError as error:
        raise address.unusable(f"its TLS files cannot be loaded: {error}") from None
    return {"ssl": context}
