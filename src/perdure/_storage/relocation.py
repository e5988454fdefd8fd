"""Copies all that an SQLite file holds into an empty Postgres schema, row for row.

Records stay sealed as they are, so the graph's code is not needed. A key is needed only for
credentials, since the file's key file does not go with them. The file is fenced off first, so that
no kill leaves two databases that both go on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from perdure._model.errors import DamagedRecordError, UnstorableValueError
from perdure._storage import credentials
from perdure._storage.batches import Execute
from perdure._storage.blobs import seal, unseal
from perdure._storage.keys import VARIABLE, encrypts
from perdure._storage.postgres.address import quoted
from perdure._storage.postgres.connection import array
from perdure._storage.rows import marks
from perdure._storage.schema import TABLES, Table
from perdure._storage.sqlite import fence
from perdure._storage.stores.sealed_vectors import unpack_vector

_Row = Sequence[Any]

_COPIED = [table for table in TABLES.values() if table.group not in ("meta", "postgres", "cache")]
_COPIED.remove(TABLES["perdure_sketches"])
_MOST_ROWS, _MOST_BYTES = 200, 2**20  # in one statement


class CannotCopy(Exception):
    """Says why, and what to do."""


def copy_file(source: Any, target: Any) -> Counter[str]:
    """From one saver to another, whole or not at all. Returns the rows copied, by table."""
    file, postgres = source._database, target._database

    def cell(table: Table, column: str, value: Any) -> Any:
        if column == "embedding":
            return array(unpack_vector(value))
        if column not in table.sealed or not credentials.is_under_key_file(value):
            return value
        if not encrypts(target._log.serde):
            raise CannotCopy(
                f"{file.where} has runs, crons or assistants with credentials, which Postgres "
                f"would hold in clear. Set {VARIABLE}, and try again."
            )
        return seal(unseal(value, source._log.rows.serde_of(value)), target._log.serde)

    def copy_table(execute: Execute, table: Table) -> int:
        cursor = file.open().execute(f"SELECT * FROM {table.name}")
        columns = [name for name, *_ in cursor.description]
        rows = ([cell(table, *pair) for pair in zip(columns, row, strict=True)] for row in cursor)
        into = f"{table.name} ({', '.join(columns)})"
        count = sum(_insert(execute, into, page) for page in _pages(rows))
        if table.serial:
            last = f"(SELECT max({table.serial}) FROM {table.name})"
            sql = f"SELECT setval(pg_get_serial_sequence(?, ?), {last})"
            execute(sql, (f"{quoted(postgres.schema)}.{table.name}", table.serial))
        return count

    _check_empty(postgres)
    for table in _COPIED:
        file.ensure(table.group)  # or one that is made later would have no fence
    file.atomically(lambda execute: _fence_off(source, execute))
    try:
        tables = [table for table in _COPIED if _has_rows(file, table.name)]
        for table in tables:
            postgres.ensure(table.group)
        return Counter(
            postgres.atomically(lambda run: {t.name: copy_table(run, t) for t in tables})
        )
    except (CannotCopy, DamagedRecordError, UnstorableValueError):  # so nothing was committed
        fence.take_down(file)
        raise


def _fence_off(source: Any, execute: Execute) -> None:
    where, present = source._database.where, source._database.tables()
    if fence.is_up(source._database):
        raise CannotCopy(
            f"{where} has been copied before, so its threads might go on twice. If that copy "
            f"failed or is given up, run `perdure copy {where} --undo`, and try again."
        )
    for live in source._log.threads("running"):
        raise CannotCopy(
            f"Thread {live.thread_id!r} of {where} is running. Stop every process that uses "
            "the file, and try again."
        )
    for table in sorted(present.difference(TABLES)):
        if table.startswith("perdure_"):
            raise CannotCopy(f"This release does not know {where}'s {table}. Upgrade Perdure.")
    fence.put_up(execute, (table.name for table in _COPIED))


def _has_rows(database: Any, table: str) -> bool:
    return bool(database.query(f"SELECT 1 FROM {table} LIMIT 1"))


def _check_empty(database: Any) -> None:
    for table in database.tables() & {table.name for table in _COPIED}:
        if _has_rows(database, table):
            raise CannotCopy(
                f"Schema {database.schema!r} of {database.where} is in use: {table} has rows. "
                "Name a new one with ?schema=NAME, or move single threads with `perdure export`."
            )


def _pages(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    page, size = [], 0
    for row in rows:
        page.append(row)
        size += sum(len(value) for value in row if isinstance(value, bytes | str))
        if len(page) == _MOST_ROWS or size >= _MOST_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page


def _insert(execute: Execute, table: str, page: list[_Row]) -> int:
    one = f"({marks(len(page[0]))})"
    values = [value for row in page for value in row]
    return execute(f"INSERT INTO {table} VALUES {', '.join([one] * len(page))}", values)
