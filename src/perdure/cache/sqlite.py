"""A cache in an SQLite file."""

from perdure._storage.caches import SqliteCache

__all__ = ["SqliteCache"]
