"""What the log asks of a database: three tables of opaque rows, and one fenced write."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from perdure._model.errors import StaleRunError, ThreadBusyError
from perdure._model.records import Status

FORMAT = 1


class ThreadRow(NamedTuple):
    thread_id: str
    run: int  # the token of the run that holds the thread, or held it last
    status: Status
    graph: str
    created_at: float
    updated_at: float
    context: bytes | None
    error: bytes | None


class Row(NamedTuple):
    """A checkpoint. Its state is a delta against `parent`, or whole if `base` is its own id."""

    ns: str
    id: str
    parent: str | None
    base: str
    source: Any
    body: bytes


class TaskRow(NamedTuple):
    """The record of a task whose step is open. Closing the step moves it into the next Row."""

    ns: str
    checkpoint: str
    key: str
    body: bytes


class Claim(NamedTuple):
    after: int | None  # the token that the thread must still have; None if it must not exist
    graph: str
    context: bytes | None
    at: float


class Release(NamedTuple):
    status: Status
    error: bytes | None
    at: float


@dataclass(slots=True)
class Batch:
    """Written in the order of its fields, whole or not at all."""

    thread_id: str
    run: int
    claim: Claim | None = None
    checkpoints: list[Row] = field(default_factory=list)
    tasks: list[TaskRow] = field(default_factory=list)
    closed: list[tuple[str, str]] = field(default_factory=list)  # steps whose task rows go
    release: Release | None = None


class Tables(Protocol):
    """Any thread may call any method."""

    blocks: bool  # whether calls wait for a disk or a network
    where: str  # for messages

    def thread(self, thread_id: str) -> ThreadRow | None: ...

    def threads(self, after: ThreadRow | None, limit: int) -> list[ThreadRow]:
        """The most recently updated first."""

    def namespaces(self, thread_id: str) -> list[str]: ...

    def newest(self, thread_id: str, ns: str, before: str | None, limit: int) -> list[Row]:
        """Newest first."""

    def span(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        """The checkpoints with ids from `first` to `last`, both included."""

    def successor(self, thread_id: str, ns: str, id: str) -> Row | None:
        """The checkpoint that closed the step of checkpoint `id`."""

    def tasks(self, thread_id: str, ns: str, first: str, last: str) -> list[TaskRow]: ...

    def write(self, batch: Batch) -> None:
        """Raises `busy` if the claim comes too late, and `stale` if the run has lost the thread."""

    def delete(self, thread_id: str, run: int) -> None:
        """Remove a thread that `run` holds."""

    def hold(self, run: int) -> None:
        """Show other processes that `run` is alive, until `drop` or the death of this one."""

    def drop(self, run: int) -> None: ...

    def alive(self, run: int) -> bool:
        """Whether another process holds `run`."""

    def close(self) -> None: ...


def busy(thread_id: str) -> ThreadBusyError:
    return ThreadBusyError(
        f"Thread {thread_id!r} is busy with another run, so this call changed nothing. "
        "Try again when that run has ended, or use another thread_id."
    )


def stale(thread_id: str) -> StaleRunError:
    return StaleRunError(
        f"Thread {thread_id!r} has been taken over or deleted since this run began, so the run "
        "may write no more. get_state shows where the thread stands now."
    )
