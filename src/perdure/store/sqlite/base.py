"""A store in an SQLite file."""

from perdure._storage.stores.sqlite import SqliteIndexConfig, SqliteStore

__all__ = ["SqliteIndexConfig", "SqliteStore"]
