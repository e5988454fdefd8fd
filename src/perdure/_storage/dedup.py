"""Stores the copies of the state that turn up outside it as references to it.

A node that returns the whole state, a Send that carries it, a subgraph's input, and a client
that sends the full history every turn would each store the state again at every step. `share`
replaces any part of a tree that resembles a value of a stored state with [REF, path, delta].
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from perdure._storage.blobs import within_one_record
from perdure._storage.codec.trees import MODEL, OBJECT, REF, Tree, pack
from perdure._storage.delta import diff, patch

Document = dict[str, Tree]  # a checkpoint's values by key, and the entries below

INPUT = "\x00input"
GAPS = "\x00gaps"
SENT = "\x00sent"  # see recorded_calls.py

WORTHWHILE = 400  # bytes
_LARGE = 4096  # bytes from which a tree is looked for inside the state's values too
_FEW = 4  # writes and targets, which may be packed together
_LONG = 16  # items
_HEAD = 64  # characters
_DEPTH = 12
_SOURCE_DEPTH = 3
_FIELDS = 32  # a dict with more keys is a collection, not a record

_Part = tuple[list[str | int], Tree]


class _Source(NamedTuple):
    path: list[str | int]
    tree: Tree
    marks: list[Tree]  # whatever resembles it holds one of these
    packed_marks: list[bytes]


Found = dict[bool, list[_Source]]  # in one state, with and without the inner parts of its values


def share(tree: Tree, state: Document | None, found: Found | None = None) -> Tree:
    if not state or len(packed := pack(tree)) < WORTHWHILE:
        return tree
    sources = _sources(state, len(packed) > _LARGE, {} if found is None else found)
    return _shared_if_like(tree, packed, sources, _DEPTH)


def share_record(record: dict[str, Tree], state: Document, found: Found) -> Tree:
    if len(record.get("writes", ())) + len(record.get("goto", ())) <= _FEW:
        return share(record, state, found)
    lists = record.keys() & {"writes", "goto"}
    return {
        name: _share_each(part, state, found, _DEPTH - 1) if name in lists else part
        for name, part in record.items()
    }


def share_sends(sends: list[Tree], state: Document, found: Found) -> Tree:
    if len(sends) <= _FEW:
        return share(sends, state, found)
    return _share_each(sends, state, found, _DEPTH)


def _share_each(trees: list[Tree], state: Document, found: Found, room: int) -> list[Tree]:
    """One at a time, since they are too large to pack together if each carries the state."""

    def shared(tree: Tree) -> Tree:
        if len(packed := pack(tree)) < WORTHWHILE:
            return tree
        return _shared_if_like(tree, packed, _sources(state, True, found), room - 1)

    return within_one_record(map(shared, trees))


def _sources(state: Document, inner_too: bool, found: Found) -> list[_Source]:
    if (sources := found.get(inner_too)) is None:
        sources, room = [], _SOURCE_DEPTH if inner_too else 0
        for key, value in state.items():
            for path, part in _big_parts([key], value, room) if value and key != SENT else ():
                marks = _marks(part)
                sources.append(_Source(path, part, marks, list(map(_bytes_of, marks))))
        found[inner_too] = sources
    return sources


def _shared_if_like(tree: Tree, packed: bytes, sources: list[_Source], room: int) -> Tree:
    """A search of the bytes spares most trees the walk."""
    likely: dict[type, list[_Source]] = {}
    for source in sources:
        if any(map(packed.__contains__, source.packed_marks)):
            likely.setdefault(type(source.tree), []).append(source)
    return _shared(tree, {list: [], dict: [], **likely}, room) if likely else tree


def _big_parts(path: list[str | int], tree: Tree, room: int) -> list[_Part]:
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
        return len(tree) >= WORTHWHILE
    return type(tree) in (list, dict) and (len(tree) >= _LONG or len(pack(tree)) >= WORTHWHILE)


def _shared(tree: Tree, sources: dict[type, list[_Source]], room: int) -> Tree:
    kind = type(tree)
    for path, source, marks, _ in sources.get(kind, ()):
        # Far longer sources are skipped, so that the work follows the size of `tree`.
        if 4 * len(tree) >= len(source) and _resembles(tree, marks):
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


def _marks(source: Any) -> list[Tree]:
    """Its two ends, and the middle of a list or the class of an object."""
    if type(source) is dict:
        return [next(iter(source)), next(reversed(source))]
    if type(source) is not list:
        return [source[:_HEAD], source[-_HEAD:]]
    if source[0] in (MODEL, OBJECT):
        return [source[1]]
    return [source[n] for n in {0, len(source) // 2, len(source) - 1}]


def _bytes_of(mark: Tree) -> bytes:
    return mark.encode() if type(mark) is str else mark if type(mark) is bytes else pack(mark)


def _resembles(tree: Any, marks: list[Tree]) -> bool:
    if type(tree) is dict or type(tree) is list:
        return any(map(tree.__contains__, marks))
    return bool(tree[:_HEAD] == marks[0] or tree[-_HEAD:] == marks[1])


def expand(tree: Tree, state: Document, room: int = _DEPTH) -> Tree:
    if type(tree) is dict:
        return {k: expand(item, state, room - 1) for k, item in tree.items()} if room else tree
    if type(tree) is not list:
        return tree
    if tree and tree[0] == REF:
        return patch(_referred(tree, state), tree[2])
    return [expand(item, state, room - 1) for item in tree] if room else tree


def referred(tree: Tree, state: Document, room: int = _DEPTH) -> list[Tree]:
    """The part of `state` that each of `tree`'s references names."""
    if type(tree) is list and tree and tree[0] == REF:
        return [_referred(tree, state)]
    if not room or type(tree) not in (list, dict):
        return []
    parts = tree.values() if type(tree) is dict else tree
    return [found for part in parts for found in referred(part, state, room - 1)]


def _referred(reference: Tree, state: Document) -> Tree:
    source: Tree = state
    for key in reference[1]:
        source = source[key]
    return source
