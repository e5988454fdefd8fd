"""Stores in an SQLite file."""

from perdure._storage.stores.sqlite import AsyncSqliteStore, SqliteStore

__all__ = ["AsyncSqliteStore", "SqliteStore"]
