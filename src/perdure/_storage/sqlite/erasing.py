"""Removes what is left of deleted rows from the file and its log.

`secure_delete` overwrites a row where it is. Two kinds of copy stay: the old pages in the log, and
those that SQLite leaves in the unused middle of a page when it moves rows between pages. Only
writing the tables anew removes the latter, and that takes time in proportion to the file.
"""

from __future__ import annotations

import os
import sqlite3
import time

from perdure._storage import locks
from perdure._storage.sqlite import files, wal

# Bytes that ordinary deletions may rewrite: at once, and each second in the long run.
_MOST, _RATE = 32 * 2**20, 2**18
_REWRITING = 0  # the byte of the `-runs` file that tells other processes why they must wait
_PAUSE = 0.001  # seconds

_OURS = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'perdure_*'"


class Eraser:
    def __init__(self, path: str) -> None:
        self._path = path
        self.owes_rewrite = self.owes_log = False
        self._allowance, self._counted_at = float(_MOST), time.monotonic()

    def erase(self, connect: wal.Connect, patience: float, at_any_cost: bool) -> None:
        """`patience` is the seconds to wait for readers. What is not done stays owed."""
        connection = connect()
        try:
            if self.owes_rewrite and (at_any_cost or self._affords_rewrite()):
                announce_rewrite(self._path)
                self.owes_log = True
                _rewrite(connection)
                self.owes_rewrite = False
            if self.owes_log:
                self.owes_log = not self._empty_log(connection, connect, patience)
        finally:
            try:
                end_rewrite(self._path)
            except BaseException:  # it was interrupted
                end_rewrite(self._path)
                raise
            finally:
                connection.close()

    def _empty_log(
        self, connection: sqlite3.Connection, connect: wal.Connect, patience: float
    ) -> bool:
        deadline, pause = time.monotonic() + patience, _PAUSE
        while not wal.empty(self._path, connection, connect):
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause := min(2 * pause, patience / 10))
        return True

    def last_chance(self) -> None:
        self._allowance = _MOST

    def _affords_rewrite(self) -> bool:
        now, cost = time.monotonic(), os.path.getsize(self._path) + wal.size(self._path)
        self._allowance = min(self._allowance + (now - self._counted_at) * _RATE, _MOST)
        self._counted_at = now
        if cost > self._allowance:
            return False
        self._allowance -= cost
        return True


def _rewrite(connection: sqlite3.Connection) -> None:
    """Not by VACUUM, which can change the row ids of an application's tables in the file."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for (table,) in connection.execute(_OURS).fetchall():
            name = '"{}"'.format(table.replace('"', '""'))
            connection.execute(f"CREATE TEMP TABLE kept AS SELECT * FROM main.{name}")
            connection.execute(f"DELETE FROM main.{name}")
            connection.execute(f"INSERT INTO main.{name} SELECT * FROM temp.kept")
            connection.execute("DROP TABLE temp.kept")


def announce_rewrite(path: str) -> None:
    """Other processes then wait for the file, beyond their timeout."""
    while True:
        try:
            return locks.hold(f"{path}-runs", _REWRITING, files.mode_of(path))
        except BlockingIOError:  # another process is rewriting, or looking whether one is
            time.sleep(_PAUSE)


def end_rewrite(path: str) -> None:
    locks.drop(f"{path}-runs", _REWRITING)


def is_rewriting(path: str) -> bool:
    return locks.alive(f"{path}-runs", _REWRITING)
