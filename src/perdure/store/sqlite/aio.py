"""A store in an SQLite file, set up by coroutines."""

from perdure._storage.stores.sqlite import AsyncSqliteStore

__all__ = ["AsyncSqliteStore"]
