"""The log over a set of tables: opens threads for reading and writing, and lists them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from heapq import merge
from itertools import groupby
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import convert

from perdure._io import forks
from perdure._io.sync import SYNC, drive
from perdure._model.cached import cached_property
from perdure._model.constants import IDENTITY
from perdure._model.errors import StorageError, ThreadBusyError
from perdure._model.ids import checked_key, digest
from perdure._model.ports import IO, Holder, Storable
from perdure._model.records import (
    NOTHING,
    PARKED,
    Ending,
    Failure,
    GraphIdentity,
    Status,
    ThreadInfo,
)
from perdure._storage import contexts, live
from perdure._storage.blobs import Damaged, check_key, seal, unseal
from perdure._storage.codec.freeze import Freezer, Serializer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MALFORMED
from perdure._storage.keys import encrypts
from perdure._storage.migrations.records import upgraded_failure
from perdure._storage.reader import RowReader
from perdure._storage.recent import Recent
from perdure._storage.tables import (
    STORED,
    Batch,
    Claim,
    Cursor,
    Listing,
    Reach,
    Release,
    Tables,
    ThreadRow,
    busy,
    recency,
)
from perdure._storage.writer import RowWriter

if TYPE_CHECKING:
    from perdure._model.limits import Limiter
    from perdure._storage.queue.events import Events
    from perdure._storage.queue.runs import Queue, QueuedRun
    from perdure._storage.rows import Rows

T = TypeVar("T")

_PAGE = 100
_SHARED_LOOK = 0.05  # seconds


class _NoGraph:
    """Stands in for the graph and the run, in an edit."""

    label = ""
    classes = NOTHING
    new_thread: object = None

    async def surrender(self, io: IO, rehearse: object) -> bool:
        return False

    async def rehearse(self, writer: object) -> None:
        """Edits are the operator's, and nothing in the thread refuses them."""

    def cancel(self) -> None:
        """An edit is over at once."""


NO_GRAPH = _NoGraph()  # reads the classes that are imported, where None would read plain data


