"""The log's tables in SQL, written once for every database."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from perdure._model.records import Status
from perdure._storage.live import new_token
from perdure._storage.tables import Batch, Cursor, Row, SignalRow, TaskRow, ThreadRow, busy, stale

Execute = Callable[[str, Sequence[Any]], int]  # returns how many rows it changed
# SQL, its arguments, and what makes the error for the thread if it changes no row.
Statement = tuple[str, Sequence[Any], Callable[[str], Exception] | None]


class Database(Protocol):
    """A dialect: the connection, its errors in our words, and how a run proves it is alive."""

    blocks: bool
    where: str

    def ensure(self, table: str, schema: Sequence[str]) -> None:
        """Run `schema` before the next statement, unless `table` exists."""

    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]: ...

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> int:
        """Run one statement as a transaction of its own."""

    def transaction(self) -> AbstractContextManager[Execute]: ...

    def hold(self, run: int) -> None: ...

    def drop(self, run: int) -> None: ...

    def alive(self, run: int) -> bool: ...

    def close(self) -> None: ...


SCHEMA = (
    """CREATE TABLE IF NOT EXISTS perdure_threads (
        key {serial}, thread_id {text} NOT NULL UNIQUE, run BIGINT NOT NULL, status TEXT NOT NULL,
        graph TEXT NOT NULL, created_at {real} NOT NULL, updated_at {real} NOT NULL,
        context {blob}, error {blob}, owner TEXT, settings {blob}, spending {blob}, wake_at {real},
        crashes INTEGER NOT NULL, cancelling INTEGER NOT NULL DEFAULT 0)""",
    """CREATE INDEX IF NOT EXISTS perdure_threads_recent
        ON perdure_threads (status, updated_at, thread_id)""",
    """CREATE INDEX IF NOT EXISTS perdure_threads_due
        ON perdure_threads (graph, wake_at) WHERE wake_at IS NOT NULL""",
    """CREATE TABLE IF NOT EXISTS perdure_signals (
        number {serial}, thread_id {text} NOT NULL, name {text} NOT NULL, body {blob} NOT NULL)""",
    """CREATE INDEX IF NOT EXISTS perdure_signals_queue
        ON perdure_signals (thread_id, name, number)""",
    """CREATE TABLE IF NOT EXISTS perdure_checkpoints (
        thread BIGINT NOT NULL, ns {text} NOT NULL, id {text} NOT NULL, parent {text},
        base {text} NOT NULL, source TEXT NOT NULL, body {blob} NOT NULL,
        PRIMARY KEY (thread, ns, id))""",
    """CREATE TABLE IF NOT EXISTS perdure_tasks (
        thread BIGINT NOT NULL, ns {text} NOT NULL, checkpoint {text} NOT NULL,
        key {text} NOT NULL, body {blob} NOT NULL, PRIMARY KEY (thread, ns, checkpoint, key))""",
)

_THREADS = (
    "SELECT thread_id, run, status, graph, created_at, updated_at, context, error, owner, "
    "settings, spending, wake_at, crashes, cancelling FROM perdure_threads"
)
_OF_THREAD = "thread = (SELECT key FROM perdure_threads WHERE thread_id = ?)"
_CHECKPOINTS = (
    f"SELECT id, parent, base, source, body FROM perdure_checkpoints WHERE {_OF_THREAD} AND ns = ?"
)
# The fence: a write selects its thread's key through this, and so finds none once it is stale.
_HELD = "thread_id = ? AND run = ? AND status = 'running'"
_PUT_CHECKPOINT = (
    "INSERT INTO perdure_checkpoints (thread, ns, id, parent, base, source, body) "
    f"SELECT key, ?, ?, ?, ?, ?, ? FROM perdure_threads WHERE {_HELD} "
    "ON CONFLICT (thread, ns, id) DO UPDATE SET "
    "parent = excluded.parent, base = excluded.base, source = excluded.source, body = excluded.body"
)
_PUT_TASK = (
    "INSERT INTO perdure_tasks (thread, ns, checkpoint, key, body) "
    f"SELECT key, ?, ?, ?, ? FROM perdure_threads WHERE {_HELD} "
    "ON CONFLICT (thread, ns, checkpoint, key) DO UPDATE SET body = excluded.body"
)
_OF_HELD = f"thread = (SELECT key FROM perdure_threads WHERE {_HELD})"
_CLOSE_STEP = f"DELETE FROM perdure_tasks WHERE ns = ? AND checkpoint = ? AND {_OF_HELD}"
_REMOVE = f"DELETE FROM perdure_checkpoints WHERE ns = ? AND id = ? AND {_OF_HELD}"
_CREATE = (
    "INSERT INTO perdure_threads "
    "(run, graph, context, owner, settings, crashes, updated_at, thread_id, created_at, status) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'running') ON CONFLICT (thread_id) DO NOTHING"
)
_CLAIM = (
    "UPDATE perdure_threads SET run = ?, graph = ?, context = ?, owner = ?, settings = ?, "
    "crashes = ?, updated_at = ?, status = 'running', error = NULL, wake_at = NULL, cancelling = 0 "
    "WHERE thread_id = ? AND run = ?"
)
_SPEND = f"UPDATE perdure_threads SET spending = ? WHERE {_HELD}"
_PROGRESS = f"UPDATE perdure_threads SET crashes = 0 WHERE {_HELD}"
_RELEASE = "UPDATE perdure_threads SET status = ?, error = ?, updated_at = ?, wake_at = {} WHERE "
_RELEASE_IDLE = _RELEASE.format("NULL") + _HELD
_RELEASE_WAITING = _RELEASE.format("CASE WHEN cancelling = 0 THEN coalesce(wake_at, ?) END") + _HELD
_WAKE = (
    "UPDATE perdure_threads SET wake_at = CASE WHEN status = 'running' OR wake_at IS NOT NULL "
    "THEN 0 END WHERE thread_id = ?"
)

_UNSAFE = re.compile("[\x00\x1b\ud800-\udfff]")
_ESCAPED = re.compile("\x1b([0-9a-f]{4})")


def escape(text: str) -> str:
    """Databases hold neither NUL nor lone surrogates in text."""
    return _UNSAFE.sub(lambda m: f"\x1b{ord(m[0]):04x}", text) if not text.isprintable() else text


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda m: chr(int(m[1], 16)), text) if "\x1b" in text else text


class SqlTables:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.blocks, self.where = database.blocks, database.where
        self.hold, self.drop, self.alive = database.hold, database.drop, database.alive
        self.close = database.close
        database.ensure("perdure_tasks", SCHEMA)

    def new_run(self) -> int:
        return new_token()

    def thread(self, thread_id: str) -> ThreadRow | None:
        return next(iter(self._threads("WHERE thread_id = ?", escape(thread_id))), None)

    def threads(self, status: Status, after: Cursor | None, limit: int) -> list[ThreadRow]:
        order = "ORDER BY updated_at DESC, thread_id DESC LIMIT ?"
        if after is None:
            return self._threads(f"WHERE status = ? {order}", status, limit)
        older = f"WHERE status = ? AND (updated_at, thread_id) < (?, ?) {order}"
        return self._threads(older, status, after[0], escape(after[1]), limit)

    def due(self, graph: str, now: float, limit: int) -> list[ThreadRow]:
        clause = "WHERE graph = ? AND wake_at <= ? AND status <> 'running' ORDER BY wake_at LIMIT ?"
        return self._threads(clause, escape(graph), now, limit)

    def _threads(self, clause: str, *arguments: Any) -> list[ThreadRow]:
        rows = map(ThreadRow._make, self._db.query(f"{_THREADS} {clause}", arguments))
        return [
            row._replace(
                thread_id=unescape(row.thread_id),
                graph=unescape(row.graph),
                owner=row.owner and unescape(row.owner),
                cancelling=bool(row.cancelling),
            )
            for row in rows
        ]

    def namespaces(self, thread_id: str) -> list[str]:
        sql = f"SELECT DISTINCT ns FROM perdure_checkpoints WHERE {_OF_THREAD}"
        return [unescape(ns) for (ns,) in self._db.query(sql, (escape(thread_id),))]

    def newest(self, thread_id: str, ns: str, before: str | None, limit: int) -> list[Row]:
        if before is None:
            return self._rows(thread_id, ns, "ORDER BY id DESC LIMIT ?", limit)
        return self._rows(
            thread_id, ns, "AND id < ? ORDER BY id DESC LIMIT ?", escape(before), limit
        )

    def span(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        return self._rows(thread_id, ns, "AND id BETWEEN ? AND ?", escape(first), escape(last))

    def successor(self, thread_id: str, ns: str, id: str) -> Row | None:
        clause = "AND id > ? AND parent = ? AND source = 'loop' ORDER BY id LIMIT 1"
        return next(iter(self._rows(thread_id, ns, clause, id, id)), None)

    def _rows(self, thread_id: str, ns: str, clause: str, *arguments: Any) -> list[Row]:
        sql = f"{_CHECKPOINTS} {clause}"
        return [
            Row(ns, *row)
            for row in self._db.query(sql, (escape(thread_id), escape(ns), *arguments))
        ]

    def tasks(self, thread_id: str, ns: str, first: str, last: str) -> list[TaskRow]:
        sql = (
            f"SELECT checkpoint, key, body FROM perdure_tasks WHERE {_OF_THREAD} "
            "AND ns = ? AND checkpoint BETWEEN ? AND ?"
        )
        found = self._db.query(sql, (escape(thread_id), escape(ns), first, last))
        return [TaskRow(ns, checkpoint, unescape(key), body) for checkpoint, key, body in found]

    def write(self, batch: Batch) -> None:
        if batch.only_adds and len(batch.checkpoints) + len(batch.tasks) == 1:
            self._write(self._db.execute, batch)  # an ordinary step: one statement
        else:
            with self._db.transaction() as execute:
                self._write(execute, batch)

    def _write(self, execute: Execute, batch: Batch) -> None:
        for sql, arguments, refusal in statements(batch):
            if not execute(sql, arguments) and refusal is not None:
                raise refusal(batch.thread_id)

    def delete(self, thread_id: str, after: int | None) -> None:
        name = escape(thread_id)
        with self._db.transaction() as execute:
            if after is not None:
                lock = "UPDATE perdure_threads SET run = 0 WHERE thread_id = ? AND run = ?"
                if not execute(lock, (name, after)):
                    raise busy(thread_id)
                for table in ("perdure_tasks", "perdure_checkpoints"):
                    execute(f"DELETE FROM {table} WHERE {_OF_THREAD}", (name,))
                execute("DELETE FROM perdure_threads WHERE thread_id = ?", (name,))
            execute("DELETE FROM perdure_signals WHERE thread_id = ?", (name,))

    def send(self, thread_id: str, name: str, body: bytes) -> None:
        thread = (escape(thread_id),)
        with self._db.transaction() as execute:
            # First, so that the thread's lock makes its signals commit in their numbers' order.
            exists = execute(_WAKE, thread)
            sql = "INSERT INTO perdure_signals (thread_id, name, body) VALUES (?, ?, ?)"
            execute(sql, (*thread, escape(name), body))
        if not exists:  # it may have begun meanwhile, and looked too early
            self._db.execute(_WAKE, thread)

    def signals(self, thread_id: str, name: str | None, limit: int) -> list[SignalRow]:
        clause, named = ("", ()) if name is None else ("AND name = ?", (escape(name),))
        sql = f"SELECT number, name, body FROM perdure_signals WHERE thread_id = ? {clause} "
        found = self._db.query(sql + "ORDER BY number LIMIT ?", (escape(thread_id), *named, limit))
        return [SignalRow(number, unescape(name), body) for number, name, body in found]

    def cancel(self, thread_id: str, run: int) -> bool:
        sql = f"UPDATE perdure_threads SET cancelling = 1 WHERE {_HELD}"
        return bool(self._db.execute(sql, (escape(thread_id), run)))


def statements(batch: Batch) -> Iterator[Statement]:
    """What writes `batch`, in order."""
    thread_id, run = held = (escape(batch.thread_id), batch.run)
    if batch.claim is not None:
        after, graph, context, at, owner, settings, crashes = batch.claim
        values = (run, escape(graph), context, owner and escape(owner), settings, crashes, at)
        last = at if after is None else after
        yield _CREATE if after is None else _CLAIM, (*values, thread_id, last), busy
    for row in batch.checkpoints:
        yield _PUT_CHECKPOINT, (escape(row.ns), *row[1:], *held), stale
    for ns, checkpoint, key, body in batch.tasks:
        yield _PUT_TASK, (escape(ns), checkpoint, escape(key), body, *held), stale
    for ns, checkpoint in batch.closed:
        yield _CLOSE_STEP, (escape(ns), checkpoint, *held), None
    for ns, checkpoint in batch.removed:
        yield _CLOSE_STEP, (escape(ns), checkpoint, *held), None
        yield _REMOVE, (escape(ns), checkpoint, *held), stale
    for number in batch.taken:  # always beside a task record, which is fenced
        yield "DELETE FROM perdure_signals WHERE number = ?", (number,), None
    if batch.spending is not None:
        yield _SPEND, (batch.spending or None, *held), stale
    if batch.progressed:
        yield _PROGRESS, held, stale
    if batch.release is not None and batch.release.wake_at is None:
        yield _RELEASE_IDLE, (*batch.release[:3], *held), stale
    elif batch.release is not None:
        yield _RELEASE_WAITING, (*batch.release, *held), stale
