"""What the log asks of a database: tables of opaque rows, and one fenced write."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from msgspec import Struct, field

from perdure._model.errors import StaleRunError, ThreadBusyError, UnknownCheckpointError
from perdure._model.records import Status

if TYPE_CHECKING:
    from perdure._storage.sql import Database

STORED: tuple[Status, ...] = ("done", "error", "paused", "stopped", "running")  # by runs
# Threads are listed by their status or, as "queue", if a queued run waits or has failed to start.
Listing = Status | Literal["queue"]

_LARGE = 2**20  # bytes of a batch

Cursor = tuple[float, str]  # a place in a list of threads: (updated_at, thread_id)
# What a deletion takes: "all", or that only if the thread is "idle" with no run queued, or just the
# "log", which leaves a thread with metadata or queued runs as a new one. A "child" goes whole, and
# is erased with its parent.
Reach = Literal["all", "child", "idle", "log"]


class ThreadRow(NamedTuple):
    thread_id: str
    run: int  # the token of the run that holds the thread, or held it last
    status: Status
    graph: str
    created_at: float
    updated_at: float
    context: bytes | None
    error: bytes | None
    owner: str | None = None
    settings: bytes | None = None
    spending: bytes | None = None
    wake_at: float | None = None
    crashes: int = 0
    cancelling: bool = False
    queued_for: float | None = None  # when the first of its unfinished queued runs is due
    queue_revision: int = 0  # rises whenever a run that was read from its queue may not start
    start_error: bytes | None = None  # of a queued run that failed before it claimed the thread
    temporary: bool = False
    parent: str | None = None
    asked_at: float | None = None


def recency(row: ThreadRow) -> Cursor:
    return row.updated_at, row.thread_id


class Row(NamedTuple):
    """A checkpoint. Its state is a delta against `parent`, or whole if `base` is its own id."""

    ns: str
    id: str
    parent: str | None
    base: str
    source: Any
    body: bytes


class CheckpointRef(NamedTuple):
    """A checkpoint's place in its thread, without its body."""

    ns: str
    id: str
    parent: str | None
    base: str
    size: int  # of the body


class TaskRow(NamedTuple):
    """The record of a task whose step is open. Closing the step moves it into the next Row."""

    ns: str
    checkpoint: str
    key: str
    body: bytes


class SignalRow(NamedTuple):
    number: int
    name: str
    body: bytes


class Claim(NamedTuple):
    """Takes a thread over, and clears its error and its waking time.

    One whose run is being cancelled is taken only by a batch that `stops` it.
    """

    after: int | None  # the token that the thread must still have; None if it must not exist
    graph: str
    context: bytes | None
    at: float
    owner: str | None = None
    settings: bytes | None = None
    crashes: int = 0
    was_empty: bool = False  # the thread exists, and no run has written to it
    parent: str | None = None  # of a thread that it creates
    # The thread's parked runs become due, or are cancelled too. With "none", it must have none.
    parked: Literal["none", "wake", "cancel"] | None = None


class QueuedClaim(NamedTuple):
    """Marks a queued run as held by the batch's token."""

    run_id: str
    attempt: int
    revision: int  # that the thread's queue must still have, if the batch claims the thread
    applied: bool  # its input or its answer is stored, with this batch at the latest


class Release(NamedTuple):
    status: Status
    error: bytes | None
    at: float
    wake_at: float | None = None  # if it is set, a signal since the claim brings it forward
    asked_at: float | None = None
    owes_events: bool = False


class Batch(Struct):
    """Written whole or not at all: the claim first, and the release last."""

    thread_id: str
    run: int
    claim: Claim | None = None
    checkpoints: list[Row] = field(default_factory=list)
    tasks: list[TaskRow] = field(default_factory=list)
    queued_run: QueuedClaim | None = None
    needs: list[tuple[str, str]] = field(default_factory=list)  # checkpoints that must still exist
    closed: list[tuple[str, str]] = field(default_factory=list)  # steps whose task rows go
    removed: list[tuple[str, str]] = field(default_factory=list)  # checkpoints, with their tasks
    taken: list[int] = field(default_factory=list)  # signals
    queued: list[tuple[str, bytes]] = field(default_factory=list)  # signals: (name, body)
    spending: bytes | None = None  # empty to clear it
    progressed: bool = False  # sets `crashes` back to 0
    release: Release | None = None

    @property
    def only_adds(self) -> bool:
        """Whether it holds nothing but checkpoints and task records."""
        return self.spending is None and not (
            self.claim
            or self.queued_run
            or self.release
            or self.needs
            or self.closed
            or self.removed
            or self.taken
            or self.queued
            or self.progressed
        )

    @property
    def stops(self) -> bool:
        """Whether it leaves the thread as a cancel asks."""
        release = self.release
        return release is not None and release.status == "stopped" and release.wake_at is None

    @property
    def size(self) -> int:
        return sum([len(r.body) for r in self.checkpoints] + [len(t.body) for t in self.tasks])

    @property
    def goes_alone(self) -> bool:
        """It shares no commit if it may have to be rolled back, or would keep others waiting."""
        return bool(self.needs or self.removed) or self.size > _LARGE

    @property
    def empty(self) -> bool:
        return not self.checkpoints and not self.tasks and self.only_adds


