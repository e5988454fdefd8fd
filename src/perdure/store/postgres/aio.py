"""Items in Postgres, set up from async code."""

from perdure._storage.stores.postgres import AsyncPostgresStore

__all__ = ["AsyncPostgresStore"]
