"""Users' callables, with their signatures read once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from perdure._model.hints import known_hints, signature_of
from perdure._plan.schema import annotations_of

# The parameters that the runtime fills, and the type that marks each as meant for it.
_INJECTED = {
    "config": "RunnableConfig",
    "writer": "",
    "store": "Store",
    "runtime": "",
    "previous": "",
    "error": "NodeError",
}


class Want(NamedTuple):
    name: str
    position: int | None  # None if it is keyword-only
    optional: bool


@dataclass(slots=True, eq=False, repr=False)
class Action:
    """Something to call. At least one of `func` and `afunc` is set."""

    source: Any
    func: Callable[..., Any] | None
    afunc: Callable[..., Any] | None
    wants: tuple[Want, ...] = ()
    plain: Callable[[Any], Any] | None = field(init=False)  # `func`, if it wants nothing filled in

    def __post_init__(self) -> None:
        self.plain = None if self.wants else self.func


def is_runnable(candidate: object) -> bool:
    # A callable, such as a mock, may make up any attribute that it is asked for.
    owner = type(candidate) if callable(candidate) else candidate
    return callable(getattr(owner, "invoke", None)) and callable(getattr(owner, "ainvoke", None))


def is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        getattr(type(function), "__call__", None)  # noqa: B004
    )


def action_of(source: Any, positional: int = 1) -> Action:
    """`positional` is how many leading parameters the caller always fills itself."""
    if is_runnable(source):
        return Action(source, source.invoke, source.ainvoke, (Want("config", 1, False),))
    if not callable(source):
        raise TypeError(f"Expected a function or a Runnable, got {type(source).__name__}.")
    func, afunc = (None, source) if is_async(source) else (source, None)
    return Action(source, func, afunc, wants_of(source, positional))


def wants_of(function: Callable[..., Any], positional: int = 1) -> tuple[Want, ...]:
    try:
        parameters = list(signature_of(function).parameters.values())
    except ValueError:
        return ()
    wants = []
    for position, parameter in enumerate(parameters):
        keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        either = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and position >= positional
        if parameter.name not in _INJECTED or not (keyword_only or either):
            continue
        optional = parameter.default is not parameter.empty
        untyped = parameter.annotation is parameter.empty
        if not optional or untyped or _INJECTED[parameter.name] in str(parameter.annotation):
            wants.append(Want(parameter.name, None if keyword_only else position, optional))
    return tuple(wants)


def name_of(source: Any) -> str:
    if is_runnable(source) and hasattr(source, "get_name"):
        return str(source.get_name())
    return str(getattr(source, "__name__", type(source).__name__))


def hints_of(source: Any) -> dict[str, Any]:
    """The annotations of a function or callable object. Those that do not resolve are left out."""
    if is_runnable(source) or isinstance(source, partial | type):
        return {}
    return known_hints(source if inspect.isroutine(source) else type(source).__call__)


def input_schema_of(source: Any) -> Any:
    """The class with fields that annotates the first parameter, or None."""
    hints = hints_of(source)
    hint = hints.get(next(iter(signature_of(source).parameters), "")) if hints else None
    with suppress(NameError):
        if isinstance(hint, type) and annotations_of(hint):
            return hint
    return None


def literal_returns(source: Any) -> tuple[Any, ...]:
    """The values of a router's `-> Literal[...]`."""
    returns = hints_of(source).get("return")
    return get_args(returns) if get_origin(returns) is Literal else ()


def command_targets(source: Any) -> tuple[str, ...]:
    """The names in a node's `-> Command[Literal[...]]`."""
    returns = hints_of(source).get("return")
    for option in (returns, *get_args(returns)):
        is_command = getattr(get_origin(option), "__name__", "") == "Command"  # or LangGraph's
        if is_command and get_origin(get_args(option)[0]) is Literal:
            return get_args(get_args(option)[0])
    return ()
