"""What a node can learn about the run that it is part of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Generic, Protocol

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from perdure._memory.memory import Memory

ContextT = TypeVar("ContextT", default=None)
StreamWriter = Callable[[Any], None]
"""The type of a node's `writer`, which sends a value to the stream mode `custom`."""


@dataclass(frozen=True, slots=True)
class ExecutionInfo:
    """Which attempt of which task is running."""

    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: str | None = None
    run_id: str | None = None
    node_attempt: int = 1
    node_first_attempt_time: float | None = None

    def patch(self, **overrides: Any) -> ExecutionInfo:
        """Returns a copy with these fields replaced."""
        return replace(self, **overrides)


class BaseUser(Protocol):
    """The caller, as a server's authentication describes them."""

    @property
    def identity(self) -> str:
        """The user's id, as the server's authentication gave it."""


@dataclass(frozen=True, slots=True)
class ServerInfo:
    """The assistant and user that a server runs the graph for."""

    assistant_id: str
    graph_id: str
    user: Any = None


class RunControl:
    """Lets any thread ask a run to stop before its next step."""

    __slots__ = ("_reason",)

    def __init__(self) -> None:
        self._reason: str | None = None

    def request_drain(self, reason: str = "shutdown") -> None:
        """Asks the run to stop between two steps. Its call then raises `GraphDrained`."""
        self._reason = reason

    @property
    def drain_requested(self) -> bool:
        """Whether the run has been asked to stop."""
        return self.drain_reason is not None

    @property
    def drain_reason(self) -> str | None:
        """The reason that `request_drain` was given, or None before it is called."""
        return self._reason


def discard(_chunk: Any = None) -> None:
    """The stream writer, and the heartbeat, when nobody listens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime(Generic[ContextT]):
    """Passed to a node that has a parameter named `runtime`."""

    context: ContextT = None  # type: ignore[assignment]
    store: Any = None
    stream_writer: StreamWriter = discard
    heartbeat: Callable[[], None] = discard
    previous: Any = None
    execution_info: ExecutionInfo | None = None
    server_info: ServerInfo | None = None
    control: RunControl | None = None
    user_id: str | None = None  # the owner of the thread

    @property
    def memory(self) -> Memory:
        """What is remembered about this run's user, and about nobody else."""
        from perdure._memory.memory import memory_of_run

        return memory_of_run(self.store, self.user_id)

    def merge(self, other: Runtime[ContextT]) -> Runtime[ContextT]:
        """This runtime, with every field that `other` sets taken from there."""
        given = ((field, getattr(other, field.name)) for field in fields(other))
        return replace(self, **{f.name: value for f, value in given if value is not f.default})

    def override(self, **overrides: Any) -> Runtime[ContextT]:
        """Returns a copy with these fields replaced."""
        return replace(self, **overrides)

    def patch_execution_info(self, **overrides: Any) -> Runtime[ContextT]:
        """Returns a copy in whose `execution_info` these fields are replaced."""
        if self.execution_info is None:
            raise RuntimeError("Cannot patch execution_info before it has been set by a run.")
        return replace(self, execution_info=self.execution_info.patch(**overrides))

    @property
    def drain_requested(self) -> bool:
        """Whether the run has been asked to stop, so that a long node can end early."""
        return self.drain_reason is not None

    @property
    def drain_reason(self) -> str | None:
        """Why the run has been asked to stop, or None if it has not."""
        return self.control.drain_reason if self.control else None


DEFAULT_RUNTIME: Runtime[Any] = Runtime()
"""The runtime of code that no graph runs: it has no context or store, and its writer discards."""
