"""`@effect` and `effect_key()`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, overload
from uuid import uuid4

from perdure._api.calls import checked_limits, one_of
from perdure._api.threads import async_driver
from perdure._drive import children, effects, plain_threads
from perdure._drive.scope import current_scope
from perdure._io.sync import SYNC, drive
from perdure._model.hints import signature_of
from perdure._model.limits import Limit, Limits
from perdure._plan.actions import Action, is_async, name_of

F = TypeVar("F")
OnUnknown = Literal["retry", "ask"]
Failures = type[Exception] | Iterable[type[Exception]]

# What the runtime or LangChain fills in, anew in each process.
_NO_ARGUMENTS = {"self", "cls", "config", "runtime", "store", "writer", "callbacks", "run_manager"}

_key_outside_runs: ContextVar[str | None] = ContextVar("perdure_effect_key", default=None)


@overload
def effect(
    func: F,
    /,
    *,
    on_unknown: OnUnknown = "retry",
    name: str | None = None,
    failures: Failures = (),
    limit: Limits = None,
) -> F: ...
@overload
def effect(
    *,
    on_unknown: OnUnknown = "retry",
    name: str | None = None,
    failures: Failures = (),
    limit: Limits = None,
) -> Callable[[F], F]: ...
def effect(
    func: Any = None,
    /,
    *,
    on_unknown: OnUnknown = "retry",
    name: str | None = None,
    failures: Failures = (),
    limit: Limits = None,
) -> Any:
    """Record a function's or tool's result, so that a node that runs again does not repeat it.

    If the process dies during the call, or the call raises, its outcome is unknown. Then "retry"
    calls it again with the same `effect_key()`, and "ask" pauses the run for a person to say what
    happened. `failures` lists the exception classes which prove that the call had no effect.
    Only a call that is made counts under `limit`. Outside a run it is a plain call.
    """
    asks = one_of("on_unknown", on_unknown, ("retry", "ask")) == "ask"
    harmless, limits = _exception_classes(failures), checked_limits(limit)
    recorded = functools.partial(_recorded, asks=asks, failures=harmless, limits=limits)

    def decorate(func: Any) -> Any:
        if hasattr(func, "tool_call_schema") and hasattr(func, "coroutine"):
            parts = {part: getattr(func, part) for part in ("func", "coroutine")}
            marked = {k: recorded(f, name or func.name) for k, f in parts.items() if f}
            return func.model_copy(update=marked)
        generates = inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func)
        if generates or not callable(func):
            raise TypeError(
                f"@effect takes a function that returns its result, or a tool made from one, not "
                f"{func!r:.100}. For a model, use effect(model.invoke)."
            )
        unwrapped = func.func if isinstance(func, functools.partial) else func
        return recorded(func, name or name_of(unwrapped))

    return decorate if func is None else decorate(func)


def _exception_classes(given: Any) -> tuple[type[BaseException], ...]:
    listed = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(one, type) and issubclass(one, Exception) for one in listed):
        raise TypeError(f"failures must list exception classes, not {given!r:.100}.")
    return listed


def _recorded(
    func: Callable[..., Any],
    name: str,
    asks: bool,
    failures: tuple[type[BaseException], ...],
    limits: tuple[Limit, ...],
) -> Callable[..., Any]:
    action = Action(func, None, func) if is_async(func) else Action(func, func, None)
    node = children.child_node(name, action, hidden=True, limits=limits)
    plain_threads.watch()

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> effects.Call:
        named = _by_name(func, args, kwargs)
        return effects.Call(node, asks, failures, named, args, kwargs, _compared(named))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        if (scope := plain_threads.own_scope()) is not None:
            return drive(effects.perform(scope, SYNC, call(args, kwargs)))
        with _outside_runs(name):
            return func(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if (scope := plain_threads.own_scope()) is not None:
            return await effects.perform(scope, async_driver(), call(args, kwargs))
        with _outside_runs(name):
            return await func(*args, **kwargs)

    return functools.wraps(func)(blocking if action.func else awaited)


@contextmanager
def _outside_runs(name: str) -> Iterator[None]:
    """A plain call, unless it is made for a node that could run again."""
    plain_threads.check_plain_call(name)
    token = _key_outside_runs.set(str(uuid4()))
    try:
        yield
    finally:
        _key_outside_runs.reset(token)


def _by_name(func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    try:
        signature = signature_of(func)
    except ValueError:  # some built-ins publish none
        return {"args": args, **kwargs}
    return dict(signature.bind(*args, **kwargs).arguments)


def _compared(named: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in named.items() if k not in _NO_ARGUMENTS or isinstance(v, str | int)}


def effect_key() -> str:
    """The idempotency key of the running effect, task, tool call or node, as a UUID.

    It is the same on every retry and recovery, and differs between calls, threads and forks.
    """
    if plain_threads.own_scope() is None and (key := _key_outside_runs.get()):
        return key
    scope = current_scope("effect_key()")
    journal = scope.run.root.journal
    if journal is not None and journal.durability != "sync" and journal.writer.background:
        drive(journal.persist(SYNC))  # the key is made of a checkpoint's id, which must last
    return scope.effect_key
