"""Each call that leaves a graph passes here, to be recorded, or answered by a stand-in.

LangChain's models and tools are recorded through its callbacks. They ask a stand-in only under
`_langchain.stand_ins.standing_in`, so set `STAND_IN` with that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from functools import partial
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from perdure._drive import effect_failures, plain_threads
from perdure._drive.scope import CURRENT, TaskScope, running_scope
from perdure._io.driver import now
from perdure._io.sync import SYNC, drive
from perdure._model import crossings
from perdure._model.crossings import CallError, Crossing, GivenUp, Make, RecordedCall
from perdure._model.errors import (
    GraphBubbleUp,
    GraphInterrupt,
    ParentCommand,
    StaleRunError,
    StorageError,
)
from perdure._model.fingerprints import plain
from perdure._model.ports import IO
from perdure._model.records import ModelCall
from perdure._model.secrets import holds_password, looks_secret

if TYPE_CHECKING:
    from perdure._drive.run import Run

HIDDEN = "<hidden>"


class StandIn(Protocol):
    async def cross(self, scope: TaskScope, io: IO, crossing: Crossing, make: Make) -> Any:
        """The call's result, which `await make()` would get from outside.

        That of a tool is what it returns, or a whole `ToolMessage`. One that has a true
        `answers_models` gives the choices of a model's reply, and no model is then streamed.
        """


STAND_IN: ContextVar[StandIn | None] = ContextVar("perdure_stand_in", default=None)
_innermost: ContextVar[OpenCall | None] = ContextVar("perdure_open_call", default=None)


def stand_in_of(scope: TaskScope) -> StandIn | None:
    """A plain thread lacks the context variable, so the runs keep it too."""
    if (found := STAND_IN.get()) is not None or CURRENT.get() is not None:
        return found
    return next(filter(None, (one.run.state.stand_in for one in scope.and_callers())), None)


def is_watched(scope: TaskScope) -> bool:
    return scope.run.setup.records or stand_in_of(scope) is not None


def watched_scope() -> TaskScope | None:
    """The running task, or the one that this thread works for, if its calls are watched."""
    if (scope := running_scope()) is None and (scope := plain_threads.working_for()) is not None:
        journal = scope.run.root.journal
        if scope.step_is_over or (journal is not None and journal.released):
            return None
    return scope if scope is not None and is_watched(scope) else None


def answers_models() -> bool:
    """Whether the running task's model calls get their replies from a stand-in."""
    scope = watched_scope()
    return scope is not None and getattr(stand_in_of(scope), "answers_models", False)


async def cross(scope: TaskScope, io: IO, crossing: Crossing, make: Make) -> Any:
    if (stand_in := stand_in_of(scope)) is not None:
        make = partial(stand_in.cross, scope, io, crossing, make)
    if not scope.run.setup.records:
        return await make()
    call = OpenCall(scope, crossing)
    try:
        result = await make()
    except BaseException as error:
        call.fail(error)
        raise
    call.end(result)
    return result


def on_another_thread(name: str, given: Any, act: Callable[[], Any]) -> Any:
    """`act()`, which blocks. If a task calls this, that is a call that leaves its graph."""
    if (scope := watched_scope()) is None:
        return act()

    async def make() -> Any:
        return act()

    return drive(cross(scope, SYNC, Crossing("start", name, as_request(given)), make))


def check_claim(run: Run) -> None:
    """A task may run a graph on another thread, which a stand-in can forbid."""
    stand_in, scope = STAND_IN.get(), CURRENT.get()
    if stand_in is not None and scope is not None and hasattr(stand_in, "before_claim"):
        stand_in.before_claim(scope, run)


def place_of(scope: TaskScope) -> str:
    """Its address, and the steps at which the subgraphs around it stand."""
    inner = (one for one in scope.and_callers() if one.run.caller and one.parent is None)
    return " ".join([scope.address, *(str(one.step.checkpoint.step) for one in inner)])


def node_of(scope: TaskScope) -> str:
    caller, name = scope.run.caller, scope.top.node.name
    return name if caller is None else f"{node_of(caller)}/{name}"


