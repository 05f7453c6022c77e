"""The TLS options of a MySQL URL, in the spellings of the common clients."""

import ssl
from dataclasses import dataclass, field
from enum import IntEnum

import msgspec

from tarry._stores.common.url import URL, parse_switch


class TLSMode(IntEnum):
    """MySQL's own modes, weakest first."""

    DISABLED = 0
    PREFERRED = 1
    REQUIRED = 2
    VERIFY_CA = 3
    VERIFY_IDENTITY = 4


_MODES = {mode.name.lower(): mode for mode in TLSMode} | {
    "disable": TLSMode.DISABLED,
    "prefer": TLSMode.PREFERRED,
    "require": TLSMode.REQUIRED,
    "trust": TLSMode.REQUIRED,
    "skip_verify": TLSMode.REQUIRED,
    "accept_invalid_certs": TLSMode.REQUIRED,
    "verify_full": TLSMode.VERIFY_IDENTITY,
    "strict": TLSMode.VERIFY_IDENTITY,
}
# Options whose value is a mode or a switch, and the mode that "true" asks for.
_MODE_OPTIONS = {
    "ssl": TLSMode.REQUIRED,
    "sslmode": TLSMode.REQUIRED,
    "usessl": TLSMode.REQUIRED,  # JDBC
    "sslaccept": TLSMode.VERIFY_IDENTITY,  # Prisma
    "tls": TLSMode.VERIFY_IDENTITY,  # Go
}
_VERIFY_CA = ("sslverifycert", "verifyservercertificate")
_VERIFY_NAME = ("sslverifyidentity", "sslcheckhostname", "sslverify", "sslverifyservercert")


class _NodeOptions(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    reject_unauthorized: bool = True


@dataclass(frozen=True)
class TLSSettings:
    mode: TLSMode
    ca: str | None
    ca_folder: str | None
    cert: str | None
    key: str | None
    key_password: str | None = field(repr=False)
    ciphers: str | None

    def context(self) -> ssl.SSLContext:
        """Load the files. Raises `OSError` if one cannot be used."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self.mode is TLSMode.VERIFY_IDENTITY
        if self.mode < TLSMode.VERIFY_CA:
            context.verify_mode = ssl.CERT_NONE
        elif self.ca or self.ca_folder:
            context.load_verify_locations(self.ca, self.ca_folder)
        else:
            context.load_default_certs()
        if self.cert:
            # Given no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(self.cert, self.key, self.key_password or "")
        if self.ciphers:
            context.set_ciphers(self.ciphers)
        return context


def pop_tls(url: URL, options: dict[str, str]) -> TLSSettings:
    """Remove the TLS options, whose names are in plain form. Of two modes, the stricter holds."""

    def text(*names: str) -> str | None:
        return next(filter(None, [options.pop(name, None) for name in names]), None)

    ca, ca_folder = text("sslca", "sslrootcert", "serversslcert"), text("sslcapath")
    cert, key, ciphers = text("sslcert"), text("sslkey"), text("sslcipher")
    key_password = text("sslkeypassword", "sslpassword")
    if key and not cert:
        raise url.error("ssl_key needs ssl_cert")

    named = options.keys() & {"sslmode", "sslaccept", "tls"}
    accepts_invalid = options.get("sslaccept") == "accept_invalid_certs"
    modes = {_mode(url, n, options.pop(n)) for n in _MODE_OPTIONS if n in options}
    verify_ca = {url.pop_switch(options, name) for name in _VERIFY_CA}
    verify_name = {url.pop_switch(options, name) for name in _VERIFY_NAME}
    if url.pop_switch(options, "ssldisabled"):
        modes.add(TLSMode.DISABLED)
    if url.pop_switch(options, "requiressl"):
        modes.add(TLSMode.REQUIRED)
    # Unless the URL says how much to check, a check of the certificate includes the host's name.
    check = TLSMode.VERIFY_CA if named or False in verify_name else TLSMode.VERIFY_IDENTITY
    if True in verify_name:
        modes.add(TLSMode.VERIFY_IDENTITY)
    if True in verify_ca:
        modes.add(check)

    if TLSMode.DISABLED in modes:
        if max(modes) >= TLSMode.REQUIRED:
            raise url.error("one option turns TLS off, and another requires it")
        modes = {TLSMode.DISABLED}
    elif (ca or ca_folder) and False not in verify_ca and not accepts_invalid:
        modes.add(check)
    elif ca or ca_folder or cert or ciphers:
        modes.add(TLSMode.REQUIRED)
    mode = max(modes, default=TLSMode.PREFERRED)
    return TLSSettings(mode, ca, ca_folder, cert, key, key_password, ciphers)


def _mode(url: URL, name: str, text: str) -> TLSMode:
    if (switch := parse_switch(text)) is not None:
        return _MODE_OPTIONS[name] if switch else TLSMode.DISABLED
    if name == "ssl" and text.startswith("{"):  # Node's form, which PlanetScale gives out
        try:
            verify = msgspec.json.decode(text, type=_NodeOptions).reject_unauthorized
        except msgspec.DecodeError:
            raise url.error("as JSON, ssl can only have the key rejectUnauthorized") from None
        return TLSMode.VERIFY_IDENTITY if verify else TLSMode.REQUIRED
    if (mode := _MODES.get(text.lower().replace("-", "_"))) is None:
        names = ", ".join(mode.name.lower() for mode in TLSMode)
        raise url.error(f"{name} must be true, false or one of {names}")
    return mode