class Upkeep(Struct):
    """Drops history, or stores the same content anew: whole or not at all.

    It leaves the thread's token, status and age alone, so a run that has read the thread can
    still claim it. Each pair is a row as it was read, and what replaces it.
    """

    thread_id: str
    run: int | None  # the token that the thread must still have; None if only signals change
    checkpoints: list[tuple[Row, Row]] = field(default_factory=list)
    tasks: list[tuple[TaskRow | None, TaskRow]] = field(default_factory=list)
    removed: list[tuple[str, str]] = field(default_factory=list)  # checkpoints, with their tasks
    signals: list[SignalRow] = field(default_factory=list)  # new bodies, unless they were taken
    fields: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)  # of `SEALED`


SEALED = ("context", "error", "settings", "spending")  # the thread's own fields that are blobs
ALL = 2**31 - 1  # as the limit of a listing
LAST = "\U0010ffff"  # sorts after every id


class Tables(Protocol):
    """Any thread may call any method."""

    blocks: bool  # whether calls wait for a disk or a network
    where: str  # for messages

    @property
    def database(self) -> Database | None:
        """None if the tables are in memory, and so have no queue."""

    def thread(self, thread_id: str) -> ThreadRow | None: ...

    def threads(
        self, status: Listing, after: Cursor | None, limit: int, owner: str | None = None
    ) -> list[ThreadRow]:
        """The most recently updated first."""

    def thread_ids(self) -> list[str]:
        """Of all threads at one moment, which a listing by status and age is not."""

    def due(self, graph: str, now: float, limit: int) -> list[ThreadRow]:
        """Threads of `graph` whose waking time has come and that no run holds, earliest first."""

    def owned(self, owner: str) -> list[ThreadRow]:
        """A user's threads, oldest first."""

    def children(self, thread_id: str, after: str, limit: int, open: bool) -> list[ThreadRow]:
        """In the order of their ids. If `open`, only those that run, pause or are queued."""

    def namespaces(self, thread_id: str) -> list[str]: ...

    def newest(self, thread_id: str, ns: str, before: str | None, limit: int) -> list[Row]:
        """Newest first."""

    def span(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        """The checkpoints with ids from `first` to `last`, both included."""

    def successor(self, thread_id: str, ns: str, id: str) -> Row | None:
        """The checkpoint that closed the step of checkpoint `id`."""

    def later_successors(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        """Those after `last` that closed the step of one from `first` to `last`, oldest first."""

    def tasks(self, thread_id: str, ns: str, first: str, last: str) -> list[TaskRow]: ...

    def write(self, batch: Batch) -> None:
        """Raises `busy` if the claim comes too late, and `stale` if the run has lost the thread."""

    def outline(self, thread_id: str) -> list[CheckpointRef]:
        """Every checkpoint, by namespace and then oldest first."""

    def upkeep(self, change: Upkeep) -> None:
        """Raises `busy` if the token or a row is no longer what was read."""

    def signalled(self) -> list[str]:
        """The threads that have signals waiting, whether or not they exist."""

    def delete(self, thread_id: str, after: int | None, reach: Reach = "all") -> None:
        """Remove a thread and its signals. Raises `busy` unless its token is still `after`."""

    def erase_deleted(self, at_any_cost: bool = False) -> None:
        """Remove what is left of deleted rows from an SQLite file."""

    def send(self, thread_id: str, name: str, body: bytes, digest: str | None = None) -> None:
        """Queue a signal, once for each `digest`. The thread need not exist.

        If it runs or waits to wake, it is due.
        """

    def signals(self, thread_id: str, name: str | None, limit: int) -> list[SignalRow]:
        """Oldest first."""

    def cancel(self, thread_id: str, run: int) -> bool:
        """Ask `run` to stop. False if it no longer holds the thread."""

    def cancelling(self) -> list[int]:
        """The runs that hold a thread and have been asked to stop."""

    def new_run(self) -> int:
        """A token that no other run has had."""

    def hold(self, run: int) -> None:
        """Show other processes that `run` is alive, until `drop` or the death of this one."""

    def drop(self, run: int) -> None:
        """Safe to call again, and at whatever point an earlier call or `hold` was interrupted."""

    def released(self, run: int) -> None:
        """`run` has let its thread go in a commit that was not made by `write`."""

    def alive(self, run: int) -> bool:
        """Whether another process holds `run`."""

    def close(self) -> None: ...


Settle = Callable[[BaseException | None], None]
# Tables may offer `submit`: `write`, for an event loop. The write goes on whatever becomes of its
# caller, and `Settle` is told the outcome first, on any thread. If `submit` itself raises, the
# write has been settled already, or never will be sent or settled.
Submit = Callable[[Batch, Settle], Awaitable[None]]


def busy(thread_id: str) -> ThreadBusyError:
    return ThreadBusyError(
        f"Thread {thread_id!r} is busy with another run, so this call changed nothing. "
        "Try again when that run has ended, or use another thread_id."
    )


def pruned(thread_id: str) -> UnknownCheckpointError:
    return UnknownCheckpointError(
        f"The checkpoint of thread {thread_id!r} that this call starts from has just been "
        "pruned. get_state_history lists those that the thread has."
    )


def stale(thread_id: str) -> StaleRunError:
    return StaleRunError(
        f"Thread {thread_id!r} has been taken over or deleted since this run began, so the run "
        "may write no more. get_state shows where the thread stands now."
    )
