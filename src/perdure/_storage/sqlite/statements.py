"""What is done with one `sqlite3` connection, ours or the user's."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, TypeVar

from perdure._io import baton
from perdure._storage.batches import Execute
from perdure._storage.sqlite import wal

T = TypeVar("T")

# On macOS, only F_FULLFSYNC gets past the drive's cache. `fullfsync` covers checkpoints too.
_PRAGMAS = ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON", *wal.PRAGMAS)

_savepoints = count()


def is_read_only(connection: sqlite3.Connection) -> bool:
    if rows(connection, "PRAGMA query_only")[0][0]:
        return True
    # No pragma shows mode=ro. The plan of a write transaction does, and takes no lock.
    plan = rows(connection, "EXPLAIN BEGIN IMMEDIATE")
    return ("Transaction", 0, 0) in (step[1:4] for step in plan)


def rows(connection: sqlite3.Connection, sql: str, arguments: Sequence[Any] = ()) -> list[Any]:
    cursor = connection.cursor()
    try:
        cursor.row_factory = None  # tuples, whatever the connection's owner chose
        return cursor.execute(sql, arguments).fetchall()
    finally:
        cursor.close()  # half read, it would keep the connection on an old snapshot


def changed(connection: sqlite3.Connection, sql: str, arguments: Sequence[Any]) -> int:
    return connection.execute(sql, arguments).rowcount


def tables(connection: sqlite3.Connection) -> set[str]:
    sql = "SELECT name FROM sqlite_master WHERE type = 'table'"
    return {name for (name,) in rows(connection, sql)}


def configure(connection: sqlite3.Connection) -> None:
    for pragma in _PRAGMAS:
        rows(connection, f"PRAGMA {pragma}")


def transact(connection: sqlite3.Connection, work: Callable[[Execute], T]) -> T:
    begin, commit, undo = "BEGIN IMMEDIATE", "COMMIT", "ROLLBACK"
    if connection.in_transaction:  # its end also ends a savepoint that was undone
        name = f"perdure_{next(_savepoints)}"
        begin, commit, undo = f"SAVEPOINT {name}", f"RELEASE {name}", f"ROLLBACK TO {name}"
    try:
        baton.aside(connection.execute, begin)  # another process may be writing
        result = work(partial(changed, connection))
        baton.aside(connection.execute, commit)
    except BaseException:
        try:  # noqa: SIM105 (`suppress` is Python, whose entry can be interrupted)
            connection.execute(undo)
        except sqlite3.OperationalError:  # it had not begun, or has ended already
            pass
        raise
    return result
