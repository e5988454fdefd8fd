"""Objects that are handed out, and may be handed out again once it is proven that nobody can tell.

The proof has two halves. No part that can change has a reference, strong or weak, beyond those
that the loan accounts for. And each still holds the very objects that it was made with.

Both take a few passes in C, which mostly wait for memory.
"""

from __future__ import annotations

import sys
from gc import get_referents
from itertools import chain, filterfalse, repeat
from typing import Any
from weakref import getweakrefcount

from perdure._storage.codec.identities import identical
from perdure._storage.codec.template import Copy

# Without the GIL no count is certain, and a version that is not tested may count in another way.
CAN_PROVE = sys.version_info < (3, 15) and getattr(sys, "_is_gil_enabled", lambda: True)()

# A part is in `_parts`, in `_contents`, and in another part or in `items`. Counting adds its own.
_REFERENCES = 2 + sum(map(sys.getrefcount, [object()]))
_FENCE = (object(),)  # between containers, or an item could move to the next one unseen
_PART_BYTES = 150


class Loan:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self._parts: list[Any] = []
        # Some of the parts once more, by how they are looked at.
        self._models: list[Any] = []
        self._fields: list[dict[str, Any]] = []
        self._given: list[set[str]] = []
        self._empty: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._holders: list[Any] = [self.items]
        self._listed = 0  # how many references those six lists have to parts
        # What the parts held when they were made.
        self._contents: list[Any] = []
        self._names: list[str] = []
        self._given_sizes: list[int] = []

    def add(self, copy: Copy) -> None:
        """Only while nobody else can reach any part."""
        items, models, fields, given, containers = copy
        filled = list(filter(None, containers))
        dicts = list(filter(dict.__instancecheck__, filled))
        self.items += items
        self._parts += models + fields + given + containers
        self._models += models
        self._fields += fields
        self._given += given
        self._empty += filterfalse(None, containers)
        self._dicts += dicts
        # A model has a fixed number of slots, so it is a fence too.
        self._holders += chain.from_iterable(zip(models, fields, strict=True))
        self._holders += chain.from_iterable(zip(repeat(_FENCE), filled))
        self._holders.append(_FENCE)
        self._listed += 5 * len(models) + len(containers) + len(dicts)
        self._contents, self._names = self._contents_now(), self._names_now()
        self._given_sizes += map(len, given)

    @property
    def size(self) -> int:
        """Roughly, in bytes. Text is not counted, since the trees hold the same objects."""
        return _PART_BYTES * len(self._parts) + 16 * len(self._contents)

    def is_unedited(self) -> bool:
        """As exact as a `Watch`: the names of a model's fields are only counted."""
        _fetch(self._contents)
        return (
            not any(self._empty)
            and list(map(len, self._given)) == self._given_sizes
            and identical(self._contents_now(), self._contents)
        )

    def is_as_new(self) -> bool:
        """Ask `is_unheld` first. Then nobody can edit what this has looked at."""
        return self.is_unedited() and identical(self._names_now(), self._names)

    def is_unheld(self) -> bool:
        first = next(map(sys.getrefcount, self._parts), 0)
        if not CAN_PROVE or first > _REFERENCES + 2:  # no part is listed more than twice
            return False
        _fetch(self._parts)
        strong = map(sys.getrefcount, self._parts)
        weak = map(getweakrefcount, chain(self._models, self._given))
        # In one call of C, so that no other thread can pass a reference from one part to another.
        return sum(chain(strong, weak)) == _REFERENCES * len(self._parts) + self._listed

    def _contents_now(self) -> list[Any]:
        contents = get_referents(*self._holders)
        contents += chain.from_iterable(self._dicts)  # the collector passes over keys that are text
        return contents

    def _names_now(self) -> list[str]:
        names = get_referents(*self._given)
        names += chain.from_iterable(self._fields)
        return names


def _fetch(objects: list[Any]) -> None:
    """Into the processor's cache. A copy waits for many of them at once, and `map` for each."""
    objects.copy()
