"""Copies the items of LangGraph's store, with their times and vectors, into ours."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from perdure._storage.batches import Execute
from perdure._storage.codec.trees import MALFORMED
from perdure._storage.interop.saver import Saver
from perdure._storage.stores.backend import Change
from perdure._storage.stores.for_saver import store_beside
from perdure._storage.stores.sql import SqlBackend, _columns
from perdure._storage.stores.store import now
from perdure.compat.importer.sources import Source

_PAGE = 200
_MOST_MINUTES = 10**11  # more would overflow the column
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UPDATED = "SELECT updated_at FROM perdure_items WHERE ns = ? AND key = ?"
_TIMES = "UPDATE perdure_items SET created_at = ?, expires_at = ? WHERE ns = ? AND key = ?"


class Outcome(NamedTuple):
    name: str
    copied: bool
    error: str | None = None


def copy_items(source: Source, saver: Saver) -> Iterator[Outcome]:
    """An item that has expired is left out, and one that is newer here is left alone."""
    store = store_beside(saver)
    database, backend = store._database, store._rows
    vectors = bool(source.columns("store_vectors"))
    for page in _pages(source):
        changes, outcomes = [], []
        for prefix, key, value, created, updated, expires, minutes in page:
            name = f"{prefix}/{key}"
            try:
                address = (tuple(prefix.split(".")), key)
                times = [*map(_microseconds, (updated, created or updated, expires))]
                if times[0] is None:
                    raise ValueError("it has no time of writing")
                here = database.query(_UPDATED, _columns(address))
                wanted = not (here and here[0][0] >= times[0]) and (times[2] or 2**63) > now()
                if wanted:
                    body = backend.encode(address, dict(json.loads(value)))
                    ttl = None if minutes is None else _lifetime(minutes)
                    found = _vectors(source, prefix, key) if vectors else []
                    changes.append((Change(*address, body, ttl, found), times))
                outcomes.append(Outcome(name, wanted))
            except (*MALFORMED, OverflowError, struct.error) as error:
                outcomes.append(Outcome(name, False, f"it cannot be read: {error}"))
        if changes:
            database.atomically(partial(_write, backend, changes))
        yield from outcomes


def _write(backend: SqlBackend, changes: list[tuple[Change, list[Any]]], execute: Execute) -> None:
    for change, (updated, created, expires) in changes:
        backend._write(execute, change, updated)
        execute(_TIMES, (created, expires, *_columns(change[:2])))


def _pages(source: Source) -> Iterator[list[Any]]:
    expiry = "expires_at, ttl_minutes" if "expires_at" in source.columns("store") else "NULL, NULL"
    value = "value::text" if source.is_postgres else "value"
    sql = f"SELECT prefix, key, {value}, created_at, updated_at, {expiry} FROM store"
    order = f"ORDER BY prefix, key LIMIT {_PAGE}"
    page = source.query(f"{sql} {order}")
    while page:
        yield page
        page = source.query(f"{sql} WHERE (prefix, key) > (?, ?) {order}", page[-1][:2])


def _vectors(source: Source, prefix: str, key: str) -> list[Any]:
    column = "embedding::text" if source.is_postgres else "embedding"
    sql = f"SELECT {column} FROM store_vectors WHERE prefix = ? AND key = ? ORDER BY field_name"
    return [
        json.loads(one) if isinstance(one, str) else struct.unpack(f"<{len(one) // 4}f", one)
        for (one,) in source.query(sql, (prefix, key))
        if one is not None
    ]


def _lifetime(minutes: float) -> int:
    """In microseconds."""
    if not abs(minutes) < _MOST_MINUTES:
        raise ValueError(f"its time to live cannot be {minutes} minutes")
    return round(minutes * 60e6)


def _microseconds(moment: datetime | str | None) -> Any:
    if moment is None:
        return None
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
