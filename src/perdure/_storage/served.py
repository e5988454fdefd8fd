"""What upkeep knows of the server's tables: whose each row is, and which are sealed.

`perdure.server.tables` creates and uses them. Any process must reach them without loading the
server, and a database that no server has used has none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from perdure._storage.sql import Database, Execute, escape, unescape
from perdure._storage.tables import Reach, busy

OPEN = "status IN ('pending', 'running')"

# By table: the columns of its key, and those that are sealed.
SEALED = {
    "perdure_cards": (("thread_id",), ("metadata",)),
    "perdure_runs": (("run_id",), ("shown", "work", "error", "output", "hook")),
    "perdure_events": (("run_id", "last"), ("body",)),
    "perdure_crons": (("cron_id",), ("body",)),
    "perdure_assistant_versions": (("assistant_id", "version"), ("body",)),
}

# In the order in which the server locks them. The card is the lock on the thread's runs.
_BEFORE_RUNS = ("perdure_crons", "perdure_cards", "perdure_labels")
_OPEN_RUNS = f"FROM perdure_runs WHERE thread_id = ? AND {OPEN}"
_FIND_OPEN = f"UPDATE perdure_runs SET cancel = cancel WHERE thread_id = ? AND {OPEN}"
_EVENTS = (
    "DELETE FROM perdure_events WHERE run_id IN "
    "(SELECT run_id FROM perdure_runs WHERE thread_id = ?)"
)
_ASSISTANTS = "SELECT assistant_id FROM perdure_assistants WHERE owner = ?"
_ESCAPES = str.maketrans({mark: f"%{ord(mark):02X}" for mark in "%.*\0"})


def home_of(user_id: str) -> tuple[str, str]:
    """The namespace that a user of the server sees as the whole store."""
    return "users", user_id.translate(_ESCAPES)


class QueuedRun(NamedTuple):
    """A run that keeps its order: it is unfinished, or its thread will wake and go on like it."""

    run_id: str
    thread_id: str
    status: str
    holder: int | None
    order: bytes

    @property
    def over(self) -> bool:
        return self.status not in ("pending", "running")


class Cell(NamedTuple):
    """A sealed value, and where it is."""

    table: str
    column: str
    key: Sequence[Any]  # as the database has it
    blob: bytes

    @property
    def owner(self) -> str:
        """What it belongs to, as in "cron 'abc'"."""
        kind = SEALED[self.table][0][0].removesuffix("_id")
        return f"{kind} {unescape(self.key[0])!r}"


class ServerRows:
    def __init__(
        self,
        database: Database,
        atomically: Callable[[Callable[[Execute], None]], None],
        is_alive: Callable[[int], bool],
    ) -> None:
        self._db, self._atomically, self._is_alive = database, atomically, is_alive

    def _rows(self, table: str, sql: str, text: str) -> list[Any]:
        return self._db.query(sql, (escape(text),)) if table in self._db.tables() else []

    def knows(self, thread_id: str) -> bool:
        """The log need not: the thread may be yet to run."""
        sql = "SELECT 1 FROM perdure_cards WHERE thread_id = ?"
        return bool(self._rows("perdure_cards", sql, thread_id))

    def owned(self, owner: str) -> list[str]:
        sql = "SELECT thread_id FROM perdure_cards WHERE owner = ? ORDER BY created_at, thread_id"
        return [unescape(id) for (id,) in self._rows("perdure_cards", sql, owner)]

    def in_use(self) -> bool:
        return "perdure_cards" in self._db.tables()

    def crons_of(self, owner: str) -> list[Any]:
        sql = "SELECT cron_id, body FROM perdure_crons WHERE owner = ? ORDER BY created_at"
        return self._rows("perdure_crons", sql, owner)

    def assistants_of(self, owner: str) -> list[Any]:
        table = "perdure_assistant_versions"
        sql = f"SELECT assistant_id, version, body FROM {table} WHERE assistant_id IN"
        return self._rows(table, f"{sql} ({_ASSISTANTS}) ORDER BY created_at", owner)

    def delete_crons_and_assistants(self, owner: str) -> None:
        name = (escape(owner),)

        def work(execute: Execute) -> None:
            for table in ("perdure_assistant_versions", "perdure_crons"):
                execute(f"DELETE FROM {table} WHERE assistant_id IN ({_ASSISTANTS})", name)
            for table in ("perdure_assistants", "perdure_crons"):
                execute(f"DELETE FROM {table} WHERE owner = ?", name)

        if "perdure_crons" in self._db.tables():  # which the server makes after the others
            self._atomically(work)

    def queued(self) -> Iterator[QueuedRun]:
        """One at a time, since an order may be large."""
        if "perdure_runs" not in self._db.tables():
            return
        sql = "SELECT run_id, thread_id, status, holder, work FROM perdure_runs WHERE run_id = ?"
        for id in self._db.query("SELECT run_id FROM perdure_runs WHERE work IS NOT NULL", ()):
            for run_id, thread_id, status, holder, order in self._db.query(sql, tuple(id)):
                if order is not None:
                    yield QueuedRun(run_id, unescape(thread_id), status, holder, order)

    def withdraw(self, run: QueuedRun) -> bool:
        """Delete the run or, if it is over, its order. False if a worker has it."""
        if run.status == "running" and run.holder is not None and self._is_alive(run.holder):
            return False
        change = "UPDATE perdure_runs SET work = NULL" if run.over else "DELETE FROM perdure_runs"
        as_read = "WHERE run_id = ? AND status = ? AND coalesce(holder, 0) = ?"
        changed = False

        def work(execute: Execute) -> None:
            nonlocal changed
            changed = bool(
                execute(f"{change} {as_read}", (run.run_id, run.status, run.holder or 0))
            )
            if changed:
                execute("DELETE FROM perdure_events WHERE run_id = ?", (run.run_id,))

        self._atomically(work)
        return changed

    def has_queue(self, thread_id: str) -> bool:
        """Whether any run of the thread is unfinished, even one that is not due."""
        return bool(self._rows("perdure_runs", f"SELECT 1 {_OPEN_RUNS} LIMIT 1", thread_id))

    def is_running(self, thread_id: str) -> bool:
        """A worker has a run from before it holds the thread until after it has let go."""
        return any(map(self._is_alive, self._holders(thread_id)))

    def _holders(self, thread_id: str) -> list[int]:
        sql = f"SELECT holder {_OPEN_RUNS} AND status = 'running'"
        return [holder for (holder,) in self._rows("perdure_runs", sql, thread_id)]

    def deleting(self, thread_id: str, reach: Reach) -> Callable[[Execute], None]:
        """The server's part of the transaction that deletes a thread. That may raise `busy`."""
        name = (escape(thread_id),)
        present = set() if reach == "log" else self._db.tables()
        holders = self._holders(thread_id) if "perdure_runs" in present else []
        dead = next((holder for holder in holders if not self._is_alive(holder)), -1)
        obstacle: tuple[str, Sequence[Any]] = (_FIND_OPEN, name)
        if reach == "all":
            obstacle = f"{_FIND_OPEN} AND status = 'running' AND holder <> ?", (*name, dead)

        def work(execute: Execute) -> None:
            for table in filter(present.__contains__, _BEFORE_RUNS):
                execute(f"DELETE FROM {table} WHERE thread_id = ?", name)
            if "perdure_runs" in present:
                if execute(*obstacle):
                    raise busy(thread_id)
                execute(_EVENTS, name)
                execute("DELETE FROM perdure_runs WHERE thread_id = ?", name)

        return work

    def sealed(self, rows: int) -> Iterator[list[Cell]]:
        """Every sealed value, those of so many rows at a time."""
        for table in filter(self._db.tables().__contains__, SEALED):
            keys, columns = SEALED[table]
            size, order = len(keys), ", ".join(keys)
            select = f"SELECT {order}, {', '.join(columns)} FROM {table} {{}} ORDER BY {order}"
            clause, after = "", ()
            while page := self._db.query(f"{select.format(clause)} LIMIT ?", (*after, rows)):
                yield [
                    Cell(table, column, row[:size], blob)
                    for row in page
                    for column, blob in zip(columns, row[size:], strict=True)
                    if blob is not None
                ]
                clause, after = f"WHERE ({order}) > ({', '.join('?' * size)})", page[-1][:size]

    def replace(self, changes: Sequence[tuple[Cell, bytes]]) -> None:
        """In one transaction. A value that the server has changed since it was read stays."""

        def work(execute: Execute) -> None:
            for (table, column, key, old), new in changes:
                same = " AND ".join(f"{name} = ?" for name in (*SEALED[table][0], column))
                execute(f"UPDATE {table} SET {column} = ? WHERE {same}", (new, *key, old))

        self._atomically(work)
