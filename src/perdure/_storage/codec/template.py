"""Makes new copies of a list's items, several times faster than thawing them again.

A template holds thawed items that nobody else ever sees, taken apart into their models and
containers. A copy of them all then takes a few passes in C.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from operator import call, setitem
from typing import Any, NamedTuple

from perdure._model.constants import SCALARS
from perdure._storage.codec.copying import MODEL_SLOTS, is_immutable, is_plain_model
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import Tree

_CONTAINERS = frozenset({dict, list})


class Copy(NamedTuple):
    """Some items, and all their parts that can change. No part is in two places."""

    items: list[Any]  # None for one that does not come apart
    models: list[Any]
    fields: list[dict[str, Any]]  # of each model
    given: list[set[str]]  # the names of each model's fields that were set
    containers: list[Any]  # all other dicts and lists


class Template:
    """A part has a number: models count up from 1, containers down from -1, and 0 is None."""

    def __init__(self) -> None:
        self._items: list[int] = []
        self._kinds: list[type] = []
        self._fields: list[dict[str, Any]] = []
        self._given: list[set[str]] = []
        self._extras: list[int] = []
        self._privates: list[int] = []
        self._copiers: list[Callable[[], Any]] = []  # of each container
        # For each part that is in fields or a container: in which, and under what key.
        self._inner: list[int] = []
        self._holders: list[int] = []
        self._keys: list[Any] = []
        self._counts = [(0, 0, 0)]  # of models, containers and inner parts, in so many items

    def copy(self, trees: list[Tree], thawer: Thawer) -> Copy:
        """New values of `trees`, which are this template's as far as both go."""
        for item in map(thawer.thaw, trees[len(self._items) :]):
            self._items.append(self._add(item) if _comes_apart(item) else 0)
            self._counts.append((len(self._kinds), len(self._copiers), len(self._inner)))
        model_count, container_count, inner_count = self._counts[len(trees)]
        models: list[Any] = list(map(object.__new__, self._kinds[:model_count]))
        fields = list(map(dict.copy, self._fields[:model_count]))
        given = list(map(set.copy, self._given[:model_count]))
        containers = list(map(call, self._copiers[:container_count]))
        part, holder = _by_number(models, containers), _by_number(fields, containers)
        _run(
            map(
                setitem,
                map(holder, self._holders[:inner_count]),
                self._keys,
                map(part, self._inner),
            )
        )
        if models:  # without any, pydantic may be absent
            slots: Any = fields, given, map(part, self._extras), map(part, self._privates)
            for set_slot, values in zip(_slot_setters(), slots, strict=True):
                _run(map(set_slot, models, values))
        return Copy(list(map(part, self._items[: len(trees)])), models, fields, given, containers)

    def _add(self, part: Any) -> int:
        if part is None:
            return 0
        if type(part) in _CONTAINERS:
            self._copiers.append(part.copy)
            return self._add_inner(part, -len(self._copiers)) if part else -len(self._copiers)
        extra, private = self._add(part.__pydantic_extra__), self._add(part.__pydantic_private__)
        self._kinds.append(type(part))
        self._fields.append(part.__dict__)
        self._given.append(part.__pydantic_fields_set__)
        self._extras.append(extra)
        self._privates.append(private)
        return self._add_inner(part.__dict__, len(self._kinds))

    def _add_inner(self, holder: Any, number: int) -> int:
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            if type(value) in _CONTAINERS or not (type(value) in SCALARS or is_immutable(value)):
                self._inner.append(self._add(value))
                self._holders.append(number)
                self._keys.append(key)
        return number


def _by_number(up: list[Any], down: list[Any]) -> Callable[[int], Any]:
    return [None, *up, *reversed(down)].__getitem__


def _run(calls: Iterable[Any]) -> None:
    deque(calls, maxlen=0)


@cache
def _slot_setters() -> list[Callable[[Any, Any], None]]:
    from pydantic import BaseModel

    return [vars(BaseModel)[name].__set__ for name in MODEL_SLOTS]


def _comes_apart(value: Any) -> bool:
    """Whether it is a dict, a list or a model, in which nothing can change but more of those."""
    if (kind := type(value)) is dict:
        if value and not SCALARS.issuperset(map(type, value)):
            return False
        value = value.values()
    elif kind is not list:
        if not is_plain_model(kind):
            return False
        value = value.__dict__, value.__pydantic_extra__, value.__pydantic_private__
    for inner in value:
        if type(inner) not in SCALARS and not (_comes_apart(inner) or is_immutable(inner)):
            return False
    return True
