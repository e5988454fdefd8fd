"""What a store needs of the place that keeps its rows. Times are microseconds since 1970."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from perdure._storage.stores.items import Namespace
from perdure._storage.stores.vectors import Vector

Address = tuple[Namespace, str]


class Scope(NamedTuple):
    """The rows in or under a namespace. A backend may leave out any that `filter` would refuse."""

    prefix: Namespace
    at: int
    filter: Mapping[str, Any] | None = None


class Row(NamedTuple):
    namespace: Namespace
    key: str
    value: Any  # the caller's own to change
    created_at: int
    updated_at: int
    ttl: int | None


class Change(NamedTuple):
    namespace: Namespace
    key: str
    body: Any  # from `StoreBackend.encode`; None deletes
    ttl: int | None
    vectors: Sequence[Vector] = ()


class StoreBackend(Protocol):
    """Reads leave out the rows that have expired by the time `at`."""

    blocks: bool

    def encode(self, address: Address, value: dict[str, Any]) -> Any:
        """A form of the value that later changes to it do not reach."""

    def get(self, address: Address, at: int) -> Row | None: ...

    def scan(self, scope: Scope, enough: int | None) -> Iterator[Row]:
        """The caller takes no more than `enough`, which is None if there is a filter."""

    def nearest(
        self, scope: Scope, query: Vector, metric: str
    ) -> Iterator[tuple[Row, float | None]]:
        """Rows with their scores, the highest first."""

    def namespaces(self, prefix: Namespace, at: int) -> list[Namespace]: ...

    def write(self, changes: Sequence[Change], renewed: Sequence[Address], now: int) -> None:
        """Restart the TTL of the `renewed` rows, then make the changes: all or nothing."""

    def sweep(self, now: int) -> int:
        """Delete the expired rows, and count them."""

    def close(self) -> None: ...
