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
from perdure._storage.codec.trees import MODEL, Tree, is_list
from perdure._storage.codec.watch import Watch

_CONTAINERS = (dict, list)
_LONG = 32  # items


def is_worth_one(tree: Tree) -> bool:
    """Whether `tree` is a long list of models, by its first item."""
    return is_list(tree) and len(tree) >= _LONG and type(tree[0]) is list and tree[0][:1] == [MODEL]


class Series:
    """Thaws the checkpoints of a history, whose long lists mostly begin with the same trees."""

    def __init__(self, thawer: Thawer) -> None:
        self._thawer = thawer
        self._last: dict[str, tuple[list[Tree], Template]] = {}

    def thaw(self, key: str, tree: Tree) -> Any:
        if is_worth_one(tree):
            last, template = self._last.get(key, (None, None))
            if last and template and all(map(is_, last, tree)):
                self._last[key] = max(last, tree, key=len), template
                return template.copy(tree, self._thawer)
            self._last[key] = tree, Template()  # filled only if a second list can use it
        return self._thawer.thaw(tree)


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
        self._counts = [(0, 0, 0)]  # of others, models and containers, in the first so many items

    def starts(self, trees: list[Tree]) -> bool:
        return len(trees) >= len(self._trees) and all(map(is_, self._trees, trees))

    def copy(self, trees: list[Tree], thawer: Thawer, watch: Watch | None = None) -> list[Any]:
        """New values of `trees`, which are this template's as far as both go."""
        for tree in trees[len(self._trees) :]:
            self._add(tree, thawer.thaw(tree))
        others, models, inner = self._counts[len(trees)]
        # Without any, their class may be absent, and pydantic too.
        items = self._models(models, inner, watch) if models else []
        for place in self._others[:others]:
            items.insert(place, thawer.thaw(trees[place]))
            if watch is not None:
                thawer.freezer().freeze(items[place], watch)
        return items

    def _models(self, count: int, inner_count: int, watch: Watch | None) -> list[Any]:
        from pydantic import BaseModel

        models: list[Any] = list(map(object.__new__, self._kinds[:count]))
        fields, given, extras, privates = slots = [_copies(one[:count]) for one in self._slots]
        for name, values in zip(MODEL_SLOTS, slots, strict=True):
            _run(map(vars(BaseModel)[name].__set__, models, values))
        inner = _copies(self._inner[:inner_count])
        holders = fields + inner[::-1]
        _run(map(setitem, map(holders.__getitem__, self._holders), self._keys, inner))
        if watch is not None:
            inner += [one for one in (*extras, *privates) if one is not None]
            _fill(watch, models, fields, given, inner)
        return models

    def _add(self, tree: Tree, item: Any) -> None:
        if _comes_apart(item):
            self._add_inner(item.__dict__, len(self._kinds))
            self._kinds.append(type(item))
            for name, values in zip(MODEL_SLOTS, self._slots, strict=True):
                values.append(getattr(item, name))
        else:
            self._others.append(len(self._trees))
        self._trees.append(tree)
        self._counts.append((len(self._others), len(self._kinds), len(self._inner)))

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


def _fill(
    watch: Watch, models: list[Any], fields: list[Any], given: list[Any], inner: list[Any]
) -> None:
    """Show a new watch all that the freezer would have."""
    filled = list(filter(None, inner))
    watch.empties = list(filterfalse(None, inner))
    watch.sized = fields + given + filled
    watch.sizes = list(map(len, watch.sized))
    dicts = fields + [one for one in filled if type(one) is dict]
    watch.containers = [*filled, *map(dict.values, dicts)]
    watch.items = list(chain.from_iterable(watch.containers))
    watch.owners, watch.names, watch.attributes = models.copy(), ["__dict__"] * len(models), fields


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
