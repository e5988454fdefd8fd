"""Items in Postgres."""

from perdure._storage.stores.postgres import AsyncPostgresStore, PoolConfig, PostgresStore

__all__ = ["AsyncPostgresStore", "PoolConfig", "PostgresStore"]
