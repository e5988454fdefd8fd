"""Values as the JSON that clients get: like `data`, but with no mark of their classes."""

from __future__ import annotations

import dataclasses
import re
from base64 import b64encode
from collections import deque
from collections.abc import Mapping, Set
from datetime import timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec

from perdure._model.constants import INTERRUPT
from perdure._model.control import Interrupt, Send
from perdure._model.users import User
from perdure._threads.data import in_order, to_data

_DEEPEST = 200
_MOST_DIGITS = 4000  # an exponent can stand for more of them than fit in memory


def dumps(value: Any) -> bytes:
    return msgspec.json.encode(plain(value))


def plain(value: Any, depth: int = 0) -> Any:
    """Messages, models and dataclasses become their fields, with no mark of their class."""
    kind = type(value)
    if value is None or kind is bool or kind is float or (kind is str and value.isascii()):
        return value
    if depth > _DEEPEST:
        return "..."
    if kind is dict:
        return {_key(key): plain(item, depth + 1) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [plain(item, depth + 1) for item in value]
    simpler = _simpler(value)
    return to_data(value) if simpler is value else plain(simpler, depth + 1)


def _key(key: Any) -> str:
    name = plain(key)
    return name if type(name) is str else msgspec.json.encode(name).decode()


def _simpler(value: Any) -> Any:
    if isinstance(value, User):
        return {"identity": value.identity}  # the rest may be credentials
    if isinstance(value, Interrupt):
        schema = {"response_schema": value.response_schema} if value.response_schema else {}
        return {"value": value.value, "id": value.id, **schema}
    if isinstance(value, Send):
        return {"node": value.node, "args": value.arg}
    if isinstance(value, BaseException):
        return {"error": type(value).__name__, "message": to_data(str(value))}
    if isinstance(value, Enum):
        return value.value
    if hasattr(type(value), "__pydantic_fields_set__"):
        try:
            return value.model_dump()
        except Exception:  # the user's serializer
            return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, Set):
        return in_order(value)
    return list(value) if isinstance(value, list | tuple | deque) else _scalar(value)


def _scalar(value: Any) -> Any:
    """The forms that LangGraph's server gives, where they differ from those of `data`."""
    match value:
        case bytes() | bytearray():
            return b64encode(value).decode()
        case Decimal():
            return _number(value)
        case timedelta():
            return value.total_seconds()
        case timezone():
            return value.tzname(None)
        case re.Pattern():
            return value.pattern
    return value


def _number(value: Decimal) -> int | float | None:
    if not value.is_finite():
        return None
    is_whole = int(value.as_tuple().exponent) >= 0 and value.adjusted() <= _MOST_DIGITS
    return int(value) if is_whole else float(value)


def with_interrupts(values: Any, interrupts: Any) -> Any:
    if not interrupts:
        return plain(values)
    return plain({**(values if isinstance(values, dict) else {}), INTERRUPT: list(interrupts)})
