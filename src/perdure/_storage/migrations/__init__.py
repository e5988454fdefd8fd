"""Brings a database to the newest format, and creates the tables that it lacks.

A dialect asks `has_work` first, so that what is not ours to change stays untouched. It then calls
`bring_up_to_date` in one transaction, under a lock. A kill leaves the old format whole, and of two
processes the second finds nothing to do.

Sealed bodies cannot be rewritten without their key, so `records` upgrades them when they are read.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from perdure._model.errors import DamagedRecordError, NewerFormatError, StorageError
from perdure._storage.schema import FORMAT, TABLES, Group

_OLDEST = 1
_SET_FORMAT = (
    f"INSERT INTO perdure_meta VALUES ('format', '{FORMAT}') "
    "ON CONFLICT (key) DO UPDATE SET value = excluded.value"
)


class Session(NamedTuple):
    """One connection, which takes the shared SQL."""

    where: str
    tables: Callable[[], set[str]]
    query: Callable[[str, Sequence[Any]], list[Any]]
    execute: Callable[[str, Sequence[Any]], object]
    file: str | None  # None on Postgres, and empty in memory


def stored_format(session: Session) -> int | None:
    """None if the database has no table of ours. Raises unless this release can read it."""
    present, where = session.tables(), session.where
    if present.isdisjoint(TABLES):
        return None
    sql = "SELECT value FROM perdure_meta WHERE key = 'format'"
    rows = session.query(sql, ()) if "perdure_meta" in present else []
    if not (rows and str(rows[0][0]).isdecimal()):
        raise DamagedRecordError(f"{where} has lost its format version. Restore a backup.")
    if (found := int(rows[0][0])) > FORMAT:
        raise NewerFormatError(
            f"{where} has format {found}, and this release of Perdure reads formats up to "
            f"{FORMAT}. It was left untouched. Upgrade Perdure."
        )
    if found < _OLDEST:
        raise StorageError(
            f"{where} has format {found}, which no release of Perdure wrote. It was left "
            "untouched. Restore a backup, or name another database."
        )
    return found


def has_work(session: Session, needed: Collection[Group]) -> bool:
    return stored_format(session) != FORMAT or bool(_missing(session, needed))


def bring_up_to_date(session: Session, needed: Collection[Group]) -> None:
    found = stored_format(session)
    for number in range((found or FORMAT) + 1, FORMAT + 1):
        import_module(f"{__name__}.to_format_{number}").migrate(session)
    for name in _missing(session, needed):
        for sql in TABLES[name].statements():
            session.execute(sql, ())
    if found != FORMAT:
        session.execute(_SET_FORMAT, ())


def _missing(session: Session, needed: Collection[Group]) -> list[str]:
    present = session.tables()
    return [name for name, table in TABLES.items() if table.group in needed and name not in present]
