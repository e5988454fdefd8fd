"""Encrypts the credentials that format 1 stored in clear.

An SQLite file gets a key file as it is migrated. Postgres may be migrated without a key, so there
the migration leaves a note, and the first server or worker that has one does the work.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from perdure._storage import credentials
from perdure._storage.blobs import Damaged, seal, serialized, unseal
from perdure._storage.codec.freeze import Serializer
from perdure._storage.keys import VARIABLE, encrypts
from perdure._storage.migrations import Session
from perdure._storage.schema import TABLES
from perdure._storage.sql import Database

_NOTE = "credentials in clear"  # a key of `perdure_meta`
# Where credentials may lie, and the part of each value that `credentials` judges.
_PRIVATE: Sequence[tuple[str, str, Callable[[Any], Any]]] = (
    ("perdure_runs", "request", lambda request: request),
    ("perdure_runs", "hook", lambda url: {"webhook": url}),
    ("perdure_crons", "body", lambda cron: cron["order"]),
    ("perdure_assistant_versions", "body", lambda assistant: assistant),
)


class _Cell(NamedTuple):
    request: Any
    json: bytes
    update: str  # takes the new value, and then `as_read`
    as_read: Sequence[Any]


def migrate(session: Session) -> None:
    if session.file is None and "perdure_runs" in session.tables():
        session.execute("INSERT INTO perdure_meta VALUES (?, '')", (_NOTE,))
    elif session.file:
        with suppress(ImportError):  # without `cryptography`, they stay as they were
            _encrypt(session, credentials.KeyFile(session.file))


def catch_up(database: Database, serde: Serializer | None) -> None:
    """Does what the migration had to leave."""
    if not database.query("SELECT 1 FROM perdure_meta WHERE key = ?", (_NOTE,)):
        return
    session = Session(database.where, database.tables, database.query, database.execute, None)
    if serde is not None and encrypts(serde):
        _encrypt(session, serde)
    elif left := sum(credentials.holds_any(cell.request) for cell in _in_clear(session)):
        logging.getLogger("perdure").error(
            f"{database.where} has credentials in clear, in {left:,} of the runs, crons and "
            f"assistants of an earlier release. They start no new runs. Set {VARIABLE} for every "
            "process, and the next server to start encrypts them."
        )
        return
    database.execute("DELETE FROM perdure_meta WHERE key = ?", (_NOTE,))


def _encrypt(session: Session, serde: Serializer) -> None:
    for cell in _in_clear(session):
        session.execute(cell.update, (seal(cell.json, serde), *cell.as_read))


def _in_clear(session: Session) -> Iterator[_Cell]:
    for table, column, judged in (one for one in _PRIVATE if one[0] in session.tables()):
        names = TABLES[table].key
        same_row = " AND ".join(f"{name} = ?" for name in names)
        update = f"UPDATE {table} SET {column} = ? WHERE {same_row} AND {column} = ?"
        listing = f"SELECT {', '.join(names)} FROM {table} WHERE {column} IS NOT NULL"
        for key in session.query(listing, ()):
            for (blob,) in session.query(f"SELECT {column} FROM {table} WHERE {same_row}", key):
                with suppress(Damaged):
                    json = unseal(blob) if blob and not serialized(blob) else None
                    request = judged(msgspec.json.decode(json)) if type(json) is bytes else {}
                    if json and credentials.may_hold_any(request):
                        yield _Cell(request, json, update, (*key, blob))
