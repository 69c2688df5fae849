"""Authenticated encryption, with keys that can be rotated."""

import base64
import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from skiplock.codecs.wrappers import Codec, Wrapper
from skiplock.errors import InvalidOption, MissingExtra

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

_NONCE_BYTES = 12


class Encrypted(Wrapper):
    """Encrypts another codec's bytes, with keys that can be rotated.

    A job's data, result, checkpoint, error messages and progress are encrypted, and its unique key
    is stored as a keyed digest. Its queue, task, headers and group stay readable. The cipher is
    AES-256-GCM-SIV, since plain GCM allows only four billion random nonces for each key.

    Args:
        inner: The codec whose bytes are encrypted. The default is `JSON()`.
        keys: A list of keys, or one string with commas between them. Each key is 32 random bytes,
            given as bytes, base64 or hex. The first key encrypts, and any of them decrypts.

    Raises:
        MissingExtra: The `encryption` extra is not installed.
        InvalidOption: There is no key, a key is not valid, or `inner` is not a codec.
    """

    def __init__(self, inner: Codec | None = None, *, keys: str | Sequence[str | bytes]) -> None:
        try:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
        except ImportError:
            raise MissingExtra("Encryption", "encryption") from None
        if isinstance(inner, str | bytes | list | tuple):  # So that no error shows a key.
            raise InvalidOption("Encrypted: pass the keys by name, as in Encrypted(keys=[key]).")
        super().__init__(inner)
        if isinstance(keys, str):
            keys = keys.replace(",", " ").split()
        if not (isinstance(keys, list | tuple) and keys):
            raise InvalidOption(
                "Encrypted: keys must be a list of keys, or a string of them with commas between."
            )
        named = {
            f"aes-{hashlib.sha256(b'skiplock key ' + key).hexdigest()[:12]}": key
            for key in map(_parse_key, keys)
        }
        self._ciphers = {name: AESGCMSIV(key) for name, key in named.items()}
        self._digest_keys = {
            name: hmac.digest(key, b"skiplock digests", "sha256") for name, key in named.items()
        }
        self.name, self._cipher = next(iter(self._ciphers.items()))

    @staticmethod
    def new_key() -> str:
        """Generate a key.

        Returns:
            32 random bytes, in URL-safe base64.
        """
        return base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()

    def wrap(self, data: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, None)

    def unwrap(self, data: bytes) -> bytes:
        return _decrypt(self._cipher, data)

    def readers(self) -> dict[str, Callable[[bytes], bytes]]:
        return {name: partial(_decrypt, cipher) for name, cipher in self._ciphers.items()}

    def digests(self, data: bytes) -> dict[str, bytes]:
        return {name: hmac.digest(key, data, "sha256") for name, key in self._digest_keys.items()}


def _decrypt(cipher: "AESGCMSIV", data: bytes) -> bytes:
    try:
        return cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
    except Exception:
        raise ValueError("it was changed after it was encrypted") from None


def _parse_key(given: object) -> bytes:
    if isinstance(given, bytes):
        if len(given) == 32:
            return given
        given = given.decode("latin-1")
    text = given.strip() if isinstance(given, str) else ""
    if re.fullmatch("[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    if re.fullmatch("[A-Za-z0-9+/_-]{43}=?", text):
        return base64.urlsafe_b64decode(text[:43] + "=")
    raise InvalidOption(
        "Encrypted: each key must be 32 random bytes, as they are or in base64 or hex. "
        "Encrypted.new_key() makes one."
    )
