"""A record's bytes: one byte for the packing, four for a checksum, then the payload."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from zlib import crc32

from perdure._model.errors import PerdureError, StorageError, UnstorableValueError
from perdure._storage.codec.freeze import Serializer
from perdure._storage.codec.trees import MAX_RECORD, Tree, pack, skim, unpack
from perdure._storage.zstd_dictionary import PHRASES

CIPHER = "aes-256-gcm"  # the name under which encryption.py stores what it makes
HEAD = 48  # bytes

_ZSTD, _SERIALIZED = 1, 2
_COMPRESS_FROM = 192
_SKIM_FROM = 512
_LONG_RANGE_FROM = 2**16
# A record unpacks to at most this much, so that a few damaged bytes cannot fill the memory.
_ANY_SIZE, _MOST_RATIO = 2**20, 100

_header = struct.Struct(">BI").pack
_Decode = Callable[[bytes], Tree]

_per_thread = threading.local()  # a zstd context serves one thread at a time


class Damaged(Exception):
    """Whoever catches it knows which record this is."""


def check_record_size(size: int) -> None:
    if size > MAX_RECORD:
        raise UnstorableValueError(
            f"One step would store {size >> 20} MB or more; the limit is {MAX_RECORD >> 20} MB. "
            "Keep large data in a file or a store, and its name in the state."
        )


def within_one_record(parts: Iterable[Tree]) -> list[Tree]:
    """`parts`, unless they are too large together. All may hold the same large object."""
    kept, size = [], 0
    for part in parts:
        check_record_size(size := size + len(pack(part)))
        kept.append(part)
    return kept


def seal(tree: Tree, serde: Serializer | None = None) -> bytes:
    payload, packing = pack(tree), 0
    if (size := len(payload)) >= _COMPRESS_FROM:
        check_record_size(size)
        if len(smaller := _compress(payload)) < size:
            payload, packing = smaller.ljust((size - _ANY_SIZE) // _MOST_RATIO + 1, b"\0"), _ZSTD
    if serde is not None:
        payload, packing = pack(serde.dumps_typed(payload)), packing | _SERIALIZED
    return _header(packing, crc32(payload, packing)) + payload


def unseal(blob: bytes, serde: Serializer | None = None, decode: _Decode = unpack) -> Tree:
    if not isinstance(blob, bytes) or len(blob) < 5:
        raise Damaged("it is cut short")
    packing, payload = blob[0], blob[5:]
    if crc32(payload, packing).to_bytes(4) != blob[1:5]:
        raise Damaged("its checksum does not match")
    if packing & ~(_ZSTD | _SERIALIZED):
        raise Damaged(f"its packing, {packing}, is unknown")
    if packing & _SERIALIZED:
        payload = _deserialized(payload, serde)
    elif getattr(serde, "require_encrypted", False):
        raise StorageError(
            "This record is not encrypted, and require_encrypted is set. Nothing was changed. If "
            "it was written before encryption was turned on, run `perdure reencrypt`."
        )
    return _unpacked(payload, bool(packing & _ZSTD), decode)


def check_key(blob: bytes, serde: Serializer | None) -> None:
    """Raises if `blob` needs a key or a serializer that `serde` is not."""
    if blob and blob[0] & _SERIALIZED:
        with suppress(Damaged):
            unseal(blob, serde)


def looks_encrypted(head: object) -> bool:
    """By a record's first `HEAD` bytes, which name the cipher: ours, or LangGraph's."""
    return isinstance(head, bytes) and b"+aes" in head and bool(head[0] & _SERIALIZED)


def serialized(blob: bytes) -> tuple[str, bytes] | None:
    """What a serializer made of the record, if one was used."""
    if not blob[0] & _SERIALIZED:
        return None
    typed = _unpacked(blob[5:])
    if type(typed) is not list or [*map(type, typed)] != [str, bytes]:
        raise Damaged("it is not what a serializer returns")
    return typed[0], typed[1]


def _unpacked(payload: bytes, compressed: bool = False, decode: _Decode = unpack) -> Tree:
    try:
        if compressed:
            payload = _decompress(payload)
        if len(payload) >= _SKIM_FROM:
            skim(payload)
        return decode(payload)
    except Exception as error:
        raise Damaged(f"it cannot be unpacked ({error})") from error


def _deserialized(payload: bytes, serde: Serializer | None) -> Any:
    advice = "Open the database with the `serde` that wrote it."
    typed = _unpacked(payload)
    if type(typed) is not list or len(typed) != 2:
        raise Damaged("it is not what a serializer returns")
    if serde is None and str(typed[0]).endswith(CIPHER):
        raise StorageError(
            "This thread is encrypted, and no key was given. Nothing was changed. Pass "
            "serde=Encryption(key) to the saver, or set PERDURE_ENCRYPTION_KEY."
        )
    if serde is None:
        raise StorageError(f"This thread was written through a custom serializer. {advice}")
    try:
        return serde.loads_typed((typed[0], typed[1]))
    except PerdureError:
        raise
    except Exception as error:
        raise StorageError(
            f"The serializer cannot read this thread: {error!r:.200}. {advice}"
        ) from error


def _compress(payload: bytes) -> bytes:
    import zstandard

    if len(payload) >= _LONG_RANGE_FROM:
        # The window spans the record, so a value in both a result and the delta is kept once.
        parameters = zstandard.ZstdCompressionParameters(
            compression_level=3, window_log=len(payload).bit_length(), enable_ldm=True
        )
        return zstandard.ZstdCompressor(compression_params=parameters).compress(payload)
    return _context("compressor", zstandard.ZstdCompressor).compress(payload)  # type: ignore[no-any-return]


def _decompress(payload: bytes) -> bytes:
    import zstandard

    size = zstandard.frame_content_size(payload)
    if not 0 <= size <= MAX_RECORD or size > _ANY_SIZE + _MOST_RATIO * len(payload):
        raise ValueError("it claims an impossible size")
    decompressor = _context("decompressor", zstandard.ZstdDecompressor)
    return decompressor.decompress(payload, allow_extra_data=True)  # type: ignore[no-any-return]


def _context(name: str, make: Any) -> Any:
    if name not in _per_thread.__dict__:
        import zstandard

        phrases = zstandard.ZstdCompressionDict(PHRASES, zstandard.DICT_TYPE_RAWCONTENT)
        phrases.precompute_compress(level=3)
        _per_thread.__dict__[name] = make(dict_data=phrases)
    return _per_thread.__dict__[name]
