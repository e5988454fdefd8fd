"""What stands for a context that was not stored, in a run that goes on without being given it."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, NoReturn, TypeVar, cast

T = TypeVar("T")

# These copy a runtime field by field, and do not act on its context.
_COPIERS = {"copy", "dataclasses", "perdure", "pydantic"}


class ContextRead(BaseException):
    """Leaves the task's code past any `except Exception`, which would go on with a default."""


class WithheldContext:
    def _stop(self, *_: Any) -> NoReturn:
        raise ContextRead

    __bool__ = __getitem__ = __contains__ = _stop

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ContextRead

    def __reduce__(self) -> str:
        return "WITHHELD_CONTEXT"


WITHHELD_CONTEXT = WithheldContext()


def runtime_class(kind: type[T], context: Any) -> type[T]:
    """`kind` or, for a withheld context, a subclass whose `context` cannot be read."""
    return cast("type[T]", _guarded(cast("Any", kind))) if context is WITHHELD_CONTEXT else kind


@cache
def _guarded(kind: type) -> type:
    def __getattribute__(self: Any, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if value is WITHHELD_CONTEXT:
            reader = sys._getframe(1).f_globals.get("__name__", "")
            if reader.partition(".")[0] not in _COPIERS:
                raise ContextRead
        return value

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__, "__slots__": ()})
