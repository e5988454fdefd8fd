"""Writes batches. Those that arrive while others are being committed share the next commit."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from perdure._drive.sync import pool
from perdure._storage.postgres.database import RECEIPT, REPEATED, PostgresDatabase
from perdure._storage.postgres.link import LOCKED
from perdure._storage.postgres.presence import EVICT, Presence
from perdure._storage.postgres.wire import SILENT, Command, Fault, Wire, rows
from perdure._storage.sql import escape, statements
from perdure._storage.tables import Batch, Settle, busy, stale

_LANES = 2  # commits under way at once
_MOST_BATCHES = 256  # in one commit
_ONE_PIECE = 2048  # bytes that, with the longest names and SQL, stay within libpq's 8 KB buffer
_LARGE = 2**20  # bytes from which a batch goes alone, so that nobody waits behind it

_OPEN = b"SELECT pg_advisory_xact_lock_shared($1), set_config('lock_timeout', '500', true)"
# Notes which batches were accepted, in case the answer is lost. A planner that saw the array's
# length would plan the statement anew each time, so it is in a subquery.
_CLOSE = RECEIPT.format(
    runs="ARRAY(SELECT (SELECT run FROM perdure_threads WHERE thread_id = name) "
    "FROM unnest((SELECT ?::text[])) AS name)"
)
_ACCEPTED = "SELECT unnest(runs) FROM perdure_receipts WHERE book = ?"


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
        self._db.open()
        group.sort(key=lambda write: write.batch.thread_id)  # rows are locked in one order
        commands: list[Command] = []
        checks: list[tuple[int, _Write, Callable[[str], Exception]]] = []
        for write in group:
            if write.batch.claim is not None:
                self._presence.claiming(write.batch.run)
            for sql, arguments, refusal in statements(write.batch):
                if refusal is not None:
                    checks.append((len(commands), write, refusal))
                commands.append((self._db.spell(sql), arguments))
        if len(group) == 1 and _is_ordinary(group[0].batch):
            results = self._db.link.retrying(lambda wire: wire.run(commands))
        else:
            results = self._once(group, commands)
        for place, write, refusal in checks if results else ():
            if write.error is None and not results[place].command_tuples:
                write.error = refusal(write.batch.thread_id)
        for write in group:
            release = write.batch.release
            if write.error is not None or (release is not None and release.status != "running"):
                self._presence.released(write.batch.run)

    def _once(self, group: list[_Write], commands: list[Command]) -> list[Any]:
        """The results or, if an earlier try turns out to have committed, none."""
        db, tries = self._db, 0

        def attempt(wire: Wire) -> list[Any]:
            nonlocal tries
            tries += 1
            try:
                return wire.run([(_OPEN, (self._presence.id,)), *commands, closing])[1:]
            except Fault as fault:
                if fault.code == REPEATED and tries > 1:
                    _recall(group, rows(wire.run([(db.spell(_ACCEPTED), receipt[:1])])[0]))
                    return []
                if fault.code == LOCKED:  # perhaps by a process that froze as it wrote
                    with suppress(Fault):
                        wire.run([(db.spell(EVICT), ())])
                    if len(group) > 1 and tries == 1:  # later, an earlier try might yet commit
                        raise Fault("split", fault) from None
                raise

        with db.receipt() as receipt:
            closing = (db.spell(_CLOSE), (*receipt, _texts([w.batch.thread_id for w in group])))
            return db.link.retrying(attempt)


def _is_ordinary(batch: Batch) -> bool:
    """Whether it is safe to repeat at any later time, and reaches the server in one piece."""
    changes = batch.claim or batch.release or batch.tasks or batch.taken or batch.progressed
    if changes or batch.spending is not None or len(batch.checkpoints) != 1:
        return False
    return not batch.closed or (len(batch.closed) == 1 and _size(batch) < _ONE_PIECE)


def _recall(group: list[_Write], accepted: list[tuple[int]]) -> None:
    for write, (run,) in zip(group, accepted, strict=True):
        if run != write.batch.run:
            write.error = (busy if write.batch.claim else stale)(write.batch.thread_id)


def _texts(names: list[str]) -> str:
    escaped = (escape(name).replace("\\", "\\\\").replace('"', '\\"') for name in names)
    return '{"' + '","'.join(escaped) + '"}'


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
