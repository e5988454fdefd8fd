"""Writes batches. Those that arrive while others are being committed share the next commit."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from perdure._drive.sync import pool
from perdure._storage.postgres import bulk
from perdure._storage.postgres.database import REPEATED, PostgresDatabase
from perdure._storage.postgres.link import LOCKED
from perdure._storage.postgres.presence import EVICT, Presence
from perdure._storage.postgres.wire import SILENT, Fault, Wire, rows
from perdure._storage.sql import statements
from perdure._storage.tables import Batch, Settle, busy, stale

_LANES = 2  # commits under way at once
_MOST_BATCHES = 256  # in one commit
_ONE_PIECE = 2048  # bytes that, with the longest names and SQL, stay within libpq's 8 KB buffer
_LARGE = 2**20  # bytes from which a batch goes alone, so that nobody waits behind it

_OPEN = b"SELECT pg_advisory_xact_lock_shared($1), set_config('lock_timeout', '500', true)"


class _Write:
    __slots__ = ("batch", "error", "future", "settle")

    def __init__(self, batch: Batch, settle: Settle, future: asyncio.Future[None] | None) -> None:
        self.batch, self.settle, self.future = batch, settle, future
        self.error: BaseException | None = None


class Committer:
    def __init__(self, database: PostgresDatabase, presence: Presence) -> None:
        self._db, self._presence = database, presence
        self._queue: list[_Write] = []
        self._lanes = 0
        self._lock = threading.RLock()
        self._here = threading.local()

    def write(self, batch: Batch) -> None:
        """A lone caller commits on its own thread."""
        settled = threading.Lock()
        settled.acquire()
        write = _Write(batch, lambda _: settled.release(), None)
        # The garbage collector may close a stream in the middle of this thread's own commit.
        if _size(batch) > _LARGE or getattr(self._here, "committing", False):
            self._commit([write])
        elif self._takes_lane(write):
            try:
                self._commit([write])
            finally:
                if waiting := self._next():
                    self._start(self._drain, waiting)
        try:
            settled.acquire()
        except BaseException:  # the caller will write it again, with what comes after it
            with self._lock, suppress(ValueError):
                self._queue.remove(write)
            raise
        if write.error is not None:
            raise write.error

    def submit(self, batch: Batch, settle: Settle) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        write = _Write(batch, settle, future)
        if _size(batch) > _LARGE:
            self._start(self._commit, [write])
        elif self._takes_lane(write):
            self._start(self._drain, [write])
        return future

    def _takes_lane(self, write: _Write) -> bool:
        with self._lock:
            if self._lanes < _LANES:
                self._lanes += 1
                return True
            self._queue.append(write)
            return False

    def _next(self) -> list[_Write]:
        """The lane's next group. With none, the lane is given up."""
        with self._lock:
            group, self._queue = self._queue[:_MOST_BATCHES], self._queue[_MOST_BATCHES:]
            self._lanes -= not group
        return group

    def _start(self, job: Callable[[list[_Write]], None], group: list[_Write]) -> None:
        try:
            pool().submit(job, group)
        except RuntimeError:  # the interpreter is ending
            job(group)

    def _drain(self, group: list[_Write]) -> None:
        while group:
            self._commit(group)
            group = self._next()

    def _commit(self, group: list[_Write]) -> None:
        """Settles every write, now or on another thread."""
        nested, self._here.committing = getattr(self._here, "committing", False), True
        try:
            self._send(group)
        except Fault as fault:
            if len(group) > 1 and not fault.code.startswith(("08", "57", SILENT)):
                for write in group:  # it was rolled back, perhaps for one of them alone
                    self._start(self._commit, [write])
                return
            for write in group:
                write.error = self._db.link.explain(fault)
        except BaseException as error:
            for write in group:
                write.error = error
        finally:
            self._here.committing = nested
        _settle(group)

    def _send(self, group: list[_Write]) -> None:
        db = self._db
        db.open()
        group.sort(key=lambda write: write.batch.thread_id)  # rows are locked in one order
        for write in group:
            if write.batch.claim is not None:
                self._presence.claiming(write.batch.run)
        if len(group) == 1 and _is_ordinary(batch := group[0].batch):
            commands = [(db.spell(sql), arguments) for sql, arguments, _ in statements(batch)]
            put = db.link.retrying(lambda wire: wire.run(commands))[0]
            accepted = {batch.run} if put.command_tuples else set()
        else:
            with db.receipt() as receipt:
                accepted = self._once([write.batch for write in group], receipt)
        for write in group:
            batch = write.batch
            if batch.run not in accepted:
                write.error = (busy if batch.claim else stale)(batch.thread_id)
            if write.error or (batch.release is not None and batch.release.status != "running"):
                self._presence.released(batch.run)

    def _once(self, batches: list[Batch], receipt: tuple[int, int]) -> set[int]:
        """Commit them exactly once. Returns the runs whose batches were accepted."""
        db, tries, together = self._db, 0, bulk.combined(batches, receipt)
        commands = [(db.spell(sql), arguments) for sql, arguments in together.statements]

        def attempt(wire: Wire) -> Any:
            nonlocal tries
            tries += 1
            try:
                return wire.run([(_OPEN, (self._presence.id,)), *commands])[1 + together.receipt_at]
            except Fault as fault:
                if fault.code == REPEATED and tries > 1:
                    return wire.run([(db.spell(bulk.RECALL), receipt[:1])])[0]
                if fault.code == LOCKED:  # perhaps by a process that froze as it wrote
                    with suppress(Fault):
                        wire.run([(db.spell(EVICT), ())])
                    if len(batches) > 1 and tries == 1:  # later, an earlier try might yet commit
                        raise Fault("split", fault) from None
                raise

        ((runs,),) = rows(db.link.retrying(attempt))
        return set(map(int, runs.split()))


def _is_ordinary(batch: Batch) -> bool:
    """Whether it is safe to repeat at any later time, and reaches the server in one piece."""
    changes = batch.claim or batch.release or batch.tasks or batch.taken or batch.progressed
    if changes or batch.spending is not None or len(batch.checkpoints) != 1:
        return False
    return not batch.closed or (len(batch.closed) == 1 and _size(batch) < _ONE_PIECE)


def _size(batch: Batch) -> int:
    return sum([len(row.body) for row in batch.checkpoints] + [len(t.body) for t in batch.tasks])


def _settle(group: list[_Write]) -> None:
    """Each event loop is woken once, for all its runs."""
    by_loop: dict[asyncio.AbstractEventLoop, list[_Write]] = {}
    for write in group:
        write.settle(write.error)
        if write.future is not None:
            by_loop.setdefault(write.future.get_loop(), []).append(write)
    for loop, writes in by_loop.items():
        with suppress(RuntimeError):  # it has closed
            loop.call_soon_threadsafe(_wake, writes)


def _wake(writes: list[_Write]) -> None:
    for write in writes:
        if write.future is None or write.future.done():
            continue
        if write.error is None:
            write.future.set_result(None)
        else:
            write.future.set_exception(write.error)
