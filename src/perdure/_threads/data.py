"""Any value as data that strict JSON can hold, and that encodes as UTF-8.

This form is for reading: unlike the stored one, it does not keep every type.
"""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from array import array
from base64 import b64encode
from collections import UserList, UserString, deque
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from os import PathLike
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from perdure._storage.codec.classes import name_of, slots_of
from perdure._storage.codec.trees import MAX_DEPTH

TYPE = "__type__"

_MAX_BITS = 14_000  # Python neither writes nor reads a decimal of over 4,300 digits
_PRINTED = (Number, UUID, PathLike, timedelta, UserString)
_PRINTED_MODULES = ("ipaddress", "pydantic", "pydantic_core", "zoneinfo")  # secrets print as stars


def to_data(value: Any) -> Any:
    return _data(value, ())


def _data(value: Any, around: tuple[int, ...]) -> Any:
    """`around` holds the ids of the containers that `value` is in."""
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is str:
        return _text(value)
    if kind is int:
        return value if value.bit_length() <= _MAX_BITS else hex(value)
    if kind is float:
        return value if math.isfinite(value) else json.dumps(value)
    if id(value) in around or len(around) > MAX_DEPTH + 10:
        return "..."
    around = (*around, id(value))
    if kind is not dict and kind is not list:
        value = _simpler(value)
    if type(value) is dict:
        return _object(value, around)
    if type(value) is list:
        return [_data(item, around) for item in value]
    return _data(value, around)


def _object(mapping: dict[Any, Any], around: tuple[int, ...]) -> dict[str, Any]:
    pairs = [[_data(key, around), _data(item, around)] for key, item in mapping.items()]
    named = {key if type(key) is str else json.dumps(key): item for key, item in pairs}
    # As names, 1 and "1" would be one key.
    return named if len(named) == len(pairs) else {TYPE: "dict", "items": pairs}


def _text(text: str) -> str:
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _simpler(value: Any) -> Any:
    """The value as a plain dict, list or scalar. What it contains is left as it is."""
    kind = type(value)
    if isinstance(value, Enum):
        return {TYPE: name_of(kind), "name": value.name, "value": value.value}
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        listed = value.tolist() if value.nbytes or not value.ndim else []  # of any shape
        return str(value) if type(listed) is kind else listed  # a long double stays one
    if (fields := _fields(value)) is not None:
        return {TYPE: name_of(kind), **fields}
    if isinstance(value, bytes | bytearray):
        return {TYPE: "bytes", "base64": b64encode(value).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return in_order(value)
    if isinstance(value, list | tuple | deque | array | UserList):
        return list(value)
    if isinstance(value, date | time):
        return value.isoformat()
    return _scalar(value)


def _fields(value: Any) -> dict[str, Any] | None:
    """The fields of an instance of a data class, or None for any other value."""
    if isinstance(value, type):
        return None
    if hasattr(type(value), "__pydantic_fields_set__"):
        return {**vars(value), **(value.__pydantic_extra__ or {})}
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return _attributes(value)
    if isinstance(value, BaseException):
        return {**vars(value), "value": value.args}
    return None


def _attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in slots_of(kind) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def in_order(items: Set[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=lambda item: json.dumps(to_data(item)))


def _scalar(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int.__int__(value) if isinstance(value, int) else float.__float__(value)
    try:
        if isinstance(value, _PRINTED) or kind.__module__.partition(".")[0] in _PRINTED_MODULES:
            return str(value)
        if kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
            return {TYPE: name_of(kind), **_attributes(value)}
        return {TYPE: name_of(kind), "repr": repr(value)}
    except Exception:  # the user's own __repr__, or a number too long to print
        return {TYPE: name_of(kind)}
