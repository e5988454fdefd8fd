"""The values that steer a run: Send, Command, Overwrite and Interrupt."""

from __future__ import annotations

import sys
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal

from typing_extensions import TypeVar

from perdure._model.constants import MISSING, OVERWRITE
from perdure._model.deprecation import deprecated
from perdure._model.errors import GraphInterrupt, MixedRuntimesError
from perdure._model.ids import digest
from perdure._model.policies import Timeout, TimeoutPolicy

N = TypeVar("N", bound=Hashable, default=Any)
ResponseT = TypeVar("ResponseT", default=Any)


class Send:
    """Run `node` in the next step with `arg` as its whole input."""

    __slots__ = ("arg", "node", "timeout")

    def __init__(self, /, node: str, arg: Any, *, timeout: Timeout = None) -> None:
        self.node = node
        self.arg = arg
        self.timeout = None if timeout is None else TimeoutPolicy.coerce(timeout)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Send) and (
            (self.node, self.arg, self.timeout) == (other.node, other.arg, other.timeout)
        )

    def __hash__(self) -> int:
        return hash((self.node, self.arg, self.timeout))

    def __repr__(self) -> str:
        timeout = f", timeout={self.timeout!r}" if self.timeout else ""
        return f"Send(node={self.node!r}, arg={self.arg!r}{timeout})"

    def __format__(self, spec: str) -> str:
        _refuse_reader("langgraph.graph.state", "Send")  # which takes it for a node's name
        return super().__format__(spec)


class _ToolOutput:
    """Holds a place among Command's bases for langchain-core's marker of tool results."""


@dataclass(frozen=True, init=False, repr=False, kw_only=True)
class Command(_ToolOutput, Generic[N]):
    """Update the state, choose what runs next, or answer an interrupt.

    `graph=Command.PARENT` addresses the graph that called this one. Any `resume` that is
    given is an answer, None included.
    """

    graph: str | None
    update: Any
    resume: Any
    goto: Send | Sequence[Send | N] | N

    PARENT: ClassVar[Literal["__parent__"]] = "__parent__"
    _answers_none: ClassVar[bool] = False

    def __init__(
        self,
        *,
        graph: str | None = None,
        update: Any = None,
        resume: Any = MISSING,
        goto: Send | Sequence[Send | N] | N = (),
    ) -> None:
        answer = None if resume is MISSING else resume
        self.__dict__.update(graph=graph, update=update, resume=answer, goto=goto)
        if resume is None:
            self.__dict__["_answers_none"] = True
        if Command.__bases__[0] is _ToolOutput:
            _become_tool_output()

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in ("graph", "update", "resume", "goto")}
        return f"Command({', '.join(f'{k}={v!r}' for k, v in shown.items() if _is_set(v))})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            _refuse_reader("langgraph._internal._fields", "Command")  # which takes it for a state
            raise AttributeError(f"'Command' object has no attribute {name!r}")


def _refuse_reader(module: str, what: str) -> None:
    """The real LangGraph would drop our value without a word, and this is the only sign of it."""
    if sys._getframe(2).f_globals.get("__name__") == module:
        raise MixedRuntimesError(f"A graph of LangGraph's was given Perdure's {what}")


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, tuple | list) and not value)


def _become_tool_output() -> None:
    # A LangChain tool turns any other result into text. Importing the marker would be slow.
    marker = getattr(sys.modules.get("langchain_core.messages.tool"), "ToolOutputMixin", None)
    if marker is not None:
        Command.__bases__ = (marker, *Command.__bases__[1:])


def has_answer(command: Command[Any]) -> bool:
    return command.resume is not None or command._answers_none


@dataclass(slots=True)
class Overwrite:
    """A write that replaces a key's value without passing through its reducer."""

    value: Any
    type: Literal["__overwrite__"] = OVERWRITE


def overwritten(write: Any) -> Any:
    """The value that `write` imposes, in any of Overwrite's three spellings, or MISSING."""
    if isinstance(write, Overwrite):
        return write.value
    if isinstance(write, dict):
        if len(write) == 1:
            return write.get(OVERWRITE, MISSING)
        kind = write.get("type")
        if isinstance(kind, str) and kind == OVERWRITE:
            return write.get("value", MISSING)
    return MISSING


@dataclass(init=False, slots=True)
class Interrupt(Generic[ResponseT]):
    """A question that a paused run waits to have answered."""

    value: Any
    id: str
    response_schema: type[ResponseT] | dict[str, Any] | None

    def __init__(
        self,
        value: Any,
        id: str = "placeholder-id",
        *,
        response_schema: type[ResponseT] | dict[str, Any] | None = None,
        **legacy: Any,
    ) -> None:
        self.value = value
        self.id = digest("|".join(legacy["ns"])) if legacy.get("ns") else id
        self.response_schema = response_schema

    @classmethod
    def from_ns(
        cls, value: Any, ns: str, *, response_schema: dict[str, Any] | None = None
    ) -> Interrupt[Any]:
        """Makes an interrupt whose id is a digest of the namespace `ns`."""
        return cls(value, digest(ns), response_schema=response_schema)


class NodeInterrupt(GraphInterrupt):
    """The deprecated way to pause: raised by the node itself, and never answered."""

    def __init__(self, value: Any, id: str | None = None) -> None:
        deprecated("NodeInterrupt", "interrupt()")
        super().__init__([Interrupt(value) if id is None else Interrupt(value, id)])


class Slept:
    """What `sleep` returns in async code: nothing, but harmless to await after a week's wait."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()

    def __bool__(self) -> bool:
        return False


SLEPT = Slept()