class RowLog:
    def __init__(self, tables: Tables, serde: Serializer | None = None) -> None:
        self.tables = tables
        self.serde = serde
        self.recent = Recent()
        # Called, on any thread, when this process has queued a run or, with None, cancelled one.
        self.listeners: list[Callable[[QueuedRun | None], None]] = []
        self.child_graphs: dict[str, Any] = {}  # that have been spawned in this process, by name
        self.records_all = False  # the runs of graphs that leave `record` open
        self._cancelling: list[int] = []
        self._look_at = 0.0
        self._editing = threading.RLock()  # edits wait for each other, and not for runs
        forks.register(self, in_child=RowLog._forget_other_threads)

    def _forget_other_threads(self) -> None:
        self.recent, self._editing = Recent(), threading.RLock()

    @property
    def keeps_in_clear(self) -> bool:
        """Whether what it stores reaches a disk without encryption."""
        database = self.tables.database
        return database is not None and database.file != "" and not encrypts(self.serde)

    @cached_property
    def rows(self) -> Rows:
        """The tables beside the log's."""
        from perdure._storage.rows import Rows

        if (database := self.tables.database) is None:
            raise TypeError(
                "Only SQLite and Postgres have a queue, and this saver is in memory. Use "
                "connect('app.db') or connect(':memory:'), or go on with invoke."
            )
        return Rows(database, self.serde)

    @cached_property
    def queue(self) -> Queue:
        """Its tables are created when it is first used."""
        from perdure._storage.queue.runs import Queue

        return Queue(self.rows, self.events, self.announce)

    @cached_property
    def events(self) -> Events:
        from perdure._storage.queue.events import Events

        return Events(self.rows)

    @cached_property
    def limiter(self) -> Limiter:
        from perdure._storage.limits.broker import Broker

        return Broker(self.tables)

    def awaits_queue(self) -> bool:
        """Whether any thread has a queued run, or had one that failed. It creates no table."""
        return bool(self.tables.threads("queue", None, 1))

    def announce(self, run: QueuedRun | None) -> None:
        for listener in list(self.listeners):
            listener(run)

    def reader(self, thread_id: str, graph: Storable | None) -> RowReader:
        return RowReader(self, thread_id, graph)

    async def writer(self, io: IO, thread_id: str, graph: Storable, holder: Holder) -> RowWriter:
        def look() -> tuple[RowWriter, Holder | None]:
            row, owner = self._inspect(thread_id)
            writer = RowWriter(self, thread_id, graph, holder, row)
            if io.is_async and writer.background and owner is None:
                writer.read_signals()
            return writer, owner

        async def rehearse() -> None:
            await holder.rehearse((await self.call(io, look))[0])

        if isinstance(holder.new_thread, ThreadRow):
            return RowWriter(self, thread_id, graph, holder, holder.new_thread)
        writer, owner = await self.call(io, look)
        if owner is not None and await owner.surrender(io, rehearse):
            writer, owner = await self.call(io, look)
        if owner is not None:
            raise busy(thread_id)
        return writer

    @contextmanager
    def editing(self, thread_id: str, touch: bool = True) -> Iterator[RowWriter]:
        """Hold a thread for an edit that is no run. Unless `touch`, it does not count as use."""
        with self._editing:
            writer = drive(self.writer(SYNC, thread_id, NO_GRAPH, NO_GRAPH))
            completed = False
            try:
                yield writer
                completed = True
            finally:
                writer.close_edit(completed, touch)

    def send(
        self, thread_id: str, graph: Storable | None, name: str, payload: Any, key: str | None
    ) -> None:
        once = None if key is None else digest(repr((name, checked_key(key))))
        freezer = Freezer(graph.classes if graph else {}, self.serde)
        tree = freezer.freeze_as(f"the payload of signal {name!r}", payload)
        for row in self.tables.newest(thread_id, "", None, 1):
            check_key(row.body, self.serde)  # or the thread would get a signal that it cannot read
        self.tables.send(thread_id, name, seal(tree, self.serde), once)

    def cancel(self, thread_id: str) -> bool:
        """Cancel the thread's live and queued runs, and its waking. False if it has none.

        A live run stops when it next looks, and keeps what it has finished.
        """
        queued = []
        if (row := self.tables.thread(thread_id)) is not None and row.queued_for is not None:
            from perdure._storage.queue.ending import cancel

            # The last first, or the next would start as soon as the first has stopped.
            queued = [cancel(self, run) for run in reversed(self.queue.unfinished(thread_id))]
        return any([self._stop(thread_id), *queued, self.cancel_children(thread_id)])

    def has_children(self, thread_id: str, open: bool = False) -> bool:
        return bool(self.tables.children(thread_id, "", 1, open))

    def children(self, thread_id: str, open: bool = False) -> Iterator[ThreadRow]:
        after = ""
        while rows := self.tables.children(thread_id, after, _PAGE, open):
            yield from rows
            after = rows[-1].thread_id

    def cancel_children(self, thread_id: str) -> bool:
        """Those that it has spawned. They go on if the thread does."""
        if self.tables.database is None or not self.has_children(thread_id, open=True):
            return False
        unbegun = self.queue.spawns.cancel(thread_id)
        return any([*map(self.cancel, self.queue.spawns.unfinished_threads(thread_id)), unbegun])

    def _stop(self, thread_id: str) -> bool:
        while (row := self.tables.thread(thread_id)) is not None:
            if row.status != "running" and row.wake_at is None:
                break
            if row.status == "running" and live.is_alive(self.tables, row.run):
                if self.tables.cancel(thread_id, row.run):
                    self.tell_cancelled(row.run)
                    return True
                continue
            with suppress(ThreadBusyError):
                with self.editing(thread_id) as writer:
                    writer.thread.stop()
                return True
        return False

    def tell_cancelled(self, token: int | None) -> None:
        """Spares a run of this process the wait for its next look."""
        live.holders.get(token or 0, NO_GRAPH).cancel()
        self.announce(None)

    async def is_cancelling(self, io: IO, run: int) -> bool:
        """One look serves all the runs that ask at about the same time."""
        if monotonic() >= self._look_at:
            self._look_at = monotonic() + _SHARED_LOOK
            self._cancelling = await self.call(io, self.tables.cancelling)
        return run in self._cancelling

    def delete(self, thread_id: str, reach: Reach = "all") -> None:
        with self.editing(thread_id) as writer:
            writer.delete(reach)

    def delete_as_read(self, thread_id: str, row: ThreadRow | None, reach: Reach) -> None:
        """With its children. Raises `busy` unless the thread's token is still that of `row`."""
        if row is not None and reach == "idle" and row.queued_for is not None:
            raise busy(thread_id)
        if row is not None and self.has_children(thread_id):
            if self.tables.database is not None:
                self.queue.spawns.cancel(thread_id)
            self._delete_children(thread_id)
        self.tables.delete(thread_id, row and row.run, reach)
        self.recent.forget(thread_id)

    def _delete_children(self, thread_id: str) -> None:
        """A live one is fenced off, as it would be by a takeover."""
        while rows := self.tables.children(thread_id, "", _PAGE, False):
            for row in rows:
                self._delete_children(row.thread_id)
                with suppress(ThreadBusyError):  # the next round has its new token
                    self.tables.delete(row.thread_id, row.run, "child")
                self.recent.forget(row.thread_id)

    async def call(self, io: IO, function: Callable[..., T], *args: Any) -> T:
        """One that uses the tables, off the event loop if they block."""
        return await io.blocking(function, *args) if self.tables.blocks else function(*args)

    def _inspect(self, thread_id: str) -> tuple[ThreadRow | None, Holder | None]:
        """The thread's row, and the run of this process that holds it, if one does."""
        row = self.tables.thread(thread_id)
        if row is None or row.status != "running":
            return row, None
        if (owner := live.holders.get(row.run)) is not None:
            return row, owner
        if self.tables.alive(row.run):
            raise busy(thread_id)
        if self.tables.thread(thread_id) != row:  # it ended as we looked, and did not crash
            return self._inspect(thread_id)
        # Fence the old run off before reading, in case it only seems dead and writes again.
        token, kept = self.tables.new_run(), (row.owner, row.settings, row.crashes)
        parked: Any = None if row.queued_for is None else "wake"
        claim = Claim(row.run, row.graph, row.context, row.updated_at, *kept, parked=parked)
        # A run that was being cancelled has stopped, if not in the way that it was asked to.
        release = Release("stopped", None, row.updated_at) if row.cancelling else None
        self.tables.write(Batch(thread_id, token, claim, release=release))
        if release is not None:
            return self._inspect(thread_id)
        return row._replace(run=token), None

    def thread(self, thread_id: str) -> ThreadInfo | None:
        row = self.tables.thread(thread_id)
        return None if row is None else self.info(row)

    def threads(
        self, status: Status | None = None, after: Cursor | None = None
    ) -> Iterator[ThreadInfo]:
        """The most recently updated first, fetched a page at a time."""
        stored = STORED if status is None else ("running" if status == "crashed" else status,)
        rows = self.listed(stored, after)
        return (info for info in map(self.info, rows) if status in (None, info.status))

    def listed(
        self, listings: Iterable[Listing], after: Cursor | None = None, owner: str | None = None
    ) -> Iterator[ThreadRow]:
        """Each thread once, the most recently updated first."""
        rows = merge(
            *(self._rows(one, after, owner) for one in listings), key=recency, reverse=True
        )
        return (next(same) for _, same in groupby(rows, recency))

    def _rows(
        self, status: Listing, after: Cursor | None, owner: str | None
    ) -> Iterator[ThreadRow]:
        while rows := self.tables.threads(status, after, _PAGE, owner):
            yield from rows
            if len(rows) < _PAGE:
                return
            after = recency(rows[-1])

    def held(self, graphs: Container[str]) -> list[ThreadInfo]:
        """The running and the crashed threads of these graphs."""
        return [self.info(row) for row in self._rows("running", None, None) if row.graph in graphs]

    def owned(self, owner: str) -> list[ThreadInfo]:
        return [self.info(row) for row in self.tables.owned(owner)]

    def park(self, thread_id: str, reason: str) -> None:
        """Mark a crashed thread as failed, so that workers leave it alone."""
        with self.editing(thread_id) as writer:
            if writer.thread.status == "crashed":
                writer.close_now(Ending("error", Failure(reason, "", PARKED)))

    def due(self, graph: str, now: float, limit: int) -> list[ThreadInfo]:
        return [self.info(row) for row in self.tables.due(graph, now, limit)]

    def info(self, row: ThreadRow) -> ThreadInfo:
        status: Status = row.status
        if status == "running" and not live.is_alive(self.tables, row.run):
            now = self.tables.thread(row.thread_id)
            if now is not None and now != row:
                return self.info(now)
            status = "crashed"
        settings = self.settings_of(row)
        return ThreadInfo(
            row.thread_id,
            status,
            row.graph,
            row.created_at,
            row.updated_at,
            self.failure(row.start_error or row.error),
            context_withheld=row.context == contexts.WITHHELD or "withheld" in settings,
            owner=row.owner,
            wake_at=None if row.status == "running" else row.wake_at,
            crashes=row.crashes,
            cancelling=row.cancelling and row.status == "running",
            identity=GraphIdentity(*settings[IDENTITY]) if IDENTITY in settings else None,
            queued_for=row.queued_for,
            uses_queue=row.queued_for is not None or row.queue_revision > 0,
            failed_to_start=row.start_error is not None,
            temporary=row.temporary,
            parent=row.parent,
            asked_at=row.asked_at if status == "paused" else None,
        )

    def failure(self, blob: bytes | None) -> Failure | None:
        if blob is None:
            return None
        with suppress(Damaged, StorageError, *MALFORMED):
            return convert(upgraded_failure(Thawer(None).thaw(unseal(blob, self.serde))), Failure)
        return Failure("(its stored error cannot be read)", "")

    def sealed_failure(self, failure: Failure | None) -> bytes | None:
        return failure and seal(Freezer({}, self.serde).freeze(list(failure)), self.serde)

    def settings_of(self, row: ThreadRow) -> Any:
        """As a tree, in which text and plain data are themselves."""
        with suppress(Damaged, StorageError, *MALFORMED):
            return {} if row.settings is None else dict(unseal(row.settings, self.serde))
        return {"withheld": True}
