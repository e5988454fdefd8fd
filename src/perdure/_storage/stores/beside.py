"""The store that goes with a saver."""

from __future__ import annotations

from typing import Any

from perdure._storage.sqlite import SqliteDatabase
from perdure._storage.stores.postgres import PostgresStore
from perdure._storage.stores.sqlite import SqliteStore


def store_beside(saver: Any, **options: Any) -> SqliteStore | PostgresStore:
    """In the database of an SQLite or Postgres saver, and under its key."""
    kind = SqliteStore if isinstance(saver._database, SqliteDatabase) else PostgresStore
    return kind(saver._database, serde=saver._log.serde, **options)
