"""How two values differ, once they are JSON data."""

from __future__ import annotations

import json
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq
from typing import Any

from perdure._threads.data import TYPE
from perdure._threads.inspection import Data

Path = list[str | int]

_EXACT = 250_000  # pairs of items, up to which all are compared


def changes_in(path: Path, old: Any, new: Any) -> Iterator[Data]:
    if type(old) is type(new) is dict and old.get(TYPE) == new.get(TYPE):
        for key in {**old, **new}:
            if key not in new:
                yield {"path": [*path, key], "change": "removed", "before": old[key]}
            elif key not in old:
                yield {"path": [*path, key], "change": "added", "after": new[key]}
            else:
                yield from changes_in([*path, key], old[key], new[key])
    elif type(old) is type(new) is list:
        yield from _in_list(path, old, new)
    elif json.dumps(old) != json.dumps(new):  # unlike `!=`, it tells 1 from 1.0 and true
        yield {"path": path, "change": "changed", "before": old, "after": new}


def dotted(path: Path) -> str:
    """As in `messages[2].content`."""
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(steps).removeprefix(".")


def _in_list(path: Path, old: list[Any], new: list[Any]) -> Iterator[Data]:
    """A removed item has its old index, and any other its new one."""
    olds, news = ([json.dumps(item, sort_keys=True) for item in items] for items in (old, new))
    for kind, start, end, new_start, new_end in _opcodes(olds, news):
        if kind != "equal" and end - start == new_end - new_start:
            for n in range(end - start):
                yield from changes_in([*path, new_start + n], old[start + n], new[new_start + n])
        elif kind != "equal":
            for n in range(start, end):
                yield {"path": [*path, n], "change": "removed", "before": old[n]}
            for n in range(new_start, new_end):
                yield {"path": [*path, n], "change": "added", "after": new[n]}


def _opcodes(old: list[str], new: list[str]) -> Iterator[tuple[str, int, int, int, int]]:
    """To be quick on long lists, difflib ignores items that recur. So it gets only what differs."""
    head = _alike(old, new)
    tail = _alike(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    matcher = SequenceMatcher(None, old, new, autojunk=len(old) * len(new) > _EXACT)
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        yield kind, head + start, head + end, head + new_start, head + new_end


def _alike(first: list[str], second: list[str]) -> int:
    """How many items they begin with in common."""
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))
