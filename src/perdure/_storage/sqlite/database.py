"""One connection to a file or to memory, made on first use."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from perdure._io import baton, forks
from perdure._model.errors import (
    NotADatabaseError,
    StorageError,
)
from perdure._storage import locks, migrations
from perdure._storage.batches import Execute
from perdure._storage.schema import FORMAT, Group
from perdure._storage.sql import warn_of_langgraph
from perdure._storage.sqlite import erasing, errors, files, statements, wal

T = TypeVar("T")

DEFAULT_TIMEOUT = 10.0  # seconds to wait for another process's write

_TYPES = {
    "serial": "INTEGER PRIMARY KEY",
    "never_reused": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "text": "TEXT",
    "blob": "BLOB",
    "vector": "BLOB",
    "real": "REAL",
    "in_key_order": " WITHOUT ROWID",
}
_LOG_STEP = wal.LIMIT // 16  # growth after which a checkpoint that readers held up is tried again
_MEASURE_EVERY = 0.003  # seconds between looks at the log's size, in which it cannot grow much
_READERS = 0.25  # seconds for which an ordinary deletion waits for readers of the old pages
_ALONE = partial(baton.aside, statements.changed)  # a statement that is its own commit

_inherited: dict[str, list[sqlite3.Connection | None]] = {}  # by path; never to be used or closed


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
        self._needed: set[Group] = {"meta"}
        self._ready = self.closed = False
        # Re-entrant, because the garbage collector may close a stream at any point.
        self._lock = threading.RLock()
        self._mode = 0o600
        self._checkpoint_from, self._measure_at = wal.LIMIT, 0.0
        self._eraser = erasing.Eraser(self._path)
        kind = SqliteDatabase
        forks.register(self, "_lock", before=kind._disconnect, in_child=kind._note_inheritance)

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
            [(waits,)] = statements.rows(connection, "PRAGMA busy_timeout")
            attached = statements.rows(connection, "PRAGMA database_list")
            read_only = statements.is_read_only(connection)
        except sqlite3.Error as error:
            raise cls("the given connection")._explain(error) from error
        path = next(file for _, name, file in attached if name == "main")
        if not path:
            return cls(connection=connection)
        return cls(path, timeout=waits / 1000, read_only=read_only)

    @property
    def place(self) -> object:
        return self._path or id(self._connection if self._borrowed else self)

    def open(self) -> sqlite3.Connection:
        connection: sqlite3.Connection = self._use(lambda opened: opened)
        return connection

    @property
    def file(self) -> str:
        return self._path

    def ensure(self, group: Group) -> None:
        with self._lock:
            self._needed.add(group)
            self._ready = False

    def tables(self) -> set[str]:
        return self._use(statements.tables)

    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]:
        return self._use(statements.rows, sql, arguments)

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> int:
        if self._borrowed:
            return self.atomically(lambda execute: execute(sql, arguments))
        return self._use(self._write, _ALONE, sql, arguments)  # type: ignore[no-any-return]

    def atomically(self, work: Callable[[Execute], T]) -> T:
        return self._use(self._write, statements.transact, work)  # type: ignore[no-any-return]

    def together(self, statements: Sequence[tuple[str, Sequence[Any]]]) -> list[int]:
        return self.atomically(lambda execute: [execute(*one) for one in statements])

    def _use(self, action: Callable[..., T], *args: Any) -> T:
        is_early = baton.acquire_early(self._lock)
        with self._lock:
            if is_early:
                self._lock.release()
            while True:
                try:
                    return action(self._connected(), *args)
                except sqlite3.Error as error:
                    if errors.code(error) != sqlite3.SQLITE_BUSY or not self._is_being_rewritten():
                        raise self._explain(error) from error
                time.sleep(0.01)

    def _is_being_rewritten(self) -> bool:
        return bool(self._path) and erasing.is_rewriting(self._path)

    def _write(self, connection: sqlite3.Connection, write: Callable[..., Any], *args: Any) -> Any:
        result = write(connection, *args)
        if self._path and time.monotonic() >= self._measure_at:
            size, self._measure_at = wal.size(self._path), time.monotonic() + _MEASURE_EVERY
            if size <= wal.LIMIT:
                self._checkpoint_from = wal.LIMIT
            elif size > self._checkpoint_from and not connection.in_transaction:
                self._checkpoint_from = size + _LOG_STEP
                with suppress(sqlite3.Error):  # the commit stands, and a later one tries again
                    wal.checkpoint(connection, self._new_connection)
                if self._eraser.owes_log:
                    self._erase_quietly(0)
        return result

    def erase_deleted(self, at_any_cost: bool = False) -> None:
        if not self._path:
            return
        with self._lock:
            patience = 0 if self._eraser.owes_log else _READERS
            self._eraser.owes_rewrite = self._eraser.owes_log = True
            if not at_any_cost:
                self._erase_quietly(patience)
                return
            self._use(lambda _: self._eraser.erase(self._new_connection, self._timeout, True))
            if self._eraser.owes_log:
                raise StorageError(
                    f"The data is deleted, but its bytes are still in {self.where}, because a "
                    f"reader has kept an older snapshot open for {self._timeout:g}s. End that "
                    "transaction, and call this again."
                )

    def _erase_quietly(self, patience: float) -> None:
        """A deletion must succeed on a full disk too."""
        if self._connection is not None and not self._connection.in_transaction:
            try:
                self._eraser.erase(self._new_connection, patience, False)
            except (sqlite3.Error, OSError) as error:
                import logging

                said = "Deleted rows stay in %s until the next deletion: %s"
                logging.getLogger("perdure").warning(said, self.where, error)

    def _connected(self) -> sqlite3.Connection:
        if self.closed:
            raise StorageError(f"{self.where} has been closed. Use it inside its `with` block.")
        if self._connection is None:
            self._connection, self._ready = self._connect(), False
        if not self._ready:
            self._prepare(self._connection)
            self._ready = True
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        if self._path in _inherited:
            raise StorageError(
                f"Cannot use {self.where} in this process: it was forked while a connection that "
                "Perdure could not close had the file open, and SQLite would lose commits. Nothing "
                "was changed. Close your own sqlite3 connections to the file before the fork."
            )
        if self._path:
            self._check_path()
        return self._open_file()

    def _check_path(self) -> None:
        if os.path.isdir(self._path):
            raise NotADatabaseError(f"{self.where} is a folder. Name a database file in it.")
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise errors.not_a_database(self.where)  # a pipe would block, and a device keep nothing
        if not self._create and not os.path.exists(self._path):
            raise NotADatabaseError(f"There is no database at {self.where}. Check the path.")
        try:
            files.make_folder(Path(self._path).parent)
        except OSError as error:
            raise StorageError(f"Cannot create the folder of {self.where}: {error}") from error
        if self._create and not self._read_only:
            files.make_file(self._path)

    def _open_file(self) -> sqlite3.Connection:
        target = f"{Path(self._path).as_uri()}?mode=ro" if self._read_only else self._path
        return sqlite3.connect(
            target or ":memory:",
            timeout=self._timeout,
            isolation_level=None,
            check_same_thread=False,
            uri=self._read_only,
        )

    def _new_connection(self) -> sqlite3.Connection:
        """One more, for a moment."""
        connection = self._open_file()
        try:
            statements.configure(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        """Look before writing: what is not ours to change stays untouched."""
        session = migrations.Session(
            self.where,
            partial(statements.tables, connection),
            partial(statements.rows, connection),
            lambda sql, arguments: connection.execute(sql.format_map(_TYPES), arguments),
            self._path,
        )
        if (found := migrations.stored_format(session)) is None:
            self._check_may_create(session.tables())
        elif found < FORMAT and self._read_only:
            raise StorageError(
                f"{self.where} has the older format {found}, and cannot be upgraded while it is "
                "read-only. Open it once with write access, as `perdure threads` does."
            )
        if self._path:
            self._mode = files.mode_of(self._path)
            self._use_wal(connection)
            statements.configure(connection)
        if migrations.has_work(session, self._needed):
            update = partial(migrations.bring_up_to_date, session, self._needed)
            try:
                if self._path and found not in (None, FORMAT):
                    erasing.announce_rewrite(self._path)
                    self._eraser.owes_rewrite = True  # of the credentials that were in clear
                statements.transact(connection, lambda _: update())
            finally:
                erasing.end_rewrite(self._path)

    def _check_may_create(self, present: set[str]) -> None:
        if not self._create:
            raise NotADatabaseError(f"{self.where} is no Perdure database. Check the path.")
        if self._path and not present and 0 < os.path.getsize(self._path) < 512:
            raise errors.not_a_database(self.where)  # SQLite takes a one-byte file for an empty one
        if {"checkpoints", "writes"} <= present:
            warn_of_langgraph(self.where)

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        # Unlike other statements, this one does not wait when processes start together.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                statements.rows(connection, "PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if errors.code(error) == sqlite3.SQLITE_READONLY:
                    return
                if errors.code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    def _explain(self, error: sqlite3.Error) -> StorageError:
        return errors.explained(error, self.where, self._timeout, self._read_only)

    def hold(self, run: int) -> None:
        if self._path:
            try:
                locks.hold(f"{self._path}-runs", run, self._mode)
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

    def _disconnect(self) -> None:
        """Before a fork. Each side connects again when it has to."""
        if self._path and (connection := self._connection) and not connection.in_transaction:
            self._connection = None
            connection.close()

    def _note_inheritance(self) -> None:
        if self._path and (self._connection or files.has_open_index(self._path)):
            _inherited.setdefault(self._path, []).append(self._connection)
            self._connection = None

    def close(self) -> None:
        with self._lock:
            if self._eraser.owes_rewrite or self._eraser.owes_log:
                self._eraser.last_chance()
                self._erase_quietly(0)
            connection, self._connection, self.closed = self._connection, None, True
            if connection is not None and not self._borrowed:
                connection.close()

    def __del__(self) -> None:
        with suppress(Exception):
            self.close()
