"""Stores the copies of the state that turn up outside it as references to it.

A node that returns the whole state, a Send that carries it, a subgraph's input, and a client
that sends the full history every turn would each store the state again at every step. `share`
replaces any part of a tree that resembles a value of a stored state with [REF, path, delta].
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from perdure._storage.codec.trees import MODEL, OBJECT, REF, Tree, is_tagged, pack
from perdure._storage.delta import diff, patch

Document = dict[str, Tree]  # a checkpoint's values by key, and the entries below

INPUT = "\x00input"
GAPS = "\x00gaps"

_WORTHWHILE = 400  # bytes
_LARGE = 4096  # bytes from which a tree is looked for inside the state's values too
_LONG = 16  # items
_HEAD = 64  # characters
_DEPTH = 12
_SOURCE_DEPTH = 3
_FIELDS = 32  # a dict with more keys is a collection, not a record

_Source = tuple[list[str | int], Tree]


def share(tree: Tree, state: Document | None) -> Tree:
    if not state or (size := len(pack(tree))) < _WORTHWHILE:
        return tree
    sources: dict[type, list[_Source]] = {}
    for key, value in state.items():
        for path, source in _big_parts([key], value, _SOURCE_DEPTH if size > _LARGE else 0):
            sources.setdefault(type(source), []).append((path, source))
    return _shared(tree, {list: [], dict: [], **sources}, _DEPTH) if sources else tree


def _big_parts(path: list[str | int], tree: Tree, room: int) -> list[_Source]:
    """`tree` and its fields, outermost first. Of a list's many items, only the last is tried."""
    parts: Iterable[tuple[Any, Tree]] = ()
    if type(tree) is dict and path == [INPUT]:
        parts, room = tree.items(), room + 1  # its values count as the state's own
    elif room and type(tree) is dict and len(tree) <= _FIELDS:
        parts = tree.items()
    elif room and type(tree) is list and tree[:1] in ([MODEL], [OBJECT]):
        parts = [(2, tree[2])]
    elif room and type(tree) is list and tree:
        parts = [(len(tree) - 1, tree[-1])]
    inner = [found for key, part in parts for found in _big_parts([*path, key], part, room - 1)]
    return [(path, tree), *inner] if inner or _is_big(tree) else []


def _is_big(tree: Tree) -> bool:
    if type(tree) in (str, bytes):
        return len(tree) >= _WORTHWHILE
    return type(tree) in (list, dict) and (len(tree) >= _LONG or len(pack(tree)) >= _WORTHWHILE)


def _shared(tree: Tree, sources: dict[type, list[_Source]], room: int) -> Tree:
    kind = type(tree)
    for path, source in sources.get(kind, ()):
        # Far longer sources are skipped, so that the work follows the size of `tree`.
        if 4 * len(tree) >= len(source) and _resembles(tree, source):
            delta = diff(source, tree)
            if 2 * len(pack(delta)) + _HEAD < len(pack(tree)):
                return [REF, path, delta]
    # Most parts are scalars or empty, and are passed over without a call.
    if room and kind is list:
        return [_shared(v, sources, room - 1) if type(v) in sources and v else v for v in tree]
    if room and kind is dict:
        return {
            key: _shared(v, sources, room - 1) if type(v) in sources and v else v
            for key, v in tree.items()
        }
    return tree


def _resembles(tree: Any, source: Any) -> bool:
    if type(tree) is dict:
        return next(iter(source)) in tree or next(reversed(source)) in tree
    if type(tree) is not list:
        return bool(tree[:_HEAD] == source[:_HEAD] or tree[-_HEAD:] == source[-_HEAD:])
    if is_tagged(source) and tree[:2] == source[:2]:
        return True
    return any(source[n] in tree for n in {0, len(source) // 2, -1})


def expand(tree: Tree, state: Document, room: int = _DEPTH) -> Tree:
    if type(tree) is dict:
        return {k: expand(item, state, room - 1) for k, item in tree.items()} if room else tree
    if type(tree) is not list:
        return tree
    if tree and tree[0] == REF:
        source: Tree = state
        for key in tree[1]:
            source = source[key]
        return patch(source, tree[2])
    return [expand(item, state, room - 1) for item in tree] if room else tree
