"""What the engine needs from the world: a way to wait, a clock, and a log.

Logic that waits is written once, as a coroutine that takes an `IO`. Under the sync driver no
`IO` method suspends, so the same coroutine runs to its end without an event loop.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from perdure._model.limits import Limiter
from perdure._model.records import (
    Checkpoint,
    Ending,
    Failure,
    QueuedAnswer,
    QueuedStart,
    Saved,
    TaskRecord,
    ThreadState,
)

if TYPE_CHECKING:
    from perdure._model.crossings import RecordedCall

T = TypeVar("T")


class IO(Protocol):
    is_async: bool

    async def blocking(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call a function that waits for a disk or a network."""

    async def sleep(self, seconds: float) -> None: ...


class Clock(Protocol):
    def time_ns(self) -> int: ...

    def random(self) -> float:
        """A number in [0, 1)."""


class Storable(Protocol):
    """What a log must know about the graph whose values it stores."""

    @property
    def label(self) -> str:
        """The graph's name or, if it has none, a fingerprint of its nodes and keys."""

    @property
    def classes(self) -> Mapping[str, type]:
        """The classes that the graph's annotations reach, by `module:qualname`."""


class Entry(NamedTuple):
    """One checkpoint of a history, whose values are decoded only on demand."""

    id: str
    metadata: Mapping[str, Any]  # with `source`, `step` and `parents`
    read: Callable[[], Saved]


class Reader(Protocol):
    """The stored history of one thread."""

    async def load(self, io: IO, ns: str, id: str | None = None) -> Saved | None:
        """The checkpoint with this id, or the newest."""

    async def newest(self, io: IO, ns: str, before: str | None = None) -> str | None:
        """The id of the newest checkpoint, or of the newest that is older than `before`."""

    async def page(self, io: IO, ns: str, before: str | None, limit: int) -> list[Entry]:
        """Up to `limit` checkpoints older than `before`, newest first."""


class Writer(Reader, Protocol):
    """One run's exclusive hold on a thread.

    Staging encodes at once and touches no database; any thread may stage task records. `flush`
    writes all that is staged in one transaction. The first flush claims the thread, so a run
    that is refused before then changes nothing.
    """

    thread: ThreadState
    no_signals_before: float  # `known_signal` misses none that came before this time
    records_calls: bool  # its run is recorded from its first step
    background: bool  # whether flushing on another thread is safe and worth while

    def stored_context(self) -> Any:
        """The context of the thread's last run, or None if none was stored."""

    @property
    def withholds_context(self) -> bool:
        """Whether that run had a context that could not be stored."""

    def stage_context(self, context: Any) -> None: ...

    def stored_settings(self) -> Mapping[str, Any]:
        """The options of the thread's last call, for a worker to go on with."""

    def stage_settings(self, settings: Mapping[str, Any]) -> None: ...

    def stored_spending(self) -> Any: ...

    def stage_spending(self, spending: Any) -> None:
        """What the thread has used of its budget, as plain data."""

    async def signal(self, io: IO, name: str) -> tuple[int, Any] | None:
        """The (number, payload) of the oldest signal of this name that nobody has taken."""

    def known_signal(self, name: str) -> tuple[int, Any] | None:
        """The same, but only among those that were waiting when an async run began. No I/O."""

    def stage_taken(self, signal: int, at: Checkpoint, key: str, encoded: object) -> None:
        """`stage_record`, and the removal of a signal in the same transaction."""

    async def with_origin(self, io: IO, after: str) -> list[TaskRecord]:
        """The records that have an origin, of subgraph checkpoints newer than `after`, in order."""

    async def awaits_children(self, io: IO, spawn_id: str) -> bool:
        """Whether the task that made this spawn has nothing to do but wait."""

    def was_recorded(self, at: Checkpoint) -> bool: ...

    def encode_call(self, at: Checkpoint, call: RecordedCall) -> object: ...

    def stage_call(self, at: Checkpoint, encoded: object) -> None: ...

    async def cancel_children(self, io: IO) -> None: ...

    async def cancelled(self, io: IO) -> bool:
        """Whether someone has asked for this run to stop."""

    def stage_checkpoint(self, checkpoint: Checkpoint, closes: bool) -> None:
        """`closes` says that the checkpoint is the outcome of its parent's tasks."""

    def copy(self, value: T, kept: Iterable[Any] = ()) -> T:
        """`value` with nothing in it that the run stores and others can edit, but those `kept`."""

    def encode_record(self, at: Checkpoint, record: TaskRecord) -> object: ...

    def decode_record(self, at: Checkpoint, encoded: object) -> TaskRecord: ...

    def stage_record(self, at: Checkpoint, key: str, encoded: object) -> None: ...

    def forget(self, checkpoint: Checkpoint) -> None:
        """Drop what was kept for writing on from a subgraph's last checkpoint."""

    @property
    def backlog(self) -> int:
        """How many records are staged."""

    async def flush(self, io: IO) -> None: ...

    async def close(self, io: IO, ending: Ending | None) -> None:
        """Flush, and give the thread up. With no ending, write nothing more."""


class QueueWriter(Writer, Protocol):
    """That of one of our own savers."""

    run: int  # its token

    def stored_failure(self) -> Failure | None:
        """Why the thread's last run failed."""

    def encoded_records(self, at: Checkpoint) -> dict[str, object]:
        """Those of an open step."""

    async def queued_answers(self, io: IO) -> list[QueuedAnswer]: ...

    async def note_answered(self, io: IO, answer: QueuedAnswer) -> None:
        """The log has it, so its run must not give it again."""

    def stage_queued(self, start: QueuedStart, leaves_end: bool) -> None:
        """Claim this queued run with the thread, and note when its input has been stored.

        If it `leaves_end`, the last write of a run that is done may be left to its worker.
        """


class Holder(Protocol):
    """The run behind a `Writer`, as another run in the same process sees it."""

    new_thread: object  # see `QueuedStart`

    async def surrender(self, io: IO, rehearse: Callable[[], Awaitable[None]]) -> bool:
        """Give the thread up if the run has been left, or is a stream that the caller reads.

        Before such a stream ends, `rehearse` may refuse the new call by raising.
        """

    async def rehearse(self, writer: Writer) -> None:
        """Raise whatever would refuse this run's call. `writer` is never flushed."""

    def cancel(self) -> None:
        """Start no more work."""


class Log(Protocol):
    def reader(self, thread_id: str, graph: Storable | None) -> Reader: ...

    async def writer(self, io: IO, thread_id: str, graph: Storable, holder: Holder) -> Writer:
        """Raises `ThreadBusyError` if the thread has a live run."""

    def send(
        self, thread_id: str, graph: Storable | None, name: str, payload: Any, key: str | None
    ) -> None:
        """Queue a signal, unless one had its name and `key`. The thread is woken if it waits."""

    @property
    def limiter(self) -> Limiter: ...

    def cancel(self, thread_id: str) -> bool:
        """Stop the thread's live and queued runs, and its waking. False if it has none."""


async def either(
    io: IO, sync: Callable[..., T], asynchronous: Callable[..., Awaitable[T]], /, *args: Any
) -> T:
    """Call whichever of two twin methods suits the driver."""
    return await asynchronous(*args) if io.is_async else sync(*args)
