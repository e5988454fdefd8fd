"""Stops all writes to a file whose threads go on elsewhere. It can still be read.

Triggers do that for every process, also for one that has the file open, at no cost to other files.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from perdure._storage.batches import Execute
from perdure._storage.sql import Database

_PREFIX = "perdure_moved_"
REASON = (
    "it has been copied to Postgres, so work here would be lost or done twice. Use that database, "
    "or give it up and run `perdure copy PATH --undo`"
)


def put_up(execute: Execute, tables: Iterable[str]) -> None:
    for table, write in product(tables, ("insert", "update", "delete")):
        trigger = f"{_PREFIX}{table}_{write} BEFORE {write} ON {table}"
        execute(f"CREATE TRIGGER {trigger} BEGIN SELECT RAISE(ABORT, '{REASON}'); END", ())


def take_down(file: Database) -> bool:
    """False if there was none."""
    return bool(file.together([(f"DROP TRIGGER {name}", ()) for name in _triggers(file)]))


def is_up(file: Database) -> bool:
    return bool(_triggers(file))


def _triggers(file: Database) -> list[str]:
    sql = "SELECT name FROM sqlite_master WHERE type = 'trigger' AND name GLOB ?"
    return [name for (name,) in file.query(sql, (f"{_PREFIX}*",))]
