"""Makes new copies of a long list of models, several times faster than thawing it again.

A template holds thawed items that nobody else ever sees, taken apart into their containers. A
copy of them all, and its watch, then take a few passes in C.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import chain, filterfalse
from operator import is_, setitem
from typing import Any

from perdure._storage.codec.copying import MODEL_SLOTS, is_immutable, is_plain_model
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import Tree
from perdure._storage.codec.watch import Watch

_CONTAINERS = (dict, list)


class Template:
    def __init__(self) -> None:
        self._trees: list[Tree] = []  # of the items so far
        self._others: list[int] = []  # the places of those that do not come apart
        # For each of the rest: its class, and its `MODEL_SLOTS`.
        self._kinds: list[type] = []
        self._slots: tuple[list[Any], ...] = ([], [], [], [])
        # For each container in their fields: what holds it, and under which key. A holder is the
        # number of a model or, counting down from -1, of another container.
        self._inner: list[Any] = []
        self._holders: list[int] = []
        self._keys: list[Any] = []

    def starts(self, trees: list[Tree]) -> bool:
        return len(trees) >= len(self._trees) and all(map(is_, self._trees, trees))

    def copy(self, trees: list[Tree], thawer: Thawer) -> tuple[list[Any], Watch]:
        """New values of `trees`, which this template `starts`, and a watch on them."""
        for tree in trees[len(self._trees) :]:
            self._add(tree, thawer.thaw(tree))
        items, watch = self._models()
        for place in self._others:
            items.insert(place, thawer.thaw(trees[place]))
            thawer.freezer().freeze(items[place], watch)
        return items, watch

    def _models(self) -> tuple[list[Any], Watch]:
        if not self._kinds:  # their class may be absent, and pydantic too
            return [], Watch()
        from pydantic import BaseModel

        models: list[Any] = list(map(object.__new__, self._kinds))
        fields, given, extras, privates = slots = list(map(_copies, self._slots))
        for name, values in zip(MODEL_SLOTS, slots, strict=True):
            _run(map(vars(BaseModel)[name].__set__, models, values))
        inner = _copies(self._inner)
        holders = fields + inner[::-1]
        _run(map(setitem, [holders[number] for number in self._holders], self._keys, inner))
        inner += [one for one in (*extras, *privates) if one is not None]
        return models, _watch(models, fields, given, inner)

    def _add(self, tree: Tree, item: Any) -> None:
        if _comes_apart(item):
            self._add_inner(item.__dict__, len(self._kinds))
            self._kinds.append(type(item))
            for name, values in zip(MODEL_SLOTS, self._slots, strict=True):
                values.append(getattr(item, name))
        else:
            self._others.append(len(self._trees))
        self._trees.append(tree)

    def _add_inner(self, holder: Any, number: int) -> None:
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            if type(value) in _CONTAINERS:
                self._inner.append(value)
                self._holders.append(number)
                self._keys.append(key)
                self._add_inner(value, -len(self._inner))


def _copies(containers: list[Any]) -> list[Any]:
    return [None if one is None else one.copy() for one in containers]


def _run(calls: Iterable[Any]) -> None:
    deque(calls, maxlen=0)


def _watch(models: list[Any], fields: list[Any], given: list[Any], inner: list[Any]) -> Watch:
    """On all that the freezer would have shown it."""
    watch, filled = Watch(), list(filter(None, inner))
    watch.empties = list(filterfalse(None, inner))
    watch.sized = fields + given + filled
    watch.sizes = list(map(len, watch.sized))
    dicts = fields + [one for one in filled if type(one) is dict]
    watch.containers = [*filled, *map(dict.values, dicts)]
    watch.items = list(chain.from_iterable(watch.containers))
    watch.owners, watch.names, watch.attributes = models.copy(), ["__dict__"] * len(models), fields
    return watch


def _comes_apart(item: Any) -> bool:
    """Whether it is a model in which nothing can change but the dicts and lists in its fields."""
    if not is_plain_model(type(item)):
        return False
    rest = [*(item.__pydantic_extra__ or {}).values(), *(item.__pydantic_private__ or {}).values()]
    return all(map(is_immutable, rest)) and _is_plain(item.__dict__)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(is_immutable, value)) and all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if type(value) is list else is_immutable(value)
