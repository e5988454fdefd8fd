"""Values as the JSON that clients get: like `data`, but with no mark of their classes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

import msgspec

from perdure._model.constants import INTERRUPT
from perdure._model.control import Interrupt, Send
from perdure._model.users import User
from perdure._threads.data import to_data

_DEEPEST = 200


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
        return {"node": value.node, "input": value.arg}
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
    return list(value) if isinstance(value, list | tuple) else value


def with_interrupts(values: Any, interrupts: Any) -> Any:
    if not interrupts:
        return plain(values)
    return plain({**(values if isinstance(values, dict) else {}), INTERRUPT: list(interrupts)})
