"""The objects of the real LangGraph, in a program that uses both it and Perdure."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from perdure._model import barriers, channels, managed
from perdure._model.constants import MISSING
from perdure._model.control import Command, Overwrite, Send
from perdure._model.errors import MixedRuntimesError, ParentCommand
from perdure._model.hints import signature_of
from perdure._model.policies import TimeoutPolicy

_MARK = "langgraph._internal._fields"  # which its `types` imports, and the alias does not have
_ANSWERS, _CALL = "__pregel_scratchpad", "__pregel_call"  # in the config of its tasks


def is_loaded() -> bool:
    return _MARK in sys.modules


def native(value: Any) -> Any:
    """An input, a result or a route, with our Command, Send and Overwrite for LangGraph's."""
    if _MARK not in sys.modules or (theirs := sys.modules.get("langgraph.types")) is None:
        return value
    if type(value) is dict:
        found = {k: v for k, v in value.items() if isinstance(v, theirs.Overwrite)}
        return value | {k: Overwrite(v.value) for k, v in found.items()} if found else value
    if type(value) in (list, tuple):
        items = [native(item) for item in value]
        return value if _same(items, value) else type(value)(items)
    if isinstance(value, theirs.Overwrite):
        return Overwrite(value.value)
    if isinstance(value, theirs.Send):
        limit = getattr(value, "timeout", None)
        return Send(value.node, value.arg, timeout=limit and rebuilt(limit, TimeoutPolicy))
    if isinstance(value, Command | theirs.Command):
        update, goto = native(value.update), native(value.goto)
        if isinstance(value, Command) and _same((update, goto), (value.update, value.goto)):
            return value
        answers = value.resume is not None or getattr(value, "_answers_none", False)
        resume = value.resume if answers else MISSING
        return Command(graph=value.graph, update=update, resume=resume, goto=goto)
    return value


def _same(these: Any, those: Any) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))


def native_marker(key: str, marker: Any) -> Any:
    """Our channel or managed value for LangGraph's, where one annotates a key of the state."""
    kind = marker if isinstance(marker, type) else type(marker)
    homes = ("langgraph.channels.", "langgraph.managed.")
    if not any(base.__module__.startswith(homes) for base in kind.__mro__):
        return marker
    ours = (vars(channels) | vars(barriers) | vars(managed)).get(kind.__name__)
    if ours is None or not kind.__module__.startswith(homes):
        raise MixedRuntimesError(f"Key {key!r} is a {kind.__name__}, which is built on LangGraph")
    return ours if marker is kind else rebuilt(marker, ours)


def rebuilt(value: Any, kind: Any) -> Any:
    """`value` as an instance of the class of the same name in the other runtime."""
    names = signature_of(kind).parameters
    return kind(**{name: getattr(value, name) for name in names if hasattr(value, name)})


def native_error(node: str, raised: BaseException) -> Exception | None:
    """What to raise instead, if `raised` is LangGraph's way to hand over or to pause."""
    if _MARK in sys.modules and (theirs := sys.modules.get("langgraph.errors")) is not None:
        if isinstance(raised, theirs.ParentCommand):
            return ParentCommand(native(raised.args[0]))
        if isinstance(raised, theirs.GraphInterrupt):
            return MixedRuntimesError(f"Node {node!r} ran a graph of LangGraph's, which paused")
    return None


class Refusals:
    """Stands where LangGraph's `interrupt()` and `@task` look in a config for their runtime."""

    def __init__(self, node: str, fail: Callable[[Exception], None]) -> None:
        self._node, self._fail = node, fail

    def entries(self) -> dict[str, Any]:
        return {_ANSWERS: self, _CALL: lambda *_, **__: self._refuse("@task")}

    def _refuse(self, name: str) -> None:
        self._fail(MixedRuntimesError(f"Node {self._node!r} reached LangGraph's {name}"))

    def interrupt_counter(self) -> None:
        self._refuse("interrupt()")

    def get_null_resume(self, consume: bool = False) -> None:
        if consume:  # as an `interrupt()` in one of its graphs does
            self._refuse("interrupt()")

    def subgraph_counter(self) -> int:
        return 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Refusals:
        return self


def is_their_task(configurable: dict[str, Any]) -> bool:
    """Whether this config was made for a node of one of LangGraph's graphs."""
    return _ANSWERS in configurable and type(configurable[_ANSWERS]) is not Refusals
