"""Whether long lists hold the very same objects, at the speed of comparing memory.

`==` is as fast but takes 1 for True, and `map(is_, ...)` is exact but ten times slower.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from operator import is_
from typing import Any

_SHORT = 200  # items


def agree(one: list[Any], other: list[Any]) -> bool:
    """Whether the longer begins with the very objects of the shorter, which others may change."""
    count = min(len(one), len(other))
    return all(map(is_, one, other)) if count <= _SHORT else identical(one[:count], other[:count])


def identical(one: list[Any], other: list[Any]) -> bool:
    """Only for lists that no other thread can reach, since a list that grows moves in memory."""
    if len(one) != len(other):
        return False
    if len(one) <= _SHORT or (pointers := _pointer_reader()) is None:
        return all(map(is_, one, other))
    return pointers(one) == pointers(other)


@cache
def _pointer_reader() -> Callable[[list[Any]], bytes] | None:
    """None unless a list is what CPython declares: a header, its array, and that array's room."""
    try:
        from ctypes import c_size_t, sizeof, string_at
    except ImportError:
        return None
    word, sample = sizeof(c_size_t), [None, True]
    array_at = list.__basicsize__ - 2 * word

    def pointers(items: list[Any]) -> bytes:
        return string_at(c_size_t.from_address(id(items) + array_at).value, len(items) * word)

    if c_size_t.from_address(id(sample) + array_at - word).value != len(sample):
        return None
    return pointers if list(memoryview(pointers(sample)).cast("P")) == [*map(id, sample)] else None
