"""Encryption at rest: AES-256-GCM on each record, after its delta and its compression."""

from __future__ import annotations

import os
from base64 import b64decode, b64encode
from contextlib import suppress
from hashlib import sha256
from typing import Any, Self

from perdure._model.errors import StorageError
from perdure._model.extras import install_command
from perdure._storage.blobs import CIPHER, Damaged, serialized, unseal
from perdure._storage.interop.encrypted import EncryptedSerializer
from perdure._storage.interop.serde import custom
from perdure._storage.keys import VARIABLE
from perdure._storage.log import RowLog
from perdure._storage.tables import STORED

_KEY, _KEY_ID, _NONCE = 32, 4, 12  # bytes


class Encryption(EncryptedSerializer):
    """A saver's `serde` that encrypts with `key`, and reads with that or any of `old_keys`.

    A key is 32 random bytes, or those as base64 or hex text. Records from before encryption was
    turned on stay readable, unless `require_encrypted` is set.
    """

    cipher: _Keys

    def __init__(
        self, key: str | bytes, *old_keys: str | bytes, require_encrypted: bool = False
    ) -> None:
        super().__init__(_Keys([_parsed(one, n) for n, one in enumerate((key, *old_keys), 1)]))
        self.require_encrypted = require_encrypted

    @classmethod
    def from_env(cls, *, require_encrypted: bool = False) -> Self:
        """Makes an `Encryption` from the environment.

        PERDURE_ENCRYPTION_KEY holds the keys, separated by commas and with the newest first.
        """
        keys = os.environ.get(VARIABLE, "").replace(",", " ").split()
        if not keys:
            raise ValueError(f"{VARIABLE} holds no key. Make one with `openssl rand -base64 32`.")
        try:
            return cls(*keys, require_encrypted=require_encrypted)
        except ValueError as error:
            raise ValueError(f"In {VARIABLE}: {error}") from None

    @staticmethod
    def new_key() -> str:
        """Returns a new random key, as base64 text."""
        return b64encode(os.urandom(_KEY)).decode()

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        """Returns the value, and decrypts it first if its tag names the cipher."""
        kind, suffix = data[0], f"+{CIPHER}"
        if kind.endswith(suffix):
            plain = self.cipher.decrypt(CIPHER, data[1])
            return self.serde.loads_typed((kind.removesuffix(suffix), plain))
        if "+" in kind and custom(self.serde) is None:
            return super().loads_typed(data)  # which names the other cipher
        if self.require_encrypted:
            raise StorageError("This value is not encrypted, and require_encrypted is set.")
        return self.serde.loads_typed(data)

    def __repr__(self) -> str:
        return f"<Encryption with key {self.cipher.newest.hex()}>"


def _parsed(key: Any, number: int) -> bytes:
    if isinstance(key, bytes) and len(key) == _KEY:
        return key
    with suppress(ValueError, AttributeError):
        text = (key.decode() if isinstance(key, bytes) else key).strip()
        is_hex = len(text) == 2 * _KEY
        raw = bytes.fromhex(text) if is_hex else b64decode(text.rstrip("=") + "=", b"-_", True)
        if len(raw) == _KEY:
            return raw
    raise ValueError(
        f"Key {number} is not {_KEY} bytes, nor those as base64 or hex. A password will not do: "
        "make a key with Encryption.new_key() or `openssl rand -base64 32`."
    )


class _Keys:
    """A ciphertext is the key's id, the nonce, and then what AES-GCM makes."""

    def __init__(self, keys: list[bytes]) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError:
            raise ImportError(f"Encryption needs: {install_command('encryption')}") from None
        self._refusal = InvalidTag
        self._by_id = {_id_of(key): AESGCM(key) for key in reversed(keys)}
        self.newest = _id_of(keys[0])

    def encrypt(self, plaintext: bytes) -> tuple[str, bytes]:
        id, nonce = self.newest, os.urandom(_NONCE)
        return CIPHER, id + nonce + self._by_id[id].encrypt(nonce, plaintext, id)

    def decrypt(self, ciphername: str, ciphertext: bytes) -> bytes:
        id, nonce = ciphertext[:_KEY_ID], ciphertext[_KEY_ID : _KEY_ID + _NONCE]
        if ciphername != CIPHER:
            raise StorageError(
                f"This thread was encrypted by another cipher, {ciphername!r:.40}. Nothing was "
                "changed. Open the database with the `serde` that wrote it."
            )
        if id not in self._by_id:
            given = ", ".join(one.hex() for one in reversed(self._by_id))
            raise StorageError(
                f"Wrong key: this thread is encrypted with the key whose id is {id.hex()}, and "
                f"the ids of those given are {given}. Nothing was changed. Give that key too, "
                "after the newest."
            )
        try:
            return self._by_id[id].decrypt(nonce, ciphertext[_KEY_ID + _NONCE :], id)
        except (self._refusal, ValueError):
            raise StorageError(
                "A record of this thread fails authentication under its own key, so it was "
                "altered after it was written. Nothing was changed. Restore a backup."
            ) from None


def _id_of(key: bytes) -> bytes:
    return sha256(b"perdure key id " + key).digest()[:_KEY_ID]


def check_latest_thread(log: RowLog) -> None:
    """Raises unless the key fits the thread used last, so that no new one gets another or none."""
    latest = [row for status in STORED for row in log.tables.threads(status, None, 1)]
    for thread in sorted(latest, key=lambda row: row.updated_at)[-1:]:
        for row in log.tables.newest(thread.thread_id, "", None, 1):
            with suppress(Damaged):
                if is_encrypted(row.body):
                    unseal(row.body, log.serde)


def is_encrypted(blob: bytes) -> bool:
    return bool(blob) and (serialized(blob) or ("",))[0].endswith(CIPHER)
