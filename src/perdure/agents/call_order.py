"""A step's calls find their records by their order, so they may not overlap."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from perdure._drive.scope import TaskScope, running_scope

P = ParamSpec("P")
T = TypeVar("T")

_calling: set[TaskScope] = set()
_within: ContextVar[TaskScope | None] = ContextVar("perdure_turn_call", default=None)


def one_at_a_time(
    method: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Refuse a call while another of the same task is under way. One may make others."""

    @wraps(method)
    async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        scope = running_scope()
        if scope is None or scope is _within.get():
            return await method(*args, **kwargs)
        if scope in _calling:
            raise RuntimeError(
                f"Step {scope.top.node.name!r} called turn.{method.__name__}() while another call "
                "was under way. After a pause or a crash they could get each other's results. "
                "Make concurrent calls with turn.gather, and not with asyncio.gather."
            )
        _calling.add(scope)
        _within.set(scope)
        try:
            return await method(*args, **kwargs)
        finally:
            _calling.discard(scope)
            _within.set(None)

    return guarded
