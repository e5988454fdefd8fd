"""Errors, grouped by phase, and the exceptions that carry control flow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from perdure._model.control import Command, Interrupt


class PerdureError(Exception):
    """The root of every error that Perdure defines."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take keyword arguments, which the default reduction would lose.
        return type(self).__new__, (type(self), *self.args), self.__dict__


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to a misspelt one."""
    from difflib import get_close_matches

    names = sorted(known)
    if match := get_close_matches(str(name), names, n=1):
        return f"Did you mean {match[0]!r}?"
    more = ", ..." if len(names) > 12 else ""
    return f"Known names: {', '.join(map(repr, names[:12])) or 'none'}{more}."


class ErrorCode(Enum):
    """LangGraph's names for common mistakes, which libraries put in their own messages."""

    GRAPH_RECURSION_LIMIT = "GRAPH_RECURSION_LIMIT"
    INVALID_CHAT_HISTORY = "INVALID_CHAT_HISTORY"
    INVALID_CONCURRENT_GRAPH_UPDATE = "INVALID_CONCURRENT_GRAPH_UPDATE"
    INVALID_GRAPH_NODE_RETURN_VALUE = "INVALID_GRAPH_NODE_RETURN_VALUE"
    MULTIPLE_SUBGRAPHS = "MULTIPLE_SUBGRAPHS"


def create_error_message(*, message: str, error_code: ErrorCode) -> str:
    """Returns the message with the error's code after it."""
    return f"{message} [{error_code.value}]"


# Setting up


class SetupError(PerdureError):
    """The environment lacks something. The message says what to do; a traceback adds nothing."""


class MixedRuntimesError(PerdureError):
    """A program uses both LangGraph and Perdure, in a way that cannot work."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. That cannot work while the program uses both LangGraph and Perdure. "
            "Call perdure.compat.install() before anything imports LangGraph, or start the "
            "program with `perdure python`, so that its libraries run on Perdure too."
        )


# Starting a run


class EmptyInputError(PerdureError):
    """A run was given no input and has nothing to continue."""


class ThreadBusyError(PerdureError):
    """The thread has a live run."""


class UnknownThreadError(PerdureError, LookupError):
    """There is no such thread, or it is another user's."""


class QueueFullError(PerdureError):
    """The queue has no room for this run, or its sender has used up their share."""


class KeyRequiredError(PerdureError):
    """A request holds a secret, and there is no key to store it under."""


class ThreadMovedError(PerdureError):
    """The thread no longer stands at the checkpoint that the caller saw. Nothing was changed."""


class CrashesWorkersError(PerdureError):
    """A queued run's worker has died too often in a row."""


class RunTimeoutError(PerdureError):
    """A queued run has been running for longer than the server allows."""


class RunFailedError(PerdureError):
    """Stands for an error in another process, whose class could not be stored or found."""

    def __init__(self, thread_id: str, type: str, message: str) -> None:
        super().__init__(f"Thread {thread_id!r} failed with {type}: {message}")
        self.thread_id, self.type, self.message = thread_id, type, message


class NotRecordedError(PerdureError, ValueError):
    """The thread lacks the record that a replay needs."""


class ChildError(RunFailedError):
    """A thread that `spawn` made has failed. `type` is the name of its exception's class."""


class GraphChangedError(PerdureError):
    """The thread was written by other code, and this graph cannot go on with it."""


class UnknownCheckpointError(PerdureError, ValueError):
    """The config names a checkpoint that the thread does not have."""


