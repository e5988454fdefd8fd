"""Metadata as a set of labels, so that one rule matches it in Python and in any SQL."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any

Labels = frozenset[str]

_ITEM = None  # in a path: any item of a list
_encode = json.JSONEncoder(sort_keys=True, default=str).encode


def of(metadata: Mapping[str, Any]) -> Labels:
    """What `metadata` can be found by."""
    nested = (item for item in metadata.items() if isinstance(item[1], Mapping | list))
    return within(metadata) | {_label((key,), value) for key, value in nested}


def within(wanted: Mapping[str, Any] | None) -> Labels:
    """The labels of any metadata that contains `wanted`, at whatever depth."""
    return frozenset(_leaves((), wanted or {}))


def required_by(filter: Mapping[str, Any]) -> Labels:
    """The labels that an Auth handler's filter asks for. It refuses what it does not know."""
    labels: set[str] = set()
    for key, condition in filter.items():
        operators = isinstance(condition, Mapping) and any(str(k)[:1] == "$" for k in condition)
        for operator, value in condition.items() if operators else [("$eq", condition)]:
            if key.startswith("$") or operator not in ("$eq", "$contains"):
                raise ValueError(f"A filter takes $eq and $contains, and not {filter!r:.200}.")
            if operator == "$eq":
                labels.add(_label((key,), value))
            else:
                items = value if isinstance(value, list | tuple) else [value]
                labels.update(_leaves((key,), list(items)))
    return frozenset(labels)


def _leaves(path: tuple[str | None, ...], value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from [_label((*path, _ITEM, _ITEM), {})] if path else ()
        for key, item in value.items():
            yield from _leaves((*path, key), item)
    elif isinstance(value, list):
        yield _label((*path, _ITEM, _ITEM), [])
        for item in value:
            yield from _leaves((*path, _ITEM), item)
    else:
        yield _label(path, value)


def _label(path: tuple[str | None, ...], value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = _encode([path, value])
    return blake2b(text.encode(), digest_size=16).hexdigest()
