"""Finds what users' code refers to: the classes in its annotations, the graphs that it calls."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Annotated, Any, Literal, get_args, get_origin

from perdure._plan.actions import is_runnable
from perdure._plan.schema import annotations_of

_WRAPPED = ("bound", "func", "afunc", "first", "last")  # where Runnables keep what they run


def classes_in(annotations: Iterable[Any]) -> dict[str, type]:
    """Every class that the annotations reach, through generics and fields."""
    found: dict[str, type] = {}
    seen: set[type] = set()
    aliases: list[Any] = []
    queue = list(annotations)
    while queue:
        annotation = queue.pop()
        origin = get_origin(annotation)
        if origin is Annotated:
            queue.append(get_args(annotation)[0])
        elif origin is not None and origin is not Literal:
            queue += (origin, *get_args(annotation))
        elif type(annotation).__name__ == "TypeAliasType" and annotation not in aliases:
            aliases.append(annotation)
            queue.append(annotation.__value__)
        elif isinstance(annotation, type) and annotation not in seen:
            seen.add(annotation)
            found[f"{annotation.__module__}:{annotation.__qualname__}"] = annotation
            with suppress(NameError, TypeError):
                queue += (annotations_of(annotation) or {}).values()
    return found


def subgraph_in(source: Any) -> Any:
    """The first graph with checkpoints that `source` is, wraps or names in its body."""
    return next(subgraphs_in(source), None)


def subgraphs_in(source: Any, deep: bool = False) -> Iterator[Any]:
    """All of them. With `deep`, also those of its tools, its tasks and its module's functions."""
    queue, seen = [source], set()
    for candidate in queue:
        if id(candidate) in seen:
            continue
        seen.add(id(candidate))
        if hasattr(type(candidate), "_is_graph"):
            if candidate.checkpointer is not False:
                yield candidate
        elif is_runnable(candidate):
            parts = getattr(candidate, "__dict__", {})
            queue += [parts[name] for name in _WRAPPED if parts.get(name) is not None]
            queue += parts.get("middle") or ()
            if deep:
                tools = getattr(candidate, "tools_by_name", None) or {}
                queue += filter(None, (parts.get("coroutine"), *tools.values()))
        elif isinstance(candidate, partial):
            bound = (*candidate.args, *candidate.keywords.values())
            queue += [candidate.func, *filter(is_runnable, bound)]
        elif deep and hasattr(candidate, "__wrapped__"):
            queue.append(candidate.__wrapped__)
        else:
            home = deep and getattr(candidate, "__module__", None)
            queue += (one for one in _named_by(candidate) if is_runnable(one) or _helps(one, home))


def _helps(named: Any, module: Any) -> bool:
    """Whether it is a task or an effect, or else a function of `module`."""
    if not module or not callable(named) or isinstance(named, type):
        return False
    return hasattr(named, "__wrapped__") or getattr(named, "__module__", None) == module


def _named_by(function: Any) -> Iterator[Any]:
    """The objects that a function's body can reach by names and attributes alone."""
    if not inspect.isroutine(function):
        function = getattr(function, "__call__", None)  # noqa: B004
    reached = []
    if isinstance(function, MethodType):
        reached.append(function.__self__)
        function = function.__func__
    function = inspect.unwrap(function) if function else None
    if not isinstance(function, FunctionType):
        return
    names = list(
        dict.fromkeys(name for code in codes_in(function.__code__) for name in code.co_names)
    )
    reached += [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            reached.append(cell.cell_contents)
    for _depth in range(3):
        yield from reached
        owners = [getattr(owner, "__dict__", {}) for owner in reached if not is_runnable(owner)]
        reached = [owner[name] for owner in owners for name in names if name in owner]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)
