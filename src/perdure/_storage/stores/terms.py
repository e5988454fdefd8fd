"""Digests of an item's fields, by which SQL rules most items out before any is decoded.

A term stands for one path with one text or number. Terms can match by chance, so the filter still
judges every item that they let through. An item without terms is always let through.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

from perdure._storage.codec import trees
from perdure._storage.codec.trees import Tree

WIDTH = 6  # characters of a term
MOST = 64  # of an item, which must fit an entry of an index, and of a filter
_SCALARS = (str, int, float, bool)
# What equals no text or number, and has no fields for a filter to look into.
_COLLECTIONS = (trees.TUPLE, trees.SET, trees.FROZENSET)
_OTHERS = [[trees.VALUE, name] for name in ("datetime", "date", "time", "timedelta", "UUID")]


def terms_of(value: Tree) -> str | None:
    """None if the value has too many fields, or an object, which might equal anything."""
    terms = []
    for path, tree in _leaves(value, ""):
        if type(tree) in _SCALARS:
            terms.append(_term(path, tree))
        elif type(tree) is list and not (
            trees.is_list(tree) or tree[0] in _COLLECTIONS or tree[:2] in _OTHERS
        ):
            return None
    return "".join(terms) if len(terms) <= MOST else None


def required_terms(wanted: Mapping[str, Any]) -> list[list[str]]:
    """Groups of terms. An item that passes the filter has one of each group."""
    groups, room = [], MOST
    for path, choices in _equalities(wanted, ""):
        if 0 < len(choices) <= room and all(type(one) in _SCALARS for one in choices):
            groups.append([_term(path, one) for one in choices])
            room -= len(choices)
    return groups


def _leaves(tree: Tree, path: str) -> Iterator[tuple[str, Tree]]:
    if type(tree) is not dict:
        yield path, tree
        return
    for name, part in tree.items():
        yield from _leaves(part, f"{path}.{name}")


def _equalities(wanted: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
    if not isinstance(wanted, Mapping):
        yield path, [wanted]
        return
    for name, part in wanted.items():
        if type(name) is not str:
            continue
        if not (path and name.startswith("$")):
            yield from _equalities(part, f"{path}.{name}")
        elif name in ("$eq", "$in"):
            yield path, [part] if name == "$eq" else list(part)


def _term(path: str, value: str | float) -> str:
    if not isinstance(value, str):  # equal numbers get the same text, whatever their types
        value = repr(value) if isinstance(value, float) and value % 1 != 0 else hex(int(value))
    return f"{crc32(f'{path}={value}'.encode(errors='surrogatepass')) >> 8:0{WIDTH}x}"
