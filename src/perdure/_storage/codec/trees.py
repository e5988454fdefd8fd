"""Trees: the stored form of values, which MessagePack holds exactly.

A tree is None, a bool, a 64-bit int, a float, valid text, bytes, a list of trees, or a dict of
trees with text keys. Every other type is a list that starts with a tag. Trees are never edited.
"""

from typing import Any

from msgspec import Raw
from msgspec.msgpack import Decoder, Encoder, Ext

Tree = Any

MAX_DEPTH = 200  # a container takes one level, and any other object two
MAX_VALUE = 400 * 2**20  # a step's record may hold a value twice: as a result, and in the state
MAX_RECORD = 900 * 2**20  # SQLite and Postgres both stop at about 1 GB

TUPLE = Ext(1, b"")  # *items
SET = Ext(2, b"")  # *items, sorted by their bytes
FROZENSET = Ext(3, b"")
MAP = Ext(4, b"")  # *[key, value], for a dict with other keys than text
INTEGER = Ext(5, b"")  # big-endian two's complement
TEXT = Ext(6, b"")  # UTF-8 with lone surrogates
VALUE = Ext(7, b"")  # kind, parts: see kinds.py
ENUM = Ext(8, b"")  # class, name, value
MODEL = Ext(9, b"")  # class, fields, positions of the unset fields and extras, extra, private
OBJECT = Ext(10, b"")  # class, attributes, and the value of its base if it has one: see bases.py
CUSTOM = Ext(11, b"")  # class, what its registered `encode` returned
FOREIGN = Ext(12, b"")  # what a user's serializer returned: type, bytes
REF = Ext(13, b"")  # path, delta: see dedup.py

DUMPED = [-1]  # as a MODEL's unset fields: its fields are as LangGraph stored them; see dumped.py

# What code that walks a tree raises if the tree is not as it was written.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)

pack = Encoder().encode
unpack = Decoder().decode
# Raises unless the bytes are whole. `unpack` would first allocate the length that each list claims.
skim = Decoder(Raw).decode


def is_list(tree: Tree) -> bool:
    """Whether `tree` stands for a list, and not for a value with a tag."""
    return type(tree) is list and not (tree and type(tree[0]) is Ext)


def same(one: Tree, other: Tree) -> bool:
    """Exact equality: unlike `==`, it tells 1 from True and sees the order of a dict."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other):
        return False
    if kind is str or kind is int or kind is bytes:
        return one == other  # type: ignore[no-any-return]
    if (kind is list or kind is dict) and len(one) != len(other):
        return False
    return pack(one) == pack(other)
