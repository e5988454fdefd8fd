"""The savers that users make, one for each place that threads can be kept in."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self

from perdure._storage.interop.saver import Saver
from perdure._storage.interop.serde import SerializerProtocol
from perdure._storage.memory import MemoryTables
from perdure._storage.sql import SqlTables
from perdure._storage.sqlite import DEFAULT_TIMEOUT, SqliteDatabase

__all__ = ["AsyncSqliteSaver", "InMemorySaver", "Saver", "SqliteSaver", "connect"]


class InMemorySaver(Saver):
    """Keeps threads for as long as this object lives."""

    def __init__(self, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(MemoryTables(), serde)


class _OnSqlite(Saver):
    def __init__(self, conn: Any, *, serde: SerializerProtocol | None = None) -> None:
        self._database = SqliteDatabase.of(conn)
        self._given = None if isinstance(conn, SqliteDatabase | str | os.PathLike) else conn
        super().__init__(SqlTables(self._database), serde)

    @property
    def conn(self) -> Any:
        return self._given or self._database.open()


class SqliteSaver(_OnSqlite):
    """Keeps threads in an SQLite file, given as a path or a connection."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str) -> Iterator[Self]:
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
        async with cls(conn_string) as saver:
            yield saver

    async def setup(self) -> None:
        from perdure._drive.aio import ASYNC

        await ASYNC.blocking(self._database.open)


def connect(
    url: str | os.PathLike[str],
    *,
    create: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    serde: SerializerProtocol | None = None,
) -> SqliteSaver:
    """A saver for a file path, `sqlite:///path` or ":memory:", checked and ready for use.

    Without `create`, the database must exist. `timeout` is how many seconds to wait for another
    process's write.
    """
    path = os.fspath(url)
    scheme, separator, rest = path.partition("://")
    if separator and (scheme != "sqlite" or rest[:1] not in ("", "/")):
        raise ValueError(
            f"Cannot open a {scheme}:// URL like this one. Give a file path, "
            "sqlite:///relative/path or sqlite:////absolute/path."
        )
    if not path:
        raise ValueError("The database path is empty. Give a file path, or ':memory:'.")
    path = os.path.expanduser(rest[1:] if separator else path)
    saver = SqliteSaver(SqliteDatabase(path, timeout=timeout, create=create), serde=serde)
    try:
        saver.setup()
    except BaseException:
        saver.close()
        raise
    return saver
