"""Caches of task results. They hold bytes, so every hit is a value of its own."""

from __future__ import annotations

import json
import os
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from perdure._io import forks
from perdure._storage.batches import Execute
from perdure._storage.escaping import escape
from perdure._storage.interop.serde import JsonPlusSerializer, SerializerProtocol
from perdure._storage.keys import Key
from perdure._storage.sql import Database
from perdure._storage.sqlite import SqliteDatabase

ValueT = TypeVar("ValueT")
"""The type of the values that a cache holds."""
Namespace = tuple[str, ...]
"""The group that a cache entry is in. Each node or task has its own, and `clear` empties it."""
FullKey = tuple[Namespace, str]
"""The address of a cache entry: its namespace, and its key there."""


class BaseCache(ABC, Generic[ValueT]):
    """What a graph needs of a cache. Subclasses encode values with `serde`."""

    serde: SerializerProtocol = JsonPlusSerializer()

    def __init__(self, *, serde: SerializerProtocol | None = None) -> None:
        if serde is not None:
            self.serde = serde

    @abstractmethod
    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """The values of those keys that are present and have not expired."""

    @abstractmethod
    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """The values of those keys that are present and have not expired.

        The async form of `get`.
        """

    @abstractmethod
    def set(self, pairs: Mapping[FullKey, tuple[ValueT, int | None]]) -> None:
        """Keep each value for so many seconds or, with None, until it is cleared."""

    @abstractmethod
    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, int | None]]) -> None:
        """Keep each value for so many seconds or, with None, until it is cleared.

        The async form of `set`.
        """

    @abstractmethod
    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Empty these namespaces, or all."""

    @abstractmethod
    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Empty these namespaces, or all. The async form of `clear`."""


class _Entry(NamedTuple):
    encoding: str
    body: bytes
    expires_at: float | None

    def lives(self, now: float) -> bool:
        return self.expires_at is None or now < self.expires_at


class _Cache(BaseCache[ValueT]):
    _blocks = False

    @abstractmethod
    def _read(self, key: FullKey) -> _Entry | None: ...

    @abstractmethod
    def _write(self, entries: dict[FullKey, _Entry], now: float) -> None:
        """Also drops expired entries, which may never be asked for again."""

    def _serializer(self) -> SerializerProtocol:
        return self.serde

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        found, now, serde = {}, time.time(), self._serializer()
        for namespace, name in keys:
            key = (tuple(namespace), name)
            if (entry := self._read(key)) and entry.lives(now):
                try:
                    found[key] = serde.loads_typed((entry.encoding, entry.body))
                except Exception as error:  # the task runs again, and replaces the entry
                    warnings.warn(
                        f"Ignored the unreadable cache entry {key}: {error}", stacklevel=2
                    )
        return found

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, int | None]]) -> None:
        now, serde = time.time(), self._serializer()
        entries = {
            key: _Entry(*serde.dumps_typed(value), None if ttl is None else now + ttl)
            for key, (value, ttl) in pairs.items()
        }
        self._write(entries, now)

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """The values of those keys that are present and have not expired.

        The async form of `get`.
        """
        return await self._off_loop(self.get, keys)  # type: ignore[no-any-return]

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, int | None]]) -> None:
        """Keep each value for so many seconds or, with None, until it is cleared.

        The async form of `set`.
        """
        await self._off_loop(self.set, pairs)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Empty these namespaces, or all. The async form of `clear`."""
        await self._off_loop(self.clear, namespaces)

    async def _off_loop(self, method: Any, argument: Any) -> Any:
        from perdure._io.aio import ASYNC

        return await ASYNC.blocking(method, argument) if self._blocks else method(argument)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class InMemoryCache(_Cache[ValueT]):
    """Keeps results for as long as this object lives."""

    def __init__(self, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde)
        self._entries: dict[FullKey, _Entry] = {}
        self._sweep_at = 0
        self._lock = threading.RLock()
        forks.register(self, "_lock")

    def _read(self, key: FullKey) -> _Entry | None:
        return self._entries.get(key)

    def _write(self, entries: dict[FullKey, _Entry], now: float) -> None:
        with self._lock:
            self._entries.update(entries)
            if len(self._entries) > self._sweep_at:  # on doubling, so a write costs O(1) on average
                self._entries = {k: e for k, e in self._entries.items() if e.lives(now)}
                self._sweep_at = 2 * len(self._entries)

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        with self._lock:
            if namespaces is None:
                self._entries = {}
            else:
                gone = set(map(tuple, namespaces))
                self._entries = {k: e for k, e in self._entries.items() if k[0] not in gone}


_GET = "SELECT encoding, body, expires_at FROM perdure_cache WHERE ns = ? AND key = ?"
_PUT = "REPLACE INTO perdure_cache (ns, key, encoding, body, expires_at) VALUES (?, ?, ?, ?, ?)"


def clear_beside(database: Database) -> None:
    """Empty the cache that shares a saver's database, if there is one."""
    if "perdure_cache" in database.tables():
        database.execute("DELETE FROM perdure_cache", ())


class SqliteCache(_Cache[ValueT]):
    """Keeps results in an SQLite file, which processes, a saver and a store may share."""

    def __init__(
        self, *, path: str | os.PathLike[str], serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        self._db = SqliteDatabase(path)
        self._blocks = self._db.blocks
        self._db.ensure("cache")
        self._key = Key(self._db, serde, "perdure_cache")

    def _borrow_key(self, serde: object) -> None:
        self._key.borrow(serde)

    def _serializer(self) -> SerializerProtocol:
        return self._key.current() or self.serde

    def _read(self, key: FullKey) -> _Entry | None:
        rows = self._db.query(_GET, (json.dumps(key[0]), escape(key[1])))
        return _Entry(*rows[0]) if rows else None

    def _write(self, entries: dict[FullKey, _Entry], now: float) -> None:
        def work(execute: Execute) -> None:
            execute("DELETE FROM perdure_cache WHERE expires_at <= ?", (now,))
            for (namespace, name), entry in entries.items():
                execute(_PUT, (json.dumps(namespace), escape(name), *entry))

        if self._key.is_missing():
            raise self._key.refusal()
        self._db.atomically(work)

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        def work(execute: Execute) -> None:
            if namespaces is None:
                execute("DELETE FROM perdure_cache", ())
            for namespace in namespaces or ():
                execute("DELETE FROM perdure_cache WHERE ns = ?", (json.dumps(namespace),))

        self._db.atomically(work)
        self._db.erase_deleted()

    def close(self) -> None:
        """Closes the connection to the cache's file."""
        self._db.close()
