"""The log's tables in SQL, written once for every database."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from perdure._storage.batches import (
    HELD,
    Execute,
    check_key_of_new_thread,
    run_all,
    statements,
    upkeep_statements,
)
from perdure._storage.escaping import SIGNAL_NAME, each, escape, indexed, short, unescape
from perdure._storage.live import new_token
from perdure._storage.schema import AWAITS_QUEUE, BY_THREAD_KEY, TABLES, Group
from perdure._storage.tables import (
    Batch,
    CheckpointRef,
    Cursor,
    Listing,
    Reach,
    Row,
    SignalRow,
    TaskRow,
    ThreadRow,
    Upkeep,
    busy,
)

if TYPE_CHECKING:
    from perdure._storage.keys import Key

T = TypeVar("T")


class Database(Protocol):
    """A dialect: the connection, and its errors in our words."""

    blocks: bool
    where: str

    @property
    def place(self) -> object:
        """The same for all that reach one database by the same address."""

    @property
    def closed(self) -> bool: ...

    @property
    def file(self) -> str | None:
        """The path of an SQLite file. Empty in memory, and None on Postgres."""

    def ensure(self, group: Group) -> None:
        """Create these tables before the next statement, unless they exist."""

    def tables(self) -> set[str]:
        """Those that exist now. Another process may add some at any time."""

    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]: ...

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> int:
        """Run one statement, which must be safe to repeat, as a transaction of its own."""

    def atomically(self, work: Callable[[Execute], T]) -> T:
        """`work` in a transaction. A dialect may call it again after a fault."""

    def together(self, statements: Sequence[tuple[str, Sequence[Any]]]) -> list[int]:
        """One transaction and one round trip, which must be safe to repeat. Returns the counts.

        Where one INSERT with `EACH` adds no row, its repeats may all count 0.
        """

    def erase_deleted(self, at_any_cost: bool = False) -> None:
        """Remove what is left of deleted rows from the files, if this process can reach them."""

    def close(self) -> None: ...


def warn_of_langgraph(where: str) -> None:
    warnings.warn(
        f"{where} holds LangGraph's checkpoints. They stay as they are, but Perdure keeps threads "
        "in tables of its own. `perdure import` copies them over.",
        stacklevel=3,
    )


class LocalDatabase(Database, Protocol):
    """One that only this machine reaches, and that knows which runs are alive."""

    def hold(self, run: int) -> None: ...

    def drop(self, run: int) -> None: ...

    def alive(self, run: int) -> bool: ...


_THREADS = (
    "SELECT thread_id, token, status, graph, created_at, updated_at, context, error, owner, "
    "settings, spending, wake_at, crashes, cancelling, queued_for, queue_revision, start_error, "
    "temporary, parent, asked_at FROM perdure_threads"
)
_CHECKPOINTS = (
    "SELECT id, parent, base, source, body FROM perdure_checkpoints "
    f"WHERE {BY_THREAD_KEY} AND ns = ?"
)
_EMPTY = (
    "UPDATE perdure_threads SET status = 'new', token = ?, context = NULL, error = NULL, "
    "settings = NULL, spending = NULL, wake_at = NULL, asked_at = NULL, crashes = 0, "
    "cancelling = 0 "
    "WHERE thread_id = ? AND touched_at IS NOT NULL"
)
WAKE = (
    "UPDATE perdure_threads SET wake_at = CASE WHEN status = 'running' OR wake_at IS NOT NULL "
    "THEN 0 END WHERE thread_id = {}"
)
_WAKE = WAKE.format("?")
_NOTE_SIGNAL_KEY = "INSERT INTO perdure_signal_keys VALUES (?, ?) ON CONFLICT DO NOTHING"
OPEN = "(status IN ('running', 'paused') OR queued_for IS NOT NULL)"  # of a thread


class SqlRows:
    """All of `Tables`, but for what concerns live runs."""

    def __init__(self, database: Database, key: Key) -> None:
        self.database = self._db = database
        self._key, self.blocks, self.where = key, database.blocks, database.where
        database.ensure("log")
        database.ensure("events")

    def erase_deleted(self, at_any_cost: bool = False) -> None:
        self._db.erase_deleted(at_any_cost)

    def thread(self, thread_id: str) -> ThreadRow | None:
        return next(iter(self._threads("WHERE thread_id = ?", escape(thread_id))), None)

    def threads(
        self, status: Listing, after: Cursor | None, limit: int, owner: str | None = None
    ) -> list[ThreadRow]:
        tests: dict[str, Sequence[Any]] = (
            {AWAITS_QUEUE: ()} if status == "queue" else {"status = ?": [status]}
        )
        if owner is not None:
            tests["owner = ?"] = [escape(owner)]
        if after is not None:
            tests["(updated_at, thread_id) < (?, ?)"] = [after[0], escape(after[1])]
        clause = f"WHERE {' AND '.join(tests)} ORDER BY updated_at DESC, thread_id DESC LIMIT ?"
        return self._threads(clause, *chain(*tests.values()), limit)

    def thread_ids(self) -> list[str]:
        found = self._db.query("SELECT thread_id FROM perdure_threads ORDER BY key")
        return [unescape(thread_id) for (thread_id,) in found]

    def due(self, graph: str, now: float, limit: int) -> list[ThreadRow]:
        clause = "WHERE graph = ? AND wake_at <= ? AND status <> 'running' ORDER BY wake_at LIMIT ?"
        return self._threads(clause, escape(graph), now, limit)

    def owned(self, owner: str) -> list[ThreadRow]:
        return self._threads("WHERE owner = ? ORDER BY created_at, thread_id", escape(owner))

    def children(self, thread_id: str, after: str, limit: int, open: bool) -> list[ThreadRow]:
        clause = f"WHERE parent = ? AND thread_id > ?{f' AND {OPEN}' * open} ORDER BY thread_id"
        return self._threads(f"{clause} LIMIT ?", escape(thread_id), escape(after), limit)

    def _threads(self, clause: str, *arguments: Any) -> list[ThreadRow]:
        rows = map(ThreadRow._make, self._db.query(f"{_THREADS} {clause}", arguments))
        return [
            row._replace(
                thread_id=unescape(row.thread_id),
                graph=unescape(row.graph),
                owner=row.owner and unescape(row.owner),
                parent=row.parent and unescape(row.parent),
                cancelling=bool(row.cancelling),
                temporary=bool(row.temporary),
            )
            for row in rows
        ]

    def namespaces(self, thread_id: str) -> list[str]:
        sql = (
            f"SELECT DISTINCT coalesce(long_ns, ns) FROM perdure_checkpoints WHERE {BY_THREAD_KEY}"
        )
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
        return next(iter(self._rows(thread_id, ns, clause, escape(id), escape(id))), None)

    def later_successors(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        clause = "AND id > ? AND parent BETWEEN ? AND ? AND source = 'loop' ORDER BY id"
        return self._rows(thread_id, ns, clause, escape(last), escape(first), escape(last))

    def _rows(self, thread_id: str, ns: str, clause: str, *arguments: Any) -> list[Row]:
        sql = f"{_CHECKPOINTS} {clause}"
        found = self._db.query(sql, (escape(thread_id), short(ns), *arguments))
        return [
            Row(
                ns,
                unescape(id),
                parent and unescape(parent),
                unescape(base),
                unescape(source),
                body,
            )
            for id, parent, base, source, body in found
        ]

    def tasks(self, thread_id: str, ns: str, first: str, last: str) -> list[TaskRow]:
        sql = (
            "SELECT checkpoint, coalesce(long_key, key), body FROM perdure_tasks "
            f"WHERE {BY_THREAD_KEY} AND ns = ? AND checkpoint BETWEEN ? AND ?"
        )
        found = self._db.query(sql, (escape(thread_id), short(ns), escape(first), escape(last)))
        return [TaskRow(ns, *each(unescape, row)) for row in found]

    def write(self, batch: Batch) -> None:
        if batch.only_adds and len(batch.checkpoints) + len(batch.tasks) == 1:
            run_all(self._db.execute, statements(batch), batch.thread_id)  # an ordinary step
        else:
            check_key_of_new_thread(batch, self._key)
            self._db.atomically(
                lambda execute: run_all(execute, statements(batch), batch.thread_id)
            )

    def outline(self, thread_id: str) -> list[CheckpointRef]:
        sql = (
            "SELECT coalesce(long_ns, ns), id, parent, base, length(body) FROM perdure_checkpoints "
            f"WHERE {BY_THREAD_KEY} ORDER BY 1, id"
        )
        return [
            CheckpointRef(*each(unescape, row)) for row in self._db.query(sql, [escape(thread_id)])
        ]

    def upkeep(self, change: Upkeep) -> None:
        self._db.atomically(
            lambda execute: run_all(execute, upkeep_statements(change), change.thread_id)
        )

    def signalled(self) -> list[str]:
        found = self._db.query("SELECT DISTINCT thread_id FROM perdure_signals")
        return [unescape(thread_id) for (thread_id,) in found]

    def delete(self, thread_id: str, after: int | None, reach: Reach = "all") -> None:
        name, present = (escape(thread_id),), self._db.tables()
        tables = [table for table in TABLES.values() if table.of_thread and table.name in present]
        lock = "UPDATE perdure_threads SET token = token WHERE thread_id = ?"
        as_read = f"{lock} AND token = ?" + " AND queued_for IS NULL" * (reach == "idle")

        def work(execute: Execute) -> None:
            from perdure._storage.queue.spawns import leaving

            if execute(lock, name) if after is None else not execute(as_read, (*name, after)):
                raise busy(thread_id)
            if reach == "all" and "perdure_spawns" in present:
                for sql, arguments in leaving(name[0]):
                    execute(sql, arguments)
            for table in tables:
                if reach != "log" or table.group == "log":
                    execute(f"DELETE FROM {table.name} WHERE {table.of_thread}", name)
            if not (reach == "log" and execute(_EMPTY, (new_token(), *name))):
                execute("DELETE FROM perdure_threads WHERE thread_id = ?", name)

        self._db.atomically(work)
        if reach == "all":  # the others come in numbers, and whoever makes them erases after all
            self.erase_deleted()

    def send(self, thread_id: str, name: str, body: bytes, digest: str | None = None) -> None:
        thread = (escape(thread_id),)
        if self._key.is_missing() and not self.newest(thread_id, "", None, 1):
            raise self._key.refusal()

        def work(execute: Execute) -> int:
            if digest is not None and not execute(_NOTE_SIGNAL_KEY, (*thread, digest)):
                return True
            # Before the signal, so that the thread's lock makes signals commit in their order.
            exists = execute(_WAKE, thread)
            sql = "INSERT INTO perdure_signals (thread_id, name, long_name, body) VALUES "
            execute(sql + "(?, ?, ?, ?)", (*thread, *indexed(name, SIGNAL_NAME), body))
            return exists

        if not self._db.atomically(work):  # it may have begun meanwhile, and looked too early
            self._db.execute(_WAKE, thread)

    def signals(self, thread_id: str, name: str | None, limit: int) -> list[SignalRow]:
        clause, named = ("", ()) if name is None else ("AND name = ?", (short(name, SIGNAL_NAME),))
        sql = (
            "SELECT number, coalesce(long_name, name), body FROM perdure_signals "
            f"WHERE thread_id = ? {clause} ORDER BY number LIMIT ?"
        )
        found = self._db.query(sql, (escape(thread_id), *named, limit))
        return [SignalRow(number, unescape(name), body) for number, name, body in found]

    def cancel(self, thread_id: str, run: int) -> bool:
        sql = f"UPDATE perdure_threads SET cancelling = 1 WHERE {HELD.format('?', '?')}"
        return bool(self._db.execute(sql, (escape(thread_id), run)))

    def cancelling(self) -> list[int]:
        sql = "SELECT token FROM perdure_threads WHERE status = 'running' AND cancelling = 1"
        return [run for (run,) in self._db.query(sql)]


class SqlTables(SqlRows):
    def __init__(self, database: LocalDatabase, key: Key) -> None:
        super().__init__(database, key)
        self.hold, self.drop, self.alive = database.hold, database.drop, database.alive
        self.close = database.close

    def new_run(self) -> int:
        return new_token()

    def released(self, run: int) -> None:
        """A run's lock is all that stands for it."""
