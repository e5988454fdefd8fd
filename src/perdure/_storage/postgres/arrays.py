"""Arrays as arguments, in Postgres's binary form. psycopg would make them an item at a time."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import chain, repeat
from types import NoneType
from typing import Any, NamedTuple


class Type(NamedTuple):
    name: str
    oid: int
    code: str = ""  # of `struct`, if its size is fixed


# A column that has both is one of floats.
TYPES: dict[type, Type] = {
    float: Type("float8", 701, "d"),
    int: Type("bigint", 20, "q"),
    str: Type("text", 25),
    bytes: Type("bytea", 17),
}

_HEAD = struct.Struct(">5i").pack
_LENGTH = struct.Struct(">i").pack
_NULL = _LENGTH(-1)


def kind_of(items: Sequence[Any]) -> type | None:
    """None if they are all NULL."""
    if not (present := tuple({*map(type, items)} - {NoneType})):
        return None
    return next(kind for kind in TYPES if any(issubclass(one, kind) for one in present))


def binary_array(kind: type, items: Sequence[Any]) -> bytes:
    head = _HEAD(1, 1, TYPES[kind].oid, len(items), 1)  # one dimension, which may hold NULL
    if None in items:
        return head + b"".join(_NULL if one is None else _items(kind, [one]) for one in items)
    return head + _items(kind, items)


def _items(kind: type, items: Sequence[Any]) -> bytes:
    """Each after its length."""
    if code := TYPES[kind].code:
        return b"".join(map(struct.pack, repeat(f">i{code}"), repeat(8), items))
    data = items if kind is bytes else list(map(str.encode, items))
    return b"".join(chain.from_iterable(zip(map(_LENGTH, map(len, data)), data, strict=True)))
