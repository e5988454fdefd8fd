"""The log's tables in SQL, written once for every database."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from perdure._storage.tables import Batch, Row, TaskRow, ThreadRow, busy, stale

Execute = Callable[[str, Sequence[Any]], int]  # returns how many rows it changed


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
        context {blob}, error {blob})""",
    "CREATE INDEX IF NOT EXISTS perdure_threads_recent ON perdure_threads (updated_at, thread_id)",
    """CREATE TABLE IF NOT EXISTS perdure_checkpoints (
        thread BIGINT NOT NULL, ns {text} NOT NULL, id {text} NOT NULL, parent {text},
        base {text} NOT NULL, source TEXT NOT NULL, body {blob} NOT NULL,
        PRIMARY KEY (thread, ns, id))""",
    """CREATE TABLE IF NOT EXISTS perdure_tasks (
        thread BIGINT NOT NULL, ns {text} NOT NULL, checkpoint {text} NOT NULL,
        key {text} NOT NULL, body {blob} NOT NULL, PRIMARY KEY (thread, ns, checkpoint, key))""",
)

_THREADS = (
    "SELECT thread_id, run, status, graph, created_at, updated_at, context, error "
    "FROM perdure_threads"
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
_CLOSE_STEP = (
    "DELETE FROM perdure_tasks WHERE ns = ? AND checkpoint = ? "
    f"AND thread = (SELECT key FROM perdure_threads WHERE {_HELD})"
)
_CREATE = (
    "INSERT INTO perdure_threads (run, graph, context, updated_at, thread_id, created_at, status) "
    "VALUES (?, ?, ?, ?, ?, ?, 'running') ON CONFLICT (thread_id) DO NOTHING"
)
_CLAIM = (
    "UPDATE perdure_threads SET run = ?, graph = ?, context = ?, updated_at = ?, "
    "status = 'running', error = NULL WHERE thread_id = ? AND run = ?"
)
_RELEASE = f"UPDATE perdure_threads SET status = ?, error = ?, updated_at = ? WHERE {_HELD}"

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

    def thread(self, thread_id: str) -> ThreadRow | None:
        return next(iter(self._threads("WHERE thread_id = ?", escape(thread_id))), None)

    def threads(self, after: ThreadRow | None, limit: int) -> list[ThreadRow]:
        order = "ORDER BY updated_at DESC, thread_id DESC LIMIT ?"
        if after is None:
            return self._threads(order, limit)
        older = f"WHERE (updated_at, thread_id) < (?, ?) {order}"
        return self._threads(older, after.updated_at, escape(after.thread_id), limit)

    def _threads(self, clause: str, *arguments: Any) -> list[ThreadRow]:
        found = self._db.query(f"{_THREADS} {clause}", arguments)
        return [
            ThreadRow(unescape(name), run, status, unescape(graph), *rest)
            for name, run, status, graph, *rest in found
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
        only_rows = batch.claim is None and batch.release is None and not batch.closed
        if only_rows and len(batch.checkpoints) + len(batch.tasks) == 1:
            self._write(self._db.execute, batch)  # an ordinary step: one statement
        else:
            with self._db.transaction() as execute:
                self._write(execute, batch)

    def _write(self, execute: Execute, batch: Batch) -> None:
        thread_id, run = held = (escape(batch.thread_id), batch.run)
        if batch.claim is not None:
            after, graph, context, at = batch.claim
            values = (run, escape(graph), context, at, thread_id, at if after is None else after)
            if not execute(_CREATE if after is None else _CLAIM, values):
                raise busy(batch.thread_id)
        for row in batch.checkpoints:
            if not execute(_PUT_CHECKPOINT, (escape(row.ns), *row[1:], *held)):
                raise stale(batch.thread_id)
        for ns, checkpoint, key, body in batch.tasks:
            if not execute(_PUT_TASK, (escape(ns), checkpoint, escape(key), body, *held)):
                raise stale(batch.thread_id)
        for ns, checkpoint in batch.closed:
            execute(_CLOSE_STEP, (escape(ns), checkpoint, *held))
        if batch.release is not None and not execute(_RELEASE, (*batch.release, *held)):
            raise stale(batch.thread_id)

    def delete(self, thread_id: str, run: int) -> None:
        name = escape(thread_id)
        with self._db.transaction() as execute:
            for table in ("perdure_tasks", "perdure_checkpoints"):
                execute(f"DELETE FROM {table} WHERE {_OF_THREAD}", (name,))
            if not execute(f"DELETE FROM perdure_threads WHERE {_HELD}", (name, run)):
                raise stale(thread_id)
