"""The SQLite dialect: one connection in WAL mode, with every commit synced to disk."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from perdure._model.errors import (
    DamagedRecordError,
    NewerFormatError,
    NotADatabaseError,
    StorageError,
)
from perdure._storage import locks
from perdure._storage.sql import Execute
from perdure._storage.tables import FORMAT

DEFAULT_TIMEOUT = 10.0  # seconds to wait for another process's write

_TYPES = {"serial": "INTEGER PRIMARY KEY", "text": "TEXT", "blob": "BLOB", "real": "REAL"}
_META = (
    "CREATE TABLE IF NOT EXISTS perdure_meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    f"INSERT INTO perdure_meta VALUES ('format', '{FORMAT}') ON CONFLICT (key) DO NOTHING",
)

_databases: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()
_inherited: list[sqlite3.Connection] = []


def _leave_connections_to_parent() -> None:
    # A child must neither use nor close a connection that its parent opened.
    for database in _databases:
        database._lock = threading.RLock()
        if database._path and database._connection is not None:
            _inherited.append(database._connection)
            database._connection = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_connections_to_parent)


class SqliteDatabase:
    """A file by its path or, with `connection`, a database that only that connection can reach."""

    def __init__(
        self,
        path: str | os.PathLike[str] = ":memory:",
        *,
        connection: sqlite3.Connection | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        create: bool = True,
        read_only: bool = False,
    ) -> None:
        self.where = os.fspath(path) or ":memory:"
        self._path = "" if self.where == ":memory:" else os.path.realpath(self.where)
        self.blocks = bool(self._path)
        self._connection = connection
        self._borrowed = connection is not None
        self._timeout, self._create, self._read_only = timeout, create, read_only
        self._needed: dict[str, Sequence[str]] = {"perdure_meta": _META}
        self._ready = self._closed = False
        # Re-entrant, because the garbage collector may close a stream at any point.
        self._lock = threading.RLock()
        _databases.add(self)

    @classmethod
    def of(cls, given: Any) -> SqliteDatabase:
        """The database at a path, or behind a connection of sqlite3 or aiosqlite."""
        if isinstance(given, cls):
            return given
        if isinstance(given, str | os.PathLike):
            return cls(given)
        if isinstance(given, sqlite3.Connection):
            return cls._behind(given)
        if not hasattr(given, "_connector"):
            raise TypeError(f"Expected a path or an SQLite connection, got {given!r:.100}.")
        # aiosqlite says which file it has only to a coroutine, so ask a twin of its connection.
        with closing(given._connector()) as twin:
            found = cls._behind(twin)
        return found if found._path else cls()

    @classmethod
    def _behind(cls, connection: sqlite3.Connection) -> SqliteDatabase:
        # A file gets a connection of our own, so that we neither commit the user's transactions
        # nor depend on their settings.
        try:
            (waits,) = _plain(connection).execute("PRAGMA busy_timeout").fetchone()
            files = _plain(connection).execute("PRAGMA database_list").fetchall()
            read_only = _is_read_only(connection)
        except sqlite3.Error as error:
            raise cls("the given connection")._explain(error) from error
        path = next(file for _, name, file in files if name == "main")
        if not path:
            return cls(connection=connection)
        return cls(path, timeout=waits / 1000, read_only=read_only)

    def open(self) -> sqlite3.Connection:
        with self._using() as connection:
            return connection

    def ensure(self, table: str, schema: Sequence[str]) -> None:
        with self._lock:
            self._needed[table], self._ready = schema, False

    def tables(self) -> set[str]:
        sql = "SELECT name FROM sqlite_master WHERE type = 'table'"
        return {name for (name,) in self.query(sql)}

    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]:
        with self._using() as connection:
            return _plain(connection).execute(sql, arguments).fetchall()

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> int:
        if self._borrowed:
            with self.transaction() as execute:
                return execute(sql, arguments)
        with self._lock:  # `_using`, spelt out for the statement that every step runs
            try:
                return self._connected().execute(sql, arguments).rowcount
            except sqlite3.Error as error:
                raise self._explain(error) from error

    @contextmanager
    def transaction(self) -> Iterator[Execute]:
        with self._using() as connection, _transaction(connection):
            yield lambda sql, arguments: connection.execute(sql, arguments).rowcount

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                yield self._connected()
            except sqlite3.Error as error:
                raise self._explain(error) from error

    def _connected(self) -> sqlite3.Connection:
        if self._closed:
            raise StorageError(f"{self.where} has been closed. Use it inside its `with` block.")
        if self._connection is None:
            self._connection, self._ready = self._connect(), False
        if not self._ready:
            self._prepare(self._connection)
            self._ready = True
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        if self._path:
            if os.path.isdir(self._path):
                raise NotADatabaseError(f"{self.where} is a folder. Name a database file in it.")
            if os.path.exists(self._path) and not os.path.isfile(self._path):
                raise self._not_a_database()  # a pipe would block, and a device keep nothing
            if not self._create and not os.path.exists(self._path):
                raise NotADatabaseError(f"There is no database at {self.where}. Check the path.")
            try:
                Path(self._path).parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise StorageError(f"Cannot create the folder of {self.where}: {error}") from error
        target = f"{Path(self._path).as_uri()}?mode=ro" if self._read_only else self._path
        return sqlite3.connect(
            target or ":memory:",
            timeout=self._timeout,
            isolation_level=None,
            check_same_thread=False,
            uri=self._read_only,
        )

    def _prepare(self, connection: sqlite3.Connection) -> None:
        """Look before writing: what is not ours to change stays untouched."""
        listed = _plain(connection).execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        present = {name for (name,) in listed}
        if "perdure_meta" in present:
            self._check_format(connection)
        elif not self._create:
            raise NotADatabaseError(f"{self.where} is no Perdure database. Check the path.")
        elif self._path and not present and 0 < os.path.getsize(self._path) < 512:
            raise self._not_a_database()  # SQLite takes a one-byte file for an empty one
        elif {"checkpoints", "writes"} <= present:
            warnings.warn(
                f"{self.where} holds LangGraph's checkpoints. They stay as they are, but Perdure "
                "keeps threads in tables of its own. `perdure import` copies them over.",
                stacklevel=2,
            )
        if self._path:
            self._use_wal(connection)
            connection.execute("PRAGMA synchronous = FULL")
        if missing := [schema for table, schema in self._needed.items() if table not in present]:
            with _transaction(connection):
                for statement in (statement for schema in missing for statement in schema):
                    connection.execute(statement.format_map(_TYPES))

    def _check_format(self, connection: sqlite3.Connection) -> None:
        sql = "SELECT value FROM perdure_meta WHERE key = 'format'"
        (found,) = _plain(connection).execute(sql).fetchone() or ("",)
        if not str(found).isdecimal():
            raise DamagedRecordError(f"{self.where} has lost its format version. Restore a backup.")
        if int(found) > FORMAT:
            raise NewerFormatError(
                f"{self.where} has format {found}, and this release of Perdure reads formats up "
                f"to {FORMAT}. It was left untouched. Upgrade Perdure."
            )

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        # Unlike other statements, this one does not wait when processes start together.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if _code(error) == sqlite3.SQLITE_READONLY:
                    return
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    def _not_a_database(self) -> NotADatabaseError:
        return NotADatabaseError(
            f"{self.where} is no Perdure database: it is not an SQLite file. It was left "
            "untouched. Check the path."
        )

    def _explain(self, error: sqlite3.Error) -> StorageError:
        where, intact = self.where, "What was committed is intact, and the thread can be continued."
        match _code(error):
            case sqlite3.SQLITE_NOTADB:
                return self._not_a_database()
            case sqlite3.SQLITE_CORRUPT:
                return DamagedRecordError(
                    f"{where} is damaged ({error}). Restore a backup, or salvage it with "
                    "`sqlite3 FILE .recover`."
                )
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
                cause = (
                    f"it stayed locked for {self._timeout:g}s. End the transaction that holds it"
                )
            case sqlite3.SQLITE_FULL:
                cause = "the disk is full. Free some space"
            case sqlite3.SQLITE_IOERR:
                cause = f"{error}. Check whether the disk is full or failing"
            case sqlite3.SQLITE_READONLY if self._read_only:
                cause = "the given connection is read-only. Open it for writing"
            case sqlite3.SQLITE_READONLY | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_PERM:
                cause = f"{error}. Check the permissions of the file and its folder"
            case _ if "same thread" in str(error):
                cause = "the connection is bound to one thread. Pass check_same_thread=False"
            case _:
                cause = str(error).rstrip(".")
        return StorageError(f"Cannot use {where}: {cause}. {intact}")

    def hold(self, run: int) -> None:
        if self._path:
            try:
                locks.hold(f"{self._path}-runs", run)
            except OSError as error:
                raise StorageError(
                    f"Cannot lock {self.where}-runs: {error.strerror}. Check the permissions of "
                    "that file and its folder. Nothing was changed."
                ) from error

    def drop(self, run: int) -> None:
        locks.drop(f"{self._path}-runs", run)

    def alive(self, run: int) -> bool:
        try:
            return bool(self._path) and locks.alive(f"{self._path}-runs", run)
        except OSError as error:
            raise StorageError(
                f"Cannot tell which runs are live in {self.where}: {error}."
            ) from error

    def close(self) -> None:
        with self._lock:
            if self._connection is not None and not self._borrowed:
                self._connection.close()
            self._connection, self._closed = None, True

    def __del__(self) -> None:
        with suppress(Exception):
            self.close()


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_read_only(connection: sqlite3.Connection) -> bool:
    if _plain(connection).execute("PRAGMA query_only").fetchone()[0]:
        return True
    # No pragma shows mode=ro. The plan of a write transaction does, and takes no lock.
    plan = _plain(connection).execute("EXPLAIN BEGIN IMMEDIATE").fetchall()
    return ("Transaction", 0, 0) in (step[1:4] for step in plan)


def _plain(connection: sqlite3.Connection) -> sqlite3.Cursor:
    """A cursor that returns tuples, whatever row factory the connection's owner chose."""
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[None]:
    nested = connection.in_transaction
    connection.execute("SAVEPOINT perdure" if nested else "BEGIN IMMEDIATE")
    try:
        yield
        connection.execute("RELEASE perdure" if nested else "COMMIT")
    except BaseException:
        if connection.in_transaction:
            connection.execute("ROLLBACK TO perdure" if nested else "ROLLBACK")
            if nested:
                connection.execute("RELEASE perdure")
        raise
