"""Copies all that an SQLite file holds into an empty Postgres schema, row for row.

Records stay sealed as they are, so neither the graph's code nor a key is needed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from perdure._storage.postgres.address import quoted
from perdure._storage.postgres.connection import array
from perdure._storage.sql import Execute
from perdure._storage.stores.for_saver import store_beside
from perdure._storage.stores.sealed_vectors import unpack_vector
from perdure.server.tables import graphs
from perdure.server.tables.assistants import Assistants
from perdure.server.tables.base import Sql, marks
from perdure.server.tables.crons import Crons
from perdure.server.tables.runs import Runs
from perdure.server.tables.threads import Threads

_Row = Sequence[Any]

_LOG = ("perdure_threads", "perdure_checkpoints", "perdure_tasks", "perdure_signals")
_STORE = ("perdure_items", "perdure_vectors")
_SERVER: dict[tuple[str, ...], Callable[[Sql], object]] = {  # and what creates them
    ("perdure_cards", "perdure_labels"): Threads,
    ("perdure_assistants", "perdure_assistant_versions"): Assistants,
    ("perdure_runs", "perdure_events"): Runs,
    ("perdure_crons",): Crons,
    ("perdure_graphs",): lambda sql: graphs.offer(sql, {}),
}
_COPIED = (*_LOG, *_STORE, *(table for tables in _SERVER for table in tables))
_LEFT = ("perdure_meta", "perdure_cache")
_SERIALS = {
    "perdure_threads": "key",
    "perdure_signals": "number",
    "perdure_items": "id",
    "perdure_runs": "number",
}
_MOST_ROWS, _MOST_BYTES = 200, 2**20  # in one statement


class CannotCopy(Exception):
    """Says why, and what to do."""


def copy_file(source: Any, target: Any) -> Counter[str]:
    """From one saver to another, whole or not at all. Returns the rows copied, by table."""
    file, postgres = source._database, target._database

    def copy_table(execute: Execute, table: str) -> int:
        rows = file.open().execute(f"SELECT * FROM {table}")
        if table == "perdure_vectors":
            rows = ((*row[:-1], array(unpack_vector(row[-1]))) for row in rows)
        count = sum(_insert(execute, table, page) for page in _pages(rows))
        if serial := _SERIALS.get(table):
            sql = f"SELECT setval(pg_get_serial_sequence(?, ?), max({serial})) FROM {table}"
            execute(sql, (f"{quoted(postgres.schema)}.{table}", serial))
        return count

    def copy_all(_: Execute) -> dict[str, int]:
        tables = _tables_of(source)
        _prepare(target, tables)
        return dict(
            postgres.atomically(lambda execute: {t: copy_table(execute, t) for t in tables})
        )

    return Counter(file.atomically(copy_all))  # which keeps writers out


def _tables_of(source: Any) -> list[str]:
    where, present = source._database.where, source._database.tables()
    for live in source._log.threads("running"):
        raise CannotCopy(
            f"Thread {live.thread_id!r} of {where} is running. Stop every process that uses "
            "the file, and try again."
        )
    for table in sorted(present.difference(_COPIED, _LEFT)):
        if table.startswith("perdure_"):
            raise CannotCopy(f"This release does not know {where}'s {table}. Upgrade Perdure.")
    return [table for table in _COPIED if table in present]


def _prepare(target: Any, tables: list[str]) -> None:
    database = target._database
    for table in filter(database.tables().__contains__, _COPIED):
        if database.query(f"SELECT 1 FROM {table} LIMIT 1"):
            raise CannotCopy(
                f"Schema {database.schema!r} of {database.where} is in use: {table} has rows. "
                "Name a new one with ?schema=NAME, or move single threads with `perdure export`."
            )
    if _STORE[0] in tables:
        store_beside(target)
    for (first, *_), create in _SERVER.items():
        if first in tables:
            create(Sql(target))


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
