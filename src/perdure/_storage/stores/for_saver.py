"""The store that goes with a saver, and the database that they share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from perdure._storage.sqlite import SqliteDatabase
from perdure._storage.stores.postgres import PostgresStore
from perdure._storage.stores.sqlite import SqliteStore


def store_beside(saver: Any, **options: Any) -> SqliteStore | PostgresStore:
    """In the database of an SQLite or Postgres saver, and under its key."""
    kind = SqliteStore if isinstance(saver._database, SqliteDatabase) else PostgresStore
    return kind(saver._database, serde=saver._log.serde, **options)


def erase_deleted(owners: Iterable[Any]) -> None:
    """Leave no trace of deleted rows in the files of these savers and stores, at any cost."""
    databases = filter(None, (getattr(owner, "_database", None) for owner in owners))
    files = {one.place: one for one in databases if isinstance(one, SqliteDatabase)}
    for database in files.values():
        database.erase_deleted(at_any_cost=True)
