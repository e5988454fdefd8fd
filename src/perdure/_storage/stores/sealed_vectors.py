"""Encrypted vectors, as numbers, since on Postgres their column takes nothing else.

The first number is NaN, which no embedding has. Each of the others is a float32 that carries three
bytes: of the record's length, and then of the record.
"""

from __future__ import annotations

import math
import sys
from array import array

from perdure._storage.blobs import seal, unseal
from perdure._storage.codec.freeze import Serializer
from perdure._storage.stores.vectors import Vector

_CARRIER = b"\0\0\0\x3f"  # whatever its low three bytes, an ordinary number


def pack_vector(vector: Vector) -> bytes:
    numbers = array("f", vector)
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers.tobytes()


def unpack_vector(packed: bytes) -> Vector:
    vector = array("f", packed)
    if sys.byteorder == "big":
        vector.byteswap()
    return vector


def sealed(vector: Vector, serde: Serializer | None) -> Vector:
    record = seal(pack_vector(vector), serde)
    data = len(record).to_bytes(4) + record
    data += bytes(-len(data) % 3)
    carriers = bytearray(_CARRIER * (len(data) // 3))
    for place in range(3):
        carriers[place::4] = data[place::3]
    return unpack_vector(pack_vector([math.nan]) + carriers)


def record_of(stored: Vector) -> bytes | None:
    """None for a vector in the clear."""
    if not math.isnan(stored[0]):
        return None
    data = bytearray(pack_vector(stored[1:]))
    del data[3::4]
    return bytes(data[4 : 4 + int.from_bytes(data[:4])])


def unsealed(stored: Vector, serde: Serializer | None) -> Vector:
    record = record_of(stored)
    return stored if record is None else unpack_vector(unseal(record, serde))
