"""Writes batches. Those that arrive while others are being committed share the next commit."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from perdure._io import thread_pool
from perdure._model.errors import StorageError
from perdure._storage.keys import Key
from perdure._storage.postgres import bulk
from perdure._storage.postgres.connection import SILENT, Connection, Fault, rows
from perdure._storage.postgres.database import REPEATED, PostgresDatabase
from perdure._storage.postgres.lease import EVICT, ProcessLease
from perdure._storage.postgres.pool import LOCKED
from perdure._storage.sql import check_key_of_new_thread, run_all, statements
from perdure._storage.tables import Batch, Settle, busy, stale

_LANES = 2  # commits under way at once
_MOST_BATCHES = 256  # in one commit
_ONE_PIECE = 2048  # bytes that, with the longest names and SQL, stay within libpq's 8 KB buffer
_LARGE = 2**20  # bytes from which a batch goes alone, so that nobody waits behind it

_OPEN = b"SELECT pg_advisory_xact_lock_shared($1), set_config('lock_timeout', '500', true)"


class _Write:
    __slots__ = ("batch", "error", "future", "settle", "taken", "unsettled")

    def __init__(
        self, batch: Batch, settle: Settle | None, future: asyncio.Future[None] | None
    ) -> None:
        self.batch, self.settle, self.future = batch, settle, future
        self.error: BaseException | None = None
        self.taken = threading.Lock()  # by another thread to commit it, or its own to withdraw it
        self.unsettled = threading.Lock()
        self.unsettled.acquire()

    def wait(self) -> None:
        with self.unsettled:
            pass


class Committer:
    """A signal handler may interrupt a caller at any point, so callers never hold others' writes.

    When `write` or `submit` raises, its batch is no longer on its way: it has been settled, or will
    never be sent.
    """

    def __init__(self, database: PostgresDatabase, lease: ProcessLease, key: Key) -> None:
        self._db, self._lease, self._key = database, lease, key
        self._queue: list[_Write] = []
        self._lanes: set[object] = set()
        self._lock = threading.RLock()
        self._here = threading.local()

    def write(self, batch: Batch) -> None:
        """A lone caller commits on its own thread."""
        write = _Write(batch, None, None)
        try:
            # The garbage collector may close a stream in the middle of this thread's own commit.
            if _goes_alone(batch) or getattr(self._here, "committing", False):
                self._commit([write])
            elif self._takes_lane(write):
                self._commit([write])
                self._lanes.discard(write)
                self._start_lane()
            else:
                write.wait()
        except BaseException:
            self._withdraw(write)
            raise
        if write.error is not None:
            raise write.error

    def submit(self, batch: Batch, settle: Settle) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        write = _Write(batch, settle, future)
        try:
            if _goes_alone(batch):
                self._start(self._commit_untaken, [write])
            else:
                with self._lock:
                    self._queue.append(write)
                self._start_lane()
        except BaseException:
            self._withdraw(write)
            raise
        return future

    def _withdraw(self, write: _Write) -> None:
        """Its caller will write it again with what comes after it, which it must not overtake."""
        self._lanes.discard(write)
        withdrawn = write.taken.acquire(blocking=False)
        self._start_lane()
        if not withdrawn:
            write.wait()

    def _takes_lane(self, write: _Write) -> bool:
        with self._lock:
            if len(self._lanes) < _LANES:
                self._lanes.add(write)
                return True
            self._queue.append(write)
            return False

    def _start_lane(self) -> None:
        """On another thread, if writes are waiting and a lane is free."""
        lane = object()
        try:
            with self._lock:
                if not self._queue or len(self._lanes) >= _LANES:
                    return
                self._lanes.add(lane)
            self._start(self._drain, lane)
        except BaseException:
            self._lanes.discard(lane)
            raise

    def _start(self, job: Callable[[Any], None], argument: Any) -> None:
        try:
            thread_pool.start(partial(job, argument))
        except RuntimeError:  # the interpreter is ending
            job(argument)

    def _drain(self, lane: object) -> None:
        while True:
            with self._lock:
                group, self._queue = self._queue[:_MOST_BATCHES], self._queue[_MOST_BATCHES:]
                if not group:
                    self._lanes.discard(lane)
                    return
            self._commit_untaken(group)

    def _commit_untaken(self, group: list[_Write]) -> None:
        if group := [write for write in group if write.taken.acquire(blocking=False)]:
            self._commit(group)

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
                write.error = self._db.pool.explain(fault)
        except BaseException as error:
            for write in group:
                write.error = error
        finally:
            self._here.committing = nested
        _settle(group)

    def _send(self, group: list[_Write]) -> None:
        db = self._db
        db.open()
        group = [write for write in group if self._admits(write)]
        if not group:
            return
        group.sort(key=lambda write: write.batch.thread_id)  # rows are locked in one order
        batch = group[0].batch
        if batch.needs or batch.removed:
            db.atomically(lambda execute: run_all(execute, statements(batch), batch.thread_id))
            accepted = {batch.run}
        elif len(group) == 1 and _is_ordinary(batch):
            commands = [(db.spell(sql), arguments) for sql, arguments, _ in statements(batch)]
            put = db.pool.retrying(lambda connection: connection.run(commands))[0]
            accepted = {batch.run} if put.command_tuples else set()
        else:
            with db.receipt() as receipt:
                accepted = self._once([write.batch for write in group], receipt)
        for write in group:
            self._conclude(write, write.batch.run in accepted)

    def _admits(self, write: _Write) -> bool:
        write.error = None  # it may be on its second try
        if write.batch.claim is None:
            return True
        try:
            check_key_of_new_thread(write.batch, self._key)
        except StorageError as error:
            write.error = error
            return False
        self._lease.claiming(write.batch.run)
        return True

    def _conclude(self, write: _Write, accepted: bool) -> None:
        batch = write.batch
        if not accepted:
            write.error = (busy if batch.claim else stale)(batch.thread_id)
        if write.error or (batch.release is not None and batch.release.status != "running"):
            self._lease.released(batch.run)

    def _once(self, batches: list[Batch], receipt: tuple[int, int]) -> set[int]:
        """Commit them exactly once. Returns the runs whose batches were accepted."""
        db, tries, together = self._db, 0, bulk.combined(batches, receipt)
        commands = [(db.spell(sql), arguments) for sql, arguments in together.statements]

        def attempt(connection: Connection) -> Any:
            nonlocal tries
            tries += 1
            try:
                return connection.run([(_OPEN, (self._lease.id,)), *commands])[
                    1 + together.receipt_at
                ]
            except Fault as fault:
                if fault.code == REPEATED and tries > 1:
                    return connection.run([(db.spell(bulk.RECALL), receipt[:1])])[0]
                if fault.code == LOCKED:  # perhaps by a process that froze as it wrote
                    with suppress(Fault):
                        connection.run([(db.spell(EVICT), ())])
                    if len(batches) > 1 and tries == 1:  # later, an earlier try might yet commit
                        raise Fault("split", fault) from None
                raise

        ((runs,),) = rows(db.pool.retrying(attempt))
        return set(map(int, runs.split()))


def _goes_alone(batch: Batch) -> bool:
    """One that may have to be rolled back cannot share its transaction."""
    return bool(batch.needs or batch.removed) or _size(batch) > _LARGE


def _is_ordinary(batch: Batch) -> bool:
    """Whether it is safe to repeat at any later time, and reaches the server in one piece."""
    changes = batch.claim or batch.release or batch.tasks or batch.taken or batch.progressed
    if changes or batch.queued_run or batch.spending is not None or len(batch.checkpoints) != 1:
        return False
    return not batch.closed or (len(batch.closed) == 1 and _size(batch) < _ONE_PIECE)


def _size(batch: Batch) -> int:
    return sum([len(row.body) for row in batch.checkpoints] + [len(t.body) for t in batch.tasks])


def _settle(group: list[_Write]) -> None:
    """Each event loop is woken once, for all its runs."""
    by_loop: dict[asyncio.AbstractEventLoop, list[_Write]] = {}
    for write in group:
        try:
            if write.settle is not None:
                write.settle(write.error)
        finally:
            write.unsettled.release()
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
