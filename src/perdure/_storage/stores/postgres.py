"""The stores that keep items in Postgres."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal, Self, TypedDict

from perdure._storage.interop.serde import SerializerProtocol, custom
from perdure._storage.keys import Key
from perdure._storage.savers import postgres_database
from perdure._storage.stores.items import IndexConfig, TTLConfig
from perdure._storage.stores.sql import Deserializer
from perdure._storage.stores.store import AsyncUpkeep, Store, SyncUpkeep, off_loop


class PoolConfig(TypedDict, total=False):
    """The size of a Postgres store's pool, and keywords for its connections."""

    min_size: int  # has no effect: connections open on demand
    max_size: int | None
    kwargs: dict[str, Any]  # libpq's options


class ANNIndexConfig(TypedDict, total=False):
    """Which kind of pgvector index a Postgres store asks for."""

    kind: Literal["hnsw", "ivfflat", "flat"]
    vector_type: Literal["vector", "halfvec"]


class HNSWConfig(ANNIndexConfig, total=False):
    """The settings of an HNSW index of pgvector."""

    m: int
    ef_construction: int


class IVFFlatConfig(ANNIndexConfig, total=False):
    """The settings of an IVFFlat index of pgvector."""

    nlist: int


class PostgresIndexConfig(IndexConfig, total=False):
    """An `IndexConfig` with the settings of a Postgres store's vector index."""

    ann_index_config: ANNIndexConfig  # without it, a search is exact
    distance_type: Literal["l2", "inner_product", "cosine"]


class _OnPostgres(Store):
    def __init__(
        self,
        conn: Any,
        *,
        pipe: Any = None,
        deserializer: Deserializer | None = None,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        pool_config: PoolConfig | None = None,
        serde: SerializerProtocol | None = None,
        **options: Any,
    ) -> None:
        from perdure._storage.postgres.store_backend import PostgresBackend

        if pool_config:
            options.setdefault("max_connections", pool_config.get("max_size"))
            options.setdefault("options", pool_config.get("kwargs"))
        self._database = postgres_database(conn, **options)
        self._given, self.pipe = conn, pipe
        self._key = Key(self._database, custom(serde), "perdure_items")
        self._rows = PostgresBackend(self._database, index, self._key, deserializer)
        super().__init__(self._rows, index, ttl)

    def _borrow_key(self, serde: object) -> None:
        self._key.borrow(serde)

    @property
    def conn(self) -> Any:
        """A connection or a pool for queries of your own."""
        return self._database.users_connection(self._given)


class PostgresStore(_OnPostgres, SyncUpkeep):
    """Keeps items in Postgres, given as `PostgresSaver` takes it, and with the same options."""

    @classmethod
    @contextmanager
    def from_conn_string(
        cls, conn_string: str, *, pipeline: bool = False, **options: Any
    ) -> Iterator[Self]:
        """Opens a store on a Postgres URL, for the length of a `with` block."""
        with cls(conn_string, **options) as store:
            yield store

    def setup(self) -> None:
        """Create the tables now. Otherwise that happens on first use."""
        self._rows.open()


class AsyncPostgresStore(_OnPostgres, AsyncUpkeep):
    """`PostgresStore`, with the async spellings of `from_conn_string`, `setup` and sweeping."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(
        cls, conn_string: str, *, pipeline: bool = False, **options: Any
    ) -> AsyncIterator[Self]:
        """Opens a store on a Postgres URL, for the length of an `async with` block."""
        async with cls(conn_string, **options) as store:
            yield store

    async def setup(self) -> None:
        """Opens the database and makes its tables now, as the first use would."""
        await off_loop(self._rows.open)
