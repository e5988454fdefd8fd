"""Makes new copies of a long list of models, several times faster than thawing it again.

A template holds thawed items that nobody else ever sees, taken apart into their containers. A
copy of them all, and its watch, then take a few passes in C.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from operator import call, is_, setitem
from typing import Any

from perdure._storage.codec.copying import MODEL_SLOTS, is_immutable, is_plain_model
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import Tree
from perdure._storage.codec.watch import Watch

_NONE = 0  # the number of the part that is None


class Template:
    """Parts are known by their number, which is their place in `_originals` and in each copy."""

    def __init__(self) -> None:
        self._trees: list[Tree] = []  # of the items so far
        self._items: list[int] = []
        self._others: list[int] = []  # the places of the items that cannot be taken apart
        self._originals: list[Any] = [None]
        self._makers: list[Callable[[Any], Any]] = [lambda _: None]
        # What puts the parts together: setter(owner, key, part).
        self._setters: list[Callable[[Any, Any, Any], None]] = []
        self._owners: list[int] = []
        self._keys: list[Any] = []
        self._parts: list[int] = []
        # What a watch looks at, as the freezer would have shown it.
        self._empty: list[int] = []
        self._sized: list[int] = []
        self._iterated: list[int] = []
        self._valued: list[int] = []
        self._models: list[int] = []
        self._fields: list[int] = []

    def starts(self, trees: list[Tree]) -> bool:
        return len(trees) >= len(self._trees) and all(map(is_, self._trees, trees))

    def copy(self, trees: list[Tree], thawer: Thawer) -> tuple[list[Any], Watch]:
        """New values of `trees`, which this template `starts`, and a watch on them."""
        for tree in trees[len(self._trees) :]:
            self._add(tree, thawer.thaw(tree))
        part = list(map(call, self._makers, self._originals)).__getitem__
        owners, parts = map(part, self._owners), map(part, self._parts)
        deque(map(call, self._setters, owners, self._keys, parts), maxlen=0)
        items, watch = list(map(part, self._items)), self._watch(part)
        for place in self._others:
            items[place] = thawer.thaw(trees[place])
            thawer.freezer().freeze(items[place], watch)
        return items, watch

    def _watch(self, part: Callable[[int], Any]) -> Watch:
        def each(numbers: list[int]) -> Iterator[Any]:
            return map(part, numbers)

        watch = Watch()
        watch.empties += each(self._empty)
        watch.sized += each(self._sized)
        watch.sizes += map(len, watch.sized)
        watch.containers += each(self._iterated)
        watch.containers += map(dict.values, each(self._valued))
        watch.items += chain.from_iterable(watch.containers)
        watch.owners += each(self._models)
        watch.names += ["__dict__"] * len(self._models)
        watch.attributes += each(self._fields)
        return watch

    def _add(self, tree: Tree, item: Any) -> None:
        if is_plain_model(type(item)) and _comes_apart(item):
            self._items.append(self._part(item))
        else:
            self._others.append(len(self._items))
            self._items.append(_NONE)
        self._trees.append(tree)

    def _part(self, value: Any) -> int:
        if value is None:
            return _NONE
        if type(value) not in (dict, list):
            return self._model(value)
        number = self._container(value)
        if not value:
            self._empty.append(number)
            return number
        self._sized.append(number)
        self._iterated.append(number)
        if type(value) is dict:
            self._valued.append(number)
        return number

    def _model(self, model: Any) -> int:
        number = self._new(object.__new__, type(model))
        fields = self._container(model.__dict__)
        given = self._new(set.copy, model.__pydantic_fields_set__)
        rest = self._part(model.__pydantic_extra__), self._part(model.__pydantic_private__)
        for name, part in zip(MODEL_SLOTS, (fields, given, *rest), strict=True):
            self._link(object.__setattr__, number, name, part)
        self._models.append(number)
        self._fields.append(fields)
        self._valued.append(fields)
        self._sized += (fields, given)
        return number

    def _container(self, value: Any) -> int:
        number = self._new(type(value).copy, value)
        for key, item in value.items() if type(value) is dict else enumerate(value):
            if not is_immutable(item):
                self._link(setitem, number, key, self._part(item))
        return number

    def _new(self, make: Callable[[Any], Any], original: Any) -> int:
        self._makers.append(make)
        self._originals.append(original)
        return len(self._originals) - 1

    def _link(self, setter: Any, owner: int, key: Any, part: int) -> None:
        self._setters.append(setter)
        self._owners.append(owner)
        self._keys.append(key)
        self._parts.append(part)


def _comes_apart(value: Any) -> bool:
    """Whether all that can change in `value` is dicts, lists and models."""
    kind = type(value)
    if kind is dict:
        return all(map(is_immutable, value)) and all(map(_comes_apart, value.values()))
    if kind is list:
        return all(map(_comes_apart, value))
    if is_immutable(value):
        return True
    return is_plain_model(kind) and all(
        map(_comes_apart, (value.__dict__, value.__pydantic_extra__, value.__pydantic_private__))
    )
