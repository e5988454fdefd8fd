"""The store that lives in this process."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from perdure._io import forks
from perdure._model.errors import UnstorableValueError
from perdure._storage.codec.copying import copied
from perdure._storage.codec.thaw import Thawer
from perdure._storage.stores.backend import Address, Change, Row, Scope
from perdure._storage.stores.items import IndexConfig, Namespace, TTLConfig
from perdure._storage.stores.store import SyncUpkeep
from perdure._storage.stores.vectors import Vector, rank
from perdure._storage.uninterruptible import complete


class InMemoryStore(SyncUpkeep):
    """Keeps items for as long as this object lives. Values may hold any object."""

    def __init__(self, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> None:
        super().__init__(MemoryBackend(), index, ttl)


class _Kept(NamedTuple):
    row: Row
    vectors: Sequence[Vector]
    renewed_at: int

    def lives(self, at: int) -> bool:
        return self.row.ttl is None or at < self.renewed_at + self.row.ttl

    def read(self) -> Row:
        return self.row._replace(value=_copy(self.row.value))


class MemoryBackend:
    """As in LangGraph, rows come in the order added, and those without vectors rank last."""

    blocks = False

    def __init__(self) -> None:
        self._kept: dict[Namespace, dict[str, _Kept]] = {}
        self._lock = threading.RLock()
        forks.register(self, "_lock")

    def encode(self, address: Address, value: dict[str, Any]) -> Any:
        try:
            return _copy(value)
        except RecursionError:
            raise UnstorableValueError(
                f"Cannot store item {address[1]!r} in {address[0]}: it contains itself, or is "
                "nested too deeply."
            ) from None

    def get(self, address: Address, at: int) -> Row | None:
        kept = self._kept.get(address[0], {}).get(address[1])
        return kept.read() if kept and kept.lives(at) else None

    def _under(self, prefix: Namespace, at: int, enough: int | None = None) -> list[_Kept]:
        with self._lock:
            groups = (group for ns, group in self._kept.items() if ns[: len(prefix)] == prefix)
            return list(islice((k for g in groups for k in g.values() if k.lives(at)), enough))

    def scan(self, scope: Scope, enough: int | None) -> Iterator[Row]:
        return map(_Kept.read, self._under(scope.prefix, scope.at, enough))

    def nearest(
        self, scope: Scope, query: Vector, metric: str
    ) -> Iterator[tuple[Row, float | None]]:
        found = self._under(scope.prefix, scope.at)
        vectors = ((n, vector) for n, kept in enumerate(found) for vector in kept.vectors)
        yield from ((found[n].read(), score) for n, score in rank(query, metric, vectors))
        yield from ((kept.read(), None) for kept in found if not kept.vectors)

    def namespaces(self, prefix: Namespace, at: int) -> list[Namespace]:
        with self._lock:
            return [
                namespace
                for namespace, group in self._kept.items()
                if namespace[: len(prefix)] == prefix and any(k.lives(at) for k in group.values())
            ]

    def write(self, changes: Sequence[Change], renewed: Sequence[Address], now: int) -> None:
        with self._lock:
            complete(self._write, changes, renewed, now)

    def _write(self, changes: Sequence[Change], renewed: Sequence[Address], now: int) -> None:
        for namespace, key in renewed:
            if kept := self._kept.get(namespace, {}).get(key):
                self._kept[namespace][key] = kept._replace(renewed_at=now)
        for namespace, key, body, ttl, vectors in changes:
            group = self._kept.setdefault(namespace, {})
            if body is None:
                group.pop(key, None)
            else:
                old = group.get(key)
                created = old.row.created_at if old and old.lives(now) else now
                group[key] = _Kept(Row(namespace, key, body, created, now, ttl), vectors, now)
            if not group:
                del self._kept[namespace]

    def sweep(self, now: int) -> int:
        with self._lock:
            expired = [kept.row for kept in self._under((), 0) if not kept.lives(now)]
            self.write([Change(row.namespace, row.key, None, None) for row in expired], (), now)
        return len(expired)

    def close(self) -> None:
        """There is nothing to release, and the items stay."""


def _copy(value: Any) -> Any:
    return copied(value, Thawer({}))
