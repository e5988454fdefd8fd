"""SQLite's errors, in our words."""

from __future__ import annotations

import sqlite3

from perdure._model.errors import DamagedRecordError, NotADatabaseError, StorageError
from perdure._storage.sqlite import fence


def code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def not_a_database(where: str) -> NotADatabaseError:
    return NotADatabaseError(
        f"{where} is no Perdure database: it is not an SQLite file. It was left "
        "untouched. Check the path."
    )


def explained(error: sqlite3.Error, where: str, timeout: float, read_only: bool) -> StorageError:
    intact = "What was committed is intact, and the thread can be continued."
    match code(error):
        case sqlite3.SQLITE_NOTADB:
            return not_a_database(where)
        case sqlite3.SQLITE_CORRUPT:
            return DamagedRecordError(
                f"{where} is damaged ({error}). Restore a backup, or salvage it with "
                "`sqlite3 FILE .recover`."
            )
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
            cause = f"it stayed locked for {timeout:g}s. End the transaction that holds it"
        case sqlite3.SQLITE_FULL:
            cause = "the disk is full. Free some space"
        case sqlite3.SQLITE_IOERR:
            cause = f"{error}. Check whether the disk is full or failing"
        case sqlite3.SQLITE_READONLY if read_only:
            cause = "the given connection is read-only. Open it for writing"
        case sqlite3.SQLITE_READONLY | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_PERM:
            cause = f"{error}. Check the permissions of the file and its folder"
        case sqlite3.SQLITE_CONSTRAINT if str(error) == fence.REASON:
            return StorageError(f"Cannot change {where}: {error}.")
        case _ if "same thread" in str(error):
            cause = "the connection is bound to one thread. Pass check_same_thread=False"
        case _:
            cause = str(error).rstrip(".")
    return StorageError(f"Cannot use {where}: {cause}. {intact}")
