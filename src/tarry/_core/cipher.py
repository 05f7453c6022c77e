"""Encryption at rest: AES-256-GCM under the first key, and any of the keys to read."""

import hashlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tarry._errors import ConfigError, DecryptionFailed

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# Sealed data is the marker, 4 bytes that name the key, a 12-byte nonce and the ciphertext.
# No JSON starts with the marker, so data stored before encryption was turned on still opens.
_MARKER = b"\x01"
OVERHEAD = 1 + 4 + 12 + 16
_SHORTEST_KEY = 32
_ALTERED = "the encrypted data was damaged or altered"


class Cipher:
    def __init__(self, keys: Sequence[str | bytes]) -> None:
        if isinstance(keys, str | bytes) or not isinstance(keys, Sequence):
            raise ConfigError("encryption_keys must be a list of keys, the newest first")
        self._keys = dict(map(_derive, keys))
        self.active = bool(self._keys)

    def seal(self, data: bytes, place: bytes | None = None) -> bytes:
        """Encrypt data. With a `place`, `open` needs the same place and refuses plain data."""
        if not self.active:
            return data
        key_id, key = next(iter(self._keys.items()))
        nonce = os.urandom(12)
        return b"".join((_MARKER, key_id, nonce, key.encrypt(nonce, data, place)))

    def open(self, data: bytes, place: bytes | None = None) -> bytes:
        if data[:1] != _MARKER:
            if place:
                raise DecryptionFailed(_ALTERED)
            return data
        key = self._keys.get(data[1:5])
        if key is None:
            raise DecryptionFailed(
                f"the data is encrypted with a key ({data[1:5].hex()}) that this app lacks. "
                "Add that key to encryption_keys"
            )
        from cryptography.exceptions import InvalidTag

        try:
            return key.decrypt(data[5:17], data[17:], place)
        except (InvalidTag, ValueError):
            raise DecryptionFailed(_ALTERED) from None


def _derive(key: str | bytes) -> "tuple[bytes, AESGCM]":
    secret = key.strip().encode() if isinstance(key, str) else key
    if not isinstance(secret, bytes) or len(secret) < _SHORTEST_KEY:
        raise ConfigError(
            f"each encryption key must be random text or bytes, at least {_SHORTEST_KEY} long. "
            "Make one with secrets.token_urlsafe(32)"
        )
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ImportError:
        raise ConfigError("encryption_keys needs tarry's extra [crypto]") from None
    material = hashlib.blake2b(secret, digest_size=36, person=b"tarry-key-1").digest()
    return material[32:], AESGCM(material[:32])
