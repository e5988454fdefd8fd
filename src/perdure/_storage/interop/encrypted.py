"""A serializer that encrypts what another one makes."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any, Self

from perdure._storage.interop.serde import CipherProtocol, JsonPlusSerializer, SerializerProtocol


class EncryptedSerializer:
    """A serializer that encrypts the bytes of another one with `cipher`."""

    def __init__(self, cipher: CipherProtocol, serde: SerializerProtocol | None = None) -> None:
        self.cipher = cipher
        self.serde = serde or JsonPlusSerializer()

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        """Returns a tag that names the cipher, and the value's encrypted bytes."""
        kind, plain = self.serde.dumps_typed(obj)
        cipher, secret = self.cipher.encrypt(plain)
        return f"{kind}+{cipher}", secret

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        """Returns the value, and decrypts it first if its tag names a cipher."""
        kind, _, cipher = data[0].partition("+")
        plain = self.cipher.decrypt(cipher, data[1]) if cipher else data[1]
        return self.serde.loads_typed((kind, plain))

    @classmethod
    def from_pycryptodome_aes(cls, serde: SerializerProtocol | None = None, **options: Any) -> Self:
        """AES-EAX, with `key` or the variable LANGGRAPH_AES_KEY. Needs pycryptodome."""
        key = options.pop("key", None) or os.environ.get("LANGGRAPH_AES_KEY", "").encode()
        if len(key) not in (16, 24, 32):
            raise ValueError("Pass `key`, or set LANGGRAPH_AES_KEY, with 16, 24 or 32 bytes.")
        return cls(_PycryptodomeAes(key, options), serde)


class _PycryptodomeAes:
    """Its ciphertext is laid out as LangGraph's: nonce and tag, of 16 bytes each, then the rest."""

    def __init__(self, key: bytes, options: dict[str, Any]) -> None:
        try:
            self._aes = import_module("Crypto.Cipher.AES")
        except ImportError:
            raise ImportError("This cipher needs `pip install pycryptodome`.") from None
        self._key, self._options = key, {**options, "mode": options.get("mode", self._aes.MODE_EAX)}

    def encrypt(self, plaintext: bytes) -> tuple[str, bytes]:
        nonce = os.urandom(16)
        secret, tag = self._new(nonce).encrypt_and_digest(plaintext)
        return "aes", nonce + tag + secret

    def decrypt(self, ciphername: str, ciphertext: bytes) -> bytes:
        nonce, tag, secret = ciphertext[:16], ciphertext[16:32], ciphertext[32:]
        plain: bytes = self._new(nonce).decrypt_and_verify(secret, tag)
        return plain

    def _new(self, nonce: bytes) -> Any:
        return self._aes.new(self._key, nonce=nonce, **self._options)
