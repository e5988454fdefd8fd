"""Moves the write-ahead log into the database file.

SQLite's own checkpoints run beside writers. Before 3.51.3 (and 3.50.7 and 3.44.6), a commit that
resets the log just as a checkpoint begins can be lost: "the WAL-reset bug" of sqlite.org/wal.html.
So they are turned off, and ours hold the write lock.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable

Connect = Callable[[], sqlite3.Connection]

LIMIT = 4 * 2**20  # bytes, as with SQLite's own 1,000 pages

# A log is cut back to its limit whenever it is reset, so a longer one is due for a checkpoint.
PRAGMAS = ("wal_autocheckpoint = 0", f"journal_size_limit = {LIMIT}")

_ONE_COMMIT = "REPLACE INTO perdure_meta SELECT * FROM perdure_meta WHERE key = 'format'"


def size(path: str) -> int:
    """Without `stat`, which `open` calls too. After one, Linux makes the next commit slower."""
    try:
        log = os.open(f"{path}-wal", os.O_RDONLY)
    except FileNotFoundError:
        return 0
    try:
        return os.lseek(log, 0, os.SEEK_END)
    finally:
        os.close(log)


def checkpoint(writer: sqlite3.Connection, connect: Connect) -> None:
    """A connection cannot checkpoint in its own transaction, so it takes a second."""
    mover = connect()
    try:
        with writer:
            writer.execute("BEGIN IMMEDIATE")
            mover.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    finally:
        mover.close()


def empty(path: str, writer: sqlite3.Connection, connect: Connect) -> bool:
    """Leave nothing older than this call in the log. False if a reader still needs something.

    A TRUNCATE checkpoint would keep all writers out while it waits for readers, and goes on without
    the write lock if it cannot get it.
    """
    before = _salt(path)
    checkpoint(writer, connect)
    writer.execute("PRAGMA journal_size_limit = 0").fetchall()
    with writer:
        writer.execute("BEGIN IMMEDIATE")
        if _salt(path) != before:  # another writer has reset it, and only to its own limit
            return False
        writer.execute(_ONE_COMMIT)
    return _salt(path) != before


def _salt(path: str) -> bytes:
    """The part of the log's header that changes with each reset. SQLite holds no lock on a log."""
    with open(f"{path}-wal", "rb") as log:
        return log.read(24)[16:]
