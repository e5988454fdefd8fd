"""The stores that keep items in an SQLite file."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self

from perdure._storage.interop.serde import SerializerProtocol, custom
from perdure._storage.keys import Key
from perdure._storage.sqlite import SqliteDatabase
from perdure._storage.stores.items import IndexConfig, TTLConfig
from perdure._storage.stores.sketches import SqliteBackend
from perdure._storage.stores.sql import Deserializer
from perdure._storage.stores.store import AsyncUpkeep, Store, SyncUpkeep, off_loop


class SqliteIndexConfig(IndexConfig, total=False):
    """An `IndexConfig` that also takes its fields as `text_fields`."""

    text_fields: list[str] | str | None  # another name for `fields`


class _OnSqlite(Store):
    def __init__(
        self,
        conn: Any,
        *,
        deserializer: Deserializer | None = None,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        serde: SerializerProtocol | None = None,
    ) -> None:
        self._database = database = SqliteDatabase.of(conn)
        self._given = None if isinstance(conn, SqliteDatabase | str | os.PathLike) else conn
        self._key = Key(database, custom(serde), "perdure_items")
        self._rows = SqliteBackend(database, self._key, deserializer)
        super().__init__(self._rows, index, ttl)

    def _borrow_key(self, serde: object) -> None:
        self._key.borrow(serde)

    @property
    def conn(self) -> Any:
        """The SQLite connection that was given, or else the one that Perdure opened."""
        return self._given or self._database.open()


class SqliteStore(_OnSqlite, SyncUpkeep):
    """Keeps items in an SQLite file, given as a path or a connection. A saver may share it."""

    @classmethod
    @contextmanager
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        serde: SerializerProtocol | None = None,
    ) -> Iterator[Self]:
        """Opens a store on an SQLite file, for the length of a `with` block."""
        with cls(conn_string, index=index, ttl=ttl, serde=serde) as store:
            yield store

    def setup(self) -> None:
        """Create the tables now. Otherwise that happens on first use."""
        self._database.open()


class AsyncSqliteStore(_OnSqlite, AsyncUpkeep):
    """`SqliteStore`, with the async spellings of `from_conn_string`, `setup` and sweeping."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(
        cls,
        conn_string: str,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        serde: SerializerProtocol | None = None,
    ) -> AsyncIterator[Self]:
        """Opens a store on an SQLite file, for the length of an `async with` block."""
        async with cls(conn_string, index=index, ttl=ttl, serde=serde) as store:
            yield store

    async def setup(self) -> None:
        """Opens the database and makes its tables now, as the first use would."""
        await off_loop(self._database.open)
