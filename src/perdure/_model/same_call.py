"""Tells a second try of a call from another call.

A stored digest leaves out objects and secrets. Within one process they can still be compared.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from perdure._model.cached import cached_property
from perdure._model.fingerprints import attributes, data_digest, declared_fields, fingerprint, plain
from perdure._model.records import TaskRecord
from perdure._model.secrets import looks_secret

_ATOMS = (str, bytes, int, float, type(None))
_DEPTH = 25
_SINCE_FORMAT_2 = "2:"


class StoredArguments:
    """The arguments of a call, as its record knows them."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self.digest = _SINCE_FORMAT_2 + data_digest(arguments, looks_secret)

    @cached_property
    def _digest_in_format_1(self) -> str:
        return fingerprint(plain(self._arguments, looks_secret, fields_of=declared_fields))

    def match(self, record: TaskRecord) -> bool:
        if record.effect is None:
            return False
        stored = record.effect[0]
        is_new = stored.startswith(_SINCE_FORMAT_2)
        return stored == (self.digest if is_new else self._digest_in_format_1)


class _Object:
    """Equal to another only for the same object, or for one that says it is equal."""

    def __init__(self, held: Any) -> None:
        self.held = held
        # One object can stand for two cards in turn.
        fields = attributes(held)
        fields.update(getattr(held, "__dict__", ()))  # as a proxy or a thread-local shows it
        self.fields = {name: value for name, value in fields.items() if isinstance(value, _ATOMS)}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Object) and self.fields == other.fields:
            with suppress(Exception):  # arrays do not compare to a bool
                return self.held is other.held or bool(self.held == other.held)
        return False


def as_it_is_now(value: Any, depth: int = 0) -> Any:
    """A picture of a callable or an argument, to compare with a later one by `==`."""
    if isinstance(value, _ATOMS):
        return value
    if depth > _DEPTH:
        return _Object(value)
    within = partial(as_it_is_now, depth=depth + 1)
    if isinstance(value, Mapping):
        return {key: within(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [within(item) for item in value]
    if isinstance(value, partial):
        return within((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return value.__func__, _Object(value.__self__)
    if isinstance(value, FunctionType):
        captured = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable is not bound yet
                captured.append(cell.cell_contents)
        return value.__code__, [
            one if isinstance(one, _ATOMS) else _Object(one) for one in captured
        ]
    fields = getattr(type(value), "__pydantic_fields__", None)
    if fields := fields or getattr(type(value), "__dataclass_fields__", None):
        names = (*fields, "__pydantic_extra__", "__pydantic_private__")
        return type(value), [within(getattr(value, name, None)) for name in names]
    return _Object(value)
