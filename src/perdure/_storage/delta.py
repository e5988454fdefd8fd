"""Structural differences between trees.

A delta is None for no change, or a list that starts with its kind:

    [SET, tree]
    [DICT, {key: delta}, removed keys, order of the keys if it is not the natural one]
    [LIST, *parts]      each [COPY, start, count], [INSERT, items] or [EDIT, index, delta]
    [SPLICE, length of the kept prefix, new middle, length of the kept suffix]

A delta uses each part of the old tree at most once, so no result outgrows the two together.
"""

from bisect import bisect_left
from itertools import pairwise
from typing import Any

from perdure._storage.codec.trees import Tree, pack, same

Delta = list[Any] | None

SET, DICT, LIST, SPLICE = range(4)
COPY, INSERT, EDIT = range(3)

_SHORT = 48  # bytes below which saying what changed is no shorter than saying the value
_TRIES = 8  # equal items to consider as the origin of one that moved
_DEPTH = 32  # below it a part is replaced whole, so that no delta is much deeper than its tree


def diff(old: Tree, new: Tree, room: int = _DEPTH) -> Delta:
    if same(old, new):
        return None
    kind, delta = type(new), None
    if kind is type(old) and old and new and room:
        if kind is dict:
            delta = _diff_dict(old, new, room - 1)
        elif kind is list:
            delta = _diff_list(old, new, room - 1)
        elif (kind is str or kind is bytes) and len(new) > _SHORT:
            delta = _diff_text(old, new)
    return delta if delta and len(pack(delta)) < len(pack(new)) else [SET, new]


def _diff_dict(old: dict[str, Tree], new: dict[str, Tree], room: int) -> Delta:
    changes = {}
    for key, tree in new.items():
        if change := diff(old[key], tree, room) if key in old else [SET, tree]:
            changes[key] = change
    removed = [key for key in old if key not in new]
    natural = [key for key in old if key in new] + [key for key in new if key not in old]
    return [
        DICT,
        changes,
        removed,
        None if natural == list(new) else _diff_list(natural, list(new), 0),
    ]


def _diff_list(old: list[Tree], new: list[Tree], room: int) -> list[Any]:
    olds: list[bytes | None] = [*map(pack, old), None]  # None once it is used, and at the end
    news = list(map(pack, new))
    places: dict[bytes | None, list[int]] = {}
    for index in reversed(range(len(old))):
        places.setdefault(olds[index], []).append(index)
    survivors = {*news, None}
    parts: list[Any] = [LIST]
    at = 0  # the old item that would come next if nothing had changed
    for index, item in enumerate(news):
        if olds[at] != item and item in places:
            at = _moved(olds, places[item], news[index : index + 2], at)
        if olds[at] == item:
            _copy(parts, at)
        elif olds[at] not in survivors:
            _replace(parts, at, diff(old[at], new[index], room))
        else:
            _insert(parts, new[index])
            continue
        olds[at] = None
        at += 1
    return parts


def _moved(olds: list[bytes | None], places: list[int], pair: list[bytes], at: int) -> int:
    """Where the first of `pair` came from, or else `at`. `places` has its old ones, last first."""
    while places and olds[places[-1]] is None:
        places.pop()
    for place in places[: -_TRIES - 1 : -1]:
        if olds[place : place + 2] == (pair if len(pair) == 2 else [*pair, None]):
            return place
    # A short item matches by chance, unless its neighbour moved with it.
    return places[-1] if places and len(pair[0]) > _SHORT else at


def _copy(parts: list[Any], index: int) -> None:
    last = parts[-1]
    if len(parts) > 1 and last[0] == COPY and last[1] + last[2] == index:
        last[2] += 1
    else:
        parts.append([COPY, index, 1])


def _insert(parts: list[Any], item: Tree) -> None:
    if len(parts) > 1 and parts[-1][0] == INSERT:
        parts[-1][1].append(item)
    else:
        parts.append([INSERT, [item]])


def _replace(parts: list[Any], index: int, delta: Delta) -> None:
    assert delta is not None
    if delta[0] == SET:
        _insert(parts, delta[1])
    else:
        parts.append([EDIT, index, delta])


def _diff_text(old: Any, new: Any) -> Delta:
    most = min(len(old), len(new))
    prefix = most
    if old[:most] != new[:most]:
        prefix = bisect_left(range(most), True, key=lambda n: old[: n + 1] != new[: n + 1])
    suffix = bisect_left(range(most - prefix), True, key=lambda n: old[-n - 1 :] != new[-n - 1 :])
    return [SPLICE, prefix, new[prefix : len(new) - suffix], suffix]


def appended(kept: int, items: list[Tree]) -> Delta:
    """The delta of a list that had `kept` items, and has gained `items`."""
    return [LIST, [COPY, 0, kept], [INSERT, items]]


def patch(old: Tree, delta: Delta, own: dict[int, Tree] | None = None) -> Tree:
    """`own` gathers, by id, the lists that a series of patches has made and nobody else has seen.

    Those grow in place, or a long series of small additions would take quadratic time.
    """
    if delta is None:
        return old
    kind = delta[0]
    if kind == SET:
        return delta[1]
    if kind == SPLICE:
        _, prefix, middle, suffix = delta
        if min(prefix, suffix) < 0 or prefix + suffix > len(old):
            raise ValueError("a delta keeps more text than there was")
        return old[:prefix] + middle + old[len(old) - suffix :]
    if kind == DICT:
        _, changes, removed, order = delta
        new = dict(old)
        for key in removed:
            del new[key]
        for key, change in changes.items():
            new[key] = patch(old.get(key), change, own)
        return new if order is None else {key: new[key] for key in patch(list(new), order)}
    if kind != LIST or type(old) is not list:
        raise ValueError("a delta does not fit the value that it changes")
    if own is not None and len(delta) == 3 and delta == appended(len(old), delta[2][1]):
        if id(old) not in own:
            old = old.copy()
            own[id(old)] = old
        old += list.copy(delta[2][1])
        return old
    _check_uses(delta, len(old))
    items: list[Tree] = []
    for part in delta[1:]:
        if part[0] == COPY:
            items += old[part[1] : part[1] + part[2]]
        elif part[0] == INSERT:
            items += list.copy(part[1])  # which refuses text, where `+=` would add its letters
        else:
            items.append(patch(old[part[1]], part[2]))
    return items


def _check_uses(delta: list[Any], length: int) -> None:
    spans = [(p[1], p[1] + (p[2] if p[0] == COPY else 1)) for p in delta[1:] if p[0] != INSERT]
    edges = [0, *(edge for span in sorted(spans) for edge in span), length]
    if any(left > right for left, right in pairwise(edges)):
        raise ValueError("a delta uses an item twice, or one that is not there")