class UnknownInterruptError(PerdureError, RuntimeError):
    """An answer fits none of the pending interrupts. Nothing was changed."""

    def __init__(
        self,
        message: str,
        *,
        reason: Literal["not_pending", "empty_map", "ambiguous", "expired"],
        interrupt_ids: Iterable[str] = (),
        pending_ids: Iterable[str] = (),
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.interrupt_ids = tuple(interrupt_ids)
        self.pending_ids = tuple(pending_ids)


# Running


class InvalidUpdateError(PerdureError):
    """A write or a route cannot be applied."""


class UnknownNodeError(InvalidUpdateError, ValueError):
    """A route leads to a node that the graph does not have."""


class EmptyChannelError(PerdureError):
    """A channel was read before it held a value."""


class GraphRecursionError(PerdureError, RecursionError):
    """A run took more steps than its `recursion_limit`."""


class SwallowedInterruptError(PerdureError):
    """A node caught the exception that `interrupt()` pauses with, and went on."""


class StaleRunError(PerdureError):
    """Another run has taken over this run's thread."""


class EffectChangedError(PerdureError):
    """A node that ran again called an effect with other arguments than the first time."""


class ContextWithheldError(PerdureError):
    """A run that went on without a context read it, and the last run's was not stored."""


class UnknownPriceError(PerdureError, LookupError):
    """A budget limits cost, and nothing says what a model costs."""


class WithheldError(PerdureError):
    """The run failed after an approver's answer. The reason is the owner's, and goes to the log."""


class IncompleteReplyError(PerdureError):
    """An answer was needed, and the model gave none or only a part, which is `output`."""

    def __init__(self, message: str, stop_reason: str = "incomplete", output: str = "") -> None:
        super().__init__(message)
        self.stop_reason, self.output = stop_reason, output


class TaskNotFound(PerdureError):
    """A task id names no task."""


class NodeCancelledError(PerdureError):
    """A node raised `asyncio.CancelledError` although nobody cancelled the run."""

    def __init__(self, node: str, message: str | None = None) -> None:
        super().__init__(
            message or f"Node {node!r} raised CancelledError, but its run was not cancelled."
        )
        self.node = node


class NodeTimeoutError(PerdureError):
    """One attempt of a node ran, or stayed idle, for longer than its timeout."""

    def __init__(
        self,
        node: str,
        elapsed: float,
        *,
        kind: Literal["idle", "run"],
        idle_timeout: float | None = None,
        run_timeout: float | None = None,
    ) -> None:
        timeout = idle_timeout if kind == "idle" else run_timeout
        if timeout is None:
            raise ValueError(f"{kind}_timeout is required when kind is {kind!r}.")
        super().__init__(
            f"Node {node!r} exceeded its {kind} timeout of {timeout:.3f}s "
            f"(elapsed: {elapsed:.3f}s)."
        )
        self.node, self.elapsed, self.kind, self.timeout = node, elapsed, kind, timeout
        self.idle_timeout, self.run_timeout = idle_timeout, run_timeout


@dataclass(frozen=True, slots=True)
class NodeError:
    """What an error handler is told about the failure that it handles."""

    node: str
    error: BaseException


_INVALID_RESUME = "_perdure_invalid_resume"


def mark_invalid_resume(error: BaseException) -> None:
    setattr(error, _INVALID_RESUME, True)


def is_invalid_resume(error: BaseException) -> bool:
    """Whether `error` says that an answer did not fit its interrupt's `response_schema`."""
    return getattr(error, _INVALID_RESUME, False) is True


# Storing


class StorageError(PerdureError):
    """The database could not be read or written. What was committed is intact."""


class NotADatabaseError(StorageError):
    """The path holds no Perdure database."""


class NewerFormatError(StorageError):
    """The database was written by a later release."""


class DamagedRecordError(StorageError):
    """A stored record is not what was written."""


class UnstorableValueError(PerdureError, TypeError):
    """A value has no stored form that would read back as the same value."""


# Control flow: these pass through users' code and are no errors.


class GraphBubbleUp(Exception):
    """Leaves a node on its way to the runtime. Code that catches it must raise it again."""


class GraphInterrupt(GraphBubbleUp):
    """Pauses the run. `args[0]` holds the questions; a breakpoint has none."""

    def __init__(self, interrupts: Sequence[Interrupt[Any]] = ()) -> None:
        super().__init__(interrupts)


class ParentCommand(GraphBubbleUp):
    """Carries a `Command` from a subgraph to the graph that called it."""

    args: tuple[Command[Any]]

    def __init__(self, command: Command[Any]) -> None:
        super().__init__(command)


class GraphDrained(GraphBubbleUp):
    """The run stopped between two steps because it was asked to. The thread can continue."""

    def __init__(self, reason: str = "shutdown") -> None:
        super().__init__(f"Graph drained: {reason}")
        self.reason = reason


def unknown_checkpoint(thread_id: str, ns: str, id: str) -> UnknownCheckpointError:
    where = f" in namespace {ns!r}" if ns else ""
    return UnknownCheckpointError(
        f"Thread {thread_id!r} has no checkpoint {id!r}{where}. "
        "get_state_history lists those that it has."
    )


def unknown_thread(thread_id: str) -> UnknownThreadError:
    return UnknownThreadError(f"Thread {thread_id!r:.200} not found.")


def thread_moved(thread_id: str, seen: str) -> ThreadMovedError:
    return ThreadMovedError(
        f"Thread {thread_id!r} has been continued from checkpoint {seen!r:.100} already, so "
        "nothing was changed. Read the thread again to see where it stands."
    )
