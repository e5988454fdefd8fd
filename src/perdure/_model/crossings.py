"""Calls that leave a graph: to a model, a tool, an effect, a store, a person or another thread."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from perdure._model.ports import IO
from perdure._model.records import NOTHING, ModelCall, Write

# "start" acts on another thread. "run" is no call, but what a run was given.
Kind = Literal["model", "tool", "effect", "store", "question", "children", "start", "cache", "run"]
Make = Callable[[], Awaitable[Any]]
Gate = Callable[[IO, Sequence[Any], Make], Coroutine[Any, Any, Any]]  # of a store's operations

TEAMWORK = "perdure_teamwork"  # in a tool's metadata: it is part of an architecture, and no call


class Crossing(NamedTuple):
    """A call that is about to be made."""

    kind: Kind
    name: str
    request: Any  # its arguments as plain data, without secrets. A model's are its parameters
    arguments: Mapping[str, Any] = NOTHING  # of a tool or an effect: by name, as they were given
    destructive: bool = False
    internal: bool = False  # an effect by which Perdure asks an approval handler
    messages: Sequence[Any] = ()
    tools: Sequence[Any] = ()  # that a model is offered


class CallError(NamedTuple):
    type: str
    message: str
    raised: Any = None  # the exception, if it can be stored


class GivenUp(TimeoutError):
    """Stands for the rest of a call, which the recorded task did not wait for."""

    def __init__(self, heard: Sequence[Any] = ()) -> None:
        super().__init__("The task stopped waiting for this call.")
        self.heard = heard  # what was streamed until then


class RecordedCall(NamedTuple):
    """One call as a recorded thread keeps it. A model's `result` lists the choices of its reply."""

    kind: Kind
    name: str
    node: str  # after those that enclose it, with "/" between
    at: float  # when it began, in seconds since 1970
    seconds: float
    request: Any
    messages: Sequence[Any] = ()
    tools: Sequence[Any] = ()
    result: Any = None
    place: str = ""  # the same for the calls of one task, in each attempt and each replay
    is_first: bool = False  # of its task's attempt
    is_inner: bool = False  # a tool or an effect has made it
    usage: ModelCall | None = None  # with the cost
    error: CallError | None = None
    asked: Sequence[Any] = ()  # the questions at which it paused
    writes: Sequence[Write] = ()  # to the state, beside its result
    is_lost: bool = False  # its result could not be stored


# Stores lie beside the engine, which sets this. It gives None unless a task records or replays.
store_gate: Callable[[], Gate | None] = lambda: None  # noqa: E731
