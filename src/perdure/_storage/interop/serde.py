"""Serializers with LangGraph's interface, for savers and caches that store values themselves."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

from msgspec import msgpack

from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MALFORMED, pack, skim, unpack

OUR_CODEC = 80  # as a MessagePack extension, well clear of LangGraph's


@runtime_checkable
class SerializerProtocol(Protocol):
    """What a saver takes as `serde`: it turns values into tagged bytes, and back."""

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        """Returns the name of an encoding, and the value's bytes in it."""

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        """Returns the value that `dumps_typed` made this pair from."""


class UntypedSerializerProtocol(Protocol):
    """A serializer whose bytes carry no tag, as with `pickle`."""

    def dumps(self, obj: Any) -> bytes:
        """Returns the value as bytes."""

    def loads(self, data: bytes) -> Any:
        """Returns the value that `dumps` made these bytes from."""


class CipherProtocol(Protocol):
    """What `EncryptedSerializer` encrypts and decrypts bytes with."""

    def encrypt(self, plaintext: bytes) -> tuple[str, bytes]:
        """The cipher's name, and the ciphertext."""

    def decrypt(self, ciphername: str, ciphertext: bytes) -> bytes:
        """Returns the plain bytes, given the name and the bytes that `encrypt` returned."""


class SerializerCompat:
    """Gives a serializer that has `dumps` and `loads` the typed methods."""

    def __init__(self, serde: UntypedSerializerProtocol) -> None:
        self.serde = serde

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        """Returns the name of the value's type, and the wrapped serializer's bytes."""
        return type(obj).__name__, self.serde.dumps(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        """Reads the bytes with the wrapped serializer, and ignores the type's name."""
        return self.serde.loads(data[1])


def maybe_add_typed_methods(serde: Any) -> SerializerProtocol:
    """Returns a serializer that has `dumps_typed`: this one, or a wrapper of it."""
    return serde if isinstance(serde, SerializerProtocol) else SerializerCompat(serde)


def custom(serde: SerializerProtocol | None) -> SerializerProtocol | None:
    """`serde`, unless it is only our own codec again."""
    return None if type(serde) is JsonPlusSerializer else serde


class JsonPlusSerializer:
    """Perdure's codec. The allowlists are accepted and unneeded: reading imports nothing."""

    def __init__(self, *, pickle_fallback: bool = False, **allowlists: Any) -> None:
        if pickle_fallback:
            raise ValueError(
                "Perdure never unpickles stored data, since that runs code. Describe the class "
                "with perdure.checkpoint.register(), or pass a serializer of your own."
            )

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        """Returns a tag and the value's bytes, or raises if it cannot be stored."""
        packed = pack(Freezer({}).freeze_as("this value", obj))
        if type(self) is JsonPlusSerializer:
            return "perdure", packed
        # The saver of a subclass may know only LangGraph's kinds, as the one for Redis does.
        return "msgpack", msgpack.encode(msgpack.Ext(OUR_CODEC, packed))

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        """Reads what LangGraph's serializer wrote too, except for pickles."""
        if data[0] != "perdure":
            return _decoder().loads_typed(data)
        try:
            skim(data[1])
            return Thawer({}).thaw(unpack(data[1]))
        except MALFORMED as error:
            raise ValueError(f"This value cannot be read: {error!r:.200}.") from error

    def _reviver(self, value: dict[str, Any]) -> Any:
        """For subclasses that store JSON: the object that an envelope describes."""
        return _decoder().from_json(value)


def _decoder() -> Any:
    from perdure._storage.interop.decoding import Decoder

    return Decoder({})