class OpenCall:
    """From its beginning until it is recorded. Calls in its context are its inner ones."""

    def __init__(self, scope: TaskScope, crossing: Crossing) -> None:
        self.scope, self.crossing, self.is_over = scope, crossing, False
        self._at, self._began, self._writes = now(), monotonic(), len(scope.attempt.writes)
        # LangChain ends a call in another context than it began in, so nothing is ever reset.
        self.outer = _enclosing(scope)
        if crossing.kind != "model":
            _innermost.set(self)

    def end(self, result: Any, usage: ModelCall | None = None) -> None:
        if self.crossing.kind == "store":
            result = _without_secrets(result)
        self._record(result=result, usage=usage)

    def fail(self, error: BaseException, usage: ModelCall | None = None) -> None:
        """One that was stopped with its process leaves nothing."""
        if isinstance(error, GraphInterrupt):
            self._record(asked=[one.value for one in error.args[0]])
        elif (asyncio := sys.modules.get("asyncio")) and isinstance(error, asyncio.CancelledError):
            self.give_up((), usage)
        elif isinstance(error, ParentCommand) or (
            isinstance(error, Exception) and not isinstance(error, GraphBubbleUp)
        ):
            is_clean = not holds_password(message := str(error))
            raised = effect_failures.as_stored(self.scope, error) if is_clean else None
            told = CallError(type(error).__name__, message if is_clean else HIDDEN, raised)
            self._record(error=told, usage=usage)
        self.is_over = True

    def give_up(self, heard: Sequence[Any], usage: ModelCall | None) -> None:
        with suppress(StorageError):  # it must not take the place of a cancellation
            self._record(
                error=CallError(GivenUp.__name__, str(GivenUp())), result=heard, usage=usage
            )

    def _record(self, **outcome: Any) -> None:
        scope, crossing, self.is_over = self.scope, self.crossing, True
        if self.outer is not None and self.outer.crossing.kind == "store":
            return  # a store's or a memory's own business
        call = RecordedCall(
            *(crossing.kind, crossing.name, node_of(scope), self._at, monotonic() - self._began),
            *(crossing.request, crossing.messages, crossing.tools),
            place=place_of(scope),
            is_first=not next(scope.per_attempt("\0calls", lambda *_: count())),
            is_inner=self.outer is not None,
            writes=scope.attempt.writes[self._writes :],
            **outcome,
        )
        for saved in scope.and_callers():
            if saved.run.journal is not None:
                with suppress(StaleRunError):  # the task learns so when it ends
                    saved.run.journal.record_call(saved.step.checkpoint, call)
                return


def _enclosing(scope: TaskScope) -> OpenCall | None:
    call = _innermost.get()
    while call is not None and (call.is_over or call.scope.run.root is not scope.run.root):
        call = call.outer
    return call


def as_request(arguments: Any) -> Any:
    return plain(arguments, hide=looks_secret)


def _without_secrets(found: Any) -> Any:
    """What a store has read, with the secrets in its items hidden."""
    if type(found) is list:
        return [*map(_without_secrets, found)]
    if type(found) is dict:
        return {k: HIDDEN if _is_secret(k, v) else _without_secrets(v) for k, v in found.items()}
    if hasattr(found, "namespace") and (clean := _without_secrets(found.value)) != found.value:
        (found := copy(found)).value = clean
    return HIDDEN if holds_password(found) else found


def _is_secret(key: Any, value: Any) -> bool:
    return isinstance(value, str | bytes) and looks_secret(str(key))


async def _cross_store(scope: TaskScope, io: IO, ops: Sequence[Any], make: Make) -> Any:
    """A write's value is in the store, and what a read does to an item's time is left out."""
    asked = [
        {k: v for k, v in op._asdict().items() if k not in ("value", "index", "ttl", "refresh_ttl")}
        for op in ops
    ]
    name = "put" if all("value" in op._fields for op in ops) else "read"
    return await cross(scope, io, Crossing("store", name, as_request(asked)), make)


def _store_gate() -> Any:
    return (scope := watched_scope()) and partial(_cross_store, scope)


crossings.store_gate = _store_gate
