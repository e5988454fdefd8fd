"""The savers that users make, one for each place that threads can be kept in."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from perdure._storage.interop.saver import Saver
from perdure._storage.interop.serde import SerializerProtocol, maybe_add_typed_methods
from perdure._storage.keys import Key
from perdure._storage.memory import MemoryTables
from perdure._storage.sql import Database
from perdure._storage.sqlite import DEFAULT_TIMEOUT, SqliteDatabase
from perdure._storage.sqlite.tables import SqliteTables

if TYPE_CHECKING:
    from perdure._storage.postgres.database import PostgresDatabase

__all__ = [
    "AsyncPostgresSaver",
    "AsyncSqliteSaver",
    "InMemorySaver",
    "PostgresSaver",
    "Saver",
    "SqliteSaver",
    "connect",
]


class InMemorySaver(Saver):
    """Keeps threads for as long as this object lives."""

    def __init__(self, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(MemoryTables(), serde)


def _offered_key(database: Database, serde: SerializerProtocol | None) -> Key:
    key = Key(database, serde and maybe_add_typed_methods(serde), "perdure_checkpoints")
    key.offer()
    return key


class _OnSqlite(Saver):
    def __init__(self, conn: Any, *, serde: SerializerProtocol | None = None) -> None:
        self._database = SqliteDatabase.of(conn)
        self._given = None if isinstance(conn, SqliteDatabase | str | os.PathLike) else conn
        key = _offered_key(self._database, serde)
        super().__init__(SqliteTables(self._database, key), key.serde)

    @property
    def conn(self) -> Any:
        """The SQLite connection that was given, or else the one that Perdure opened."""
        return self._given or self._database.open()


class SqliteSaver(_OnSqlite):
    """Keeps threads in an SQLite file, given as a path or a connection."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str) -> Iterator[Self]:
        """Opens a saver on an SQLite file, for the length of a `with` block."""
        with cls(conn_string) as saver:
            yield saver

    def setup(self) -> None:
        """Create the tables now. Otherwise that happens on first use."""
        self._database.open()


class AsyncSqliteSaver(_OnSqlite):
    """`SqliteSaver`, with the async spellings of `from_conn_string` and `setup`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str) -> AsyncIterator[Self]:
        """Opens a saver on an SQLite file, for the length of an `async with` block."""
        async with cls(conn_string) as saver:
            yield saver

    async def setup(self) -> None:
        """Opens the database and makes its tables now, as the first use would."""
        await self._off_loop(self._database.open)


class PostgresOptions(TypedDict, total=False):
    schema: str | None  # where the tables are; by default, the first on the search path
    timeout: float  # seconds for which a fault is ridden out
    lease: float  # seconds of silence after which other processes take this one for dead
    max_connections: int | None


def postgres_database(conn: Any, **options: Any) -> PostgresDatabase:
    from perdure._storage.postgres.database import PostgresDatabase

    return conn if isinstance(conn, PostgresDatabase) else PostgresDatabase(conn, **options)


class _OnPostgres(Saver):
    def __init__(
        self,
        conn: Any,
        pipe: Any = None,
        serde: SerializerProtocol | None = None,
        **options: Unpack[PostgresOptions],
    ) -> None:
        from perdure._storage.postgres.tables import PostgresTables

        self._database = postgres_database(conn, **options)
        self._given, self.pipe = conn, pipe  # a pipeline is always used, though not this one
        key = _offered_key(self._database, serde)
        super().__init__(PostgresTables(self._database, key), key.serde)

    @property
    def conn(self) -> Any:
        """What was given or, for a URL, a psycopg connection that is the caller's to use."""
        return self._database.users_connection(self._given)


class PostgresSaver(_OnPostgres):
    """Keeps threads in Postgres, given as a URL, or as a psycopg connection or pool."""

    @classmethod
    @contextmanager
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        serde: SerializerProtocol | None = None,
        **options: Unpack[PostgresOptions],
    ) -> Iterator[Self]:
        """Opens a saver on a Postgres URL, for the length of a `with` block."""
        with cls(conn_string, serde=serde, **options) as saver:
            yield saver

    def setup(self) -> None:
        """Create the tables now. Otherwise that happens on first use."""
        self._database.open()


class AsyncPostgresSaver(_OnPostgres):
    """`PostgresSaver`, with the async spellings of `from_conn_string` and `setup`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        serde: SerializerProtocol | None = None,
        **options: Unpack[PostgresOptions],
    ) -> AsyncIterator[Self]:
        """Opens a saver on a Postgres URL, for the length of an `async with` block."""
        async with cls(conn_string, serde=serde, **options) as saver:
            yield saver

    async def setup(self) -> None:
        """Opens the database and makes its tables now, as the first use would."""
        await self._off_loop(self._database.open)


def connect(
    url: str | os.PathLike[str],
    *,
    create: bool = True,
    timeout: float | None = None,
    serde: SerializerProtocol | None = None,
    **postgres: Any,
) -> SqliteSaver | PostgresSaver:
    """A saver for a path, ":memory:", `sqlite:///path` or `postgresql://...`, ready for use.

    Without `create`, the tables must exist. `timeout` is how many seconds to wait for another
    process's write, or for a server. Other options are those of `PostgresSaver`.
    """
    saver: SqliteSaver | PostgresSaver
    where = os.fspath(url)
    if is_postgres(where):
        options = postgres | ({} if timeout is None else {"timeout": timeout})
        saver = PostgresSaver(postgres_database(where, create=create, **options), serde=serde)
    elif postgres:
        raise TypeError(f"Only a postgresql:// URL takes {', '.join(postgres)}.")
    else:
        waits = DEFAULT_TIMEOUT if timeout is None else timeout
        saver = SqliteSaver(SqliteDatabase(_path(where), timeout=waits, create=create), serde=serde)
    try:
        saver.setup()
    except BaseException:
        saver.close()
        raise
    return saver


def is_postgres(url: str) -> bool:
    return bool(re.match(r"(?i)postgres(ql)?(\+\w+)?://", url))


def _path(path: str) -> str:
    scheme, separator, rest = path.partition("://")
    if separator and (scheme != "sqlite" or rest[:1] not in ("", "/")):
        raise ValueError(
            f"Cannot open a {scheme}:// URL like this one. Give a file path, "
            "sqlite:///relative/path, sqlite:////absolute/path or postgresql://host/database."
        )
    if not path:
        raise ValueError("The database path is empty. Give a file path, or ':memory:'.")
    return os.path.expanduser(rest[1:] if separator else path)
