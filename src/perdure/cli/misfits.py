"""Finds the stored objects that their classes no longer fit. Reading them checks nothing."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from perdure._project.tracebacks import cause_of
from perdure._storage.codec.classes import Unresolved

_ABSENT = object()


def misfits(value: Any) -> Iterator[str]:
    """A sentence for each, however deep in `value`. What was stored has no cycles."""
    queue = [value]
    while queue:
        value = queue.pop()
        if isinstance(value, Unresolved):
            member = f", or its member {value['name']}," if {"name", "value"} <= {*value} else ""
            yield f"class {value['__type__']}{member} is gone or not imported."
        elif isinstance(value, Mapping):
            queue += (*value, *value.values())
        elif isinstance(value, list | tuple | set | frozenset | deque):
            queue += value
        elif isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value)):
            for name in _fields(type(value)):
                queue.append(held := getattr(value, name, _ABSENT))
                yield from _of_field(type(value), name, held)


def _fields(kind: Any) -> list[str]:
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _of_field(kind: Any, name: str, held: Any) -> Iterator[str]:
    if held is _ABSENT:
        yield f"a stored {kind.__name__} has no {name!r}. Give it a default, or migrate it."
    elif issubclass(kind, BaseModel) and held is not kind.model_fields[name].default:
        try:
            if adapter := _adapter(kind, name):
                adapter.validate_python(held)
        except ValidationError as error:
            yield f"{kind.__name__}.{name} rejects what is stored: {rejection(error)}"


@cache
def _adapter(kind: Any, name: str) -> TypeAdapter[Any] | None:
    """The field's type and bounds. Its validators are for raw input, and have had their turn."""
    field = kind.model_fields[name]
    if kind.__module__.startswith("langchain_core."):
        return None
    bounds = [one for one in field.metadata if type(one).__module__ == "annotated_types"]
    expected: Any = Annotated[field.annotation, *bounds] if bounds else field.annotation
    for config in (ConfigDict(arbitrary_types_allowed=True), None):  # a model brings its own
        try:
            return TypeAdapter(expected, config=config)
        except PydanticUserError:
            continue
    return None


def rejection(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return cause_of(error)
    each = ([".".join(map(str, one["loc"])), one["msg"]] for one in error.errors()[:5])
    return "; ".join(": ".join(filter(None, parts)) for parts in each) + "."
