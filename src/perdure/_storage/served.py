"""What upkeep knows of the server's tables: which rows are a thread's, and which are sealed.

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
