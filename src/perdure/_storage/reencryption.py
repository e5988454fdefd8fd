"""Brings all that a database holds under the newest key."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import product
from typing import Any, TypeVar

from perdure._model.errors import StorageError, ThreadBusyError
from perdure._model.pages import pages
from perdure._storage.blobs import CIPHER, Damaged, seal, serialized, unseal
from perdure._storage.credentials import is_under_key_file
from perdure._storage.encryption import Encryption, is_encrypted
from perdure._storage.keys import VARIABLE
from perdure._storage.log import RowLog
from perdure._storage.retention import kind_of
from perdure._storage.rows import Rows, marks
from perdure._storage.schema import TABLES, Table
from perdure._storage.stores.for_saver import store_beside
from perdure._storage.stores.sealed_vectors import record_of, sealed, unsealed
from perdure._storage.stores.sql import SqlBackend
from perdure._storage.stores.vectors import Vector
from perdure._storage.tables import ALL, LAST, SEALED, ThreadRow, Upkeep, busy

T = TypeVar("T")

_BATCH = 100  # rows that one transaction encrypts anew


@dataclass
class ReencryptionReport:
    """What a pass of `reencrypt` changed, and what it had to leave.

    Old keys may be dropped once a pass is `complete` and has changed no record.
    """

    records: int = 0  # that were encrypted anew
    left: dict[str, str] = field(default_factory=dict)  # why, by the id of each unfinished thread
    complete: bool = True  # False if anything is left, or `stop` ended the pass
    server_left: dict[str, str] = field(default_factory=dict)  # why, by a name like "cron 'abc'"
    items_left: dict[str, str] = field(default_factory=dict)  # why, by "label.label/key"


class _Stopped(Exception):
    pass


def reencrypt(saver: Any, stop: Callable[[], bool], plain_items: bool) -> ReencryptionReport:
    """Bring every record under the newest key, in small transactions that hold no thread."""
    log: RowLog = saver._log
    if not isinstance(log.serde, Encryption):
        raise ValueError(
            f"There is no key to encrypt with. Pass serde=Encryption(key), or set {VARIABLE}."
        )
    work = _Pass(log, log.serde, stop)
    present = log.tables.database.tables() if log.tables.database else set()
    try:
        for thread_id in dict.fromkeys([*log.tables.thread_ids(), *log.tables.signalled()]):
            work.thread(thread_id)
        for table in (table for table in TABLES.values() if table.sealed and table.name in present):
            work.columns(table)
        if "perdure_items" in present:
            backend = store_beside(saver)._rows
            work.items(backend, plain_items)
            work.vectors(backend, plain_items and not backend.has_approximate_index())
    except _Stopped:
        work.report.complete = False
        return work.report
    if "perdure_cache" in present:
        sql = "DELETE FROM perdure_cache WHERE encoding NOT LIKE ? OR substr(body, 1, ?) <> ?"
        stale = (f"%+{CIPHER}", len(newest := log.serde.cipher.newest), newest)
        work.report.records += saver._database.execute(sql, stale)  # its nodes only run again
    # Even if this pass has changed nothing: an earlier one may have ended before it got here.
    log.tables.erase_deleted(at_any_cost=True)
    return work.report


class _Pass:
    def __init__(self, log: RowLog, serde: Encryption, stop: Callable[[], bool]) -> None:
        self._log, self._stop, self._resealer = log, stop, _Resealer(log, serde)
        self.report = ReencryptionReport()

    def thread(self, thread_id: str) -> None:
        try:
            for change in self._until_stopped(self._resealer.changes(thread_id)):
                if parts := [*change.checkpoints, *change.tasks, *change.signals, *change.fields]:
                    self._log.tables.upkeep(change)
                    self.report.records += len(parts)
        except (ThreadBusyError, StorageError, Damaged) as error:
            self._log.tables.thread(thread_id)  # raises if the trouble is the database's
            self._leave(self.report.left, thread_id, error)

    def columns(self, table: Table) -> None:
        rows, resealer = self._log.rows, self._resealer
        same_row, size = " AND ".join(f"{name} = ?" for name in table.key), len(table.key)
        for page in self._until_stopped(_pages_of(rows, table)):
            changes = []
            for row, (at, column) in product(page, enumerate(table.sealed, size)):
                sql = f"UPDATE {table.name} SET {column} = ? WHERE {same_row} AND {column} = ?"
                try:
                    if resealer.is_stale(row[at]):
                        changes.append((sql, resealer.anew(row[at]), *row[:size], row[at]))
                except (StorageError, Damaged) as error:
                    name = f"{table.key[0].removesuffix('_id')} {row[0]!r}"
                    self._leave(self.report.server_left, name, error)
            self._write(rows.together, changes)

    def items(self, backend: SqlBackend, plain_too: bool) -> None:
        for page in self._until_stopped(backend.bodies()):
            changes = []
            for address, body in page:
                try:
                    if self._resealer.is_stale(body) and (plain_too or is_encrypted(body)):
                        changes.append((address, body, self._resealer.anew(body)))
                except (StorageError, Damaged) as error:
                    self._leave(self.report.items_left, _name(*address), error)
            self._write(backend.swap, changes)

    def vectors(self, backend: SqlBackend, plain_too: bool) -> None:
        for page in self._until_stopped(backend.vectors()):
            changes = []
            for vector in page:
                record = record_of(vector.numbers)
                try:
                    if plain_too if record is None else self._resealer.is_stale(record):
                        changes.append((vector, self._resealer.vector_anew(vector.numbers)))
                except (StorageError, Damaged) as error:
                    self._leave(self.report.items_left, _name(*vector.address), error)
            self._write(backend.swap_vectors, changes)

    def _until_stopped(self, steps: Iterator[T]) -> Iterator[T]:
        for step in steps:
            if self._stop():
                raise _Stopped
            yield step

    def _write(self, write: Callable[[list[T]], object], changes: list[T]) -> None:
        if changes:
            write(changes)
            # Also any that another changed first: its key is unknown, so another pass is due.
            self.report.records += len(changes)

    def _leave(self, left: dict[str, str], name: str, error: Exception) -> None:
        why = f"A record is damaged: {error}." if isinstance(error, Damaged) else str(error)
        left[name], self.report.complete = why, False


def _name(namespace: Sequence[str], key: str) -> str:
    return f"{'.'.join(namespace)}/{key}"


def _pages_of(rows: Rows, table: Table) -> Iterator[list[Any]]:
    order, clause, after = ", ".join(table.key), "", []  # type: ignore[var-annotated]
    select = f"SELECT {order}, {', '.join(table.sealed)} FROM {table.name}"
    while page := rows.query(f"{select} {clause} ORDER BY {order} LIMIT ?", *after, _BATCH):
        yield page
        clause, after = f"WHERE ({order}) > ({marks(len(table.key))})", page[-1][: len(table.key)]


class _Resealer:
    def __init__(self, log: RowLog, serde: Encryption) -> None:
        self._log, self._tables = log, log.tables
        self._serde = copy(serde)
        self._serde.require_encrypted = False

    def changes(self, thread_id: str) -> Iterator[Upkeep]:
        if (row := self._tables.thread(thread_id)) is not None:
            yield from self._of_thread(row)
        signals = self._tables.signals(thread_id, None, ALL)
        stale = [s._replace(body=self.anew(s.body)) for s in signals if self.is_stale(s.body)]
        yield Upkeep(thread_id, None, signals=stale)
        if row is not None and kind_of(self._log, row) == "running":
            raise busy(thread_id)  # its process may still write with an old key

    def _of_thread(self, thread: ThreadRow) -> Iterator[Upkeep]:
        name, run = thread.thread_id, thread.run
        blobs = {column: getattr(thread, column) for column in SEALED}
        fields = {key: (b, self.anew(b)) for key, b in blobs.items() if self.is_stale(b)}
        yield Upkeep(name, run, fields=fields)
        for ns in self._tables.namespaces(name):
            before = None
            while rows := self._tables.newest(name, ns, before, _BATCH):
                before, rows = rows[-1].id, [row for row in rows if self.is_stale(row.body)]
                yield Upkeep(name, run, [(r, r._replace(body=self.anew(r.body))) for r in rows])
            tasks = [t for t in self._tables.tasks(name, ns, "", LAST) if self.is_stale(t.body)]
            for some in pages(tasks, _BATCH):
                yield Upkeep(name, run, [], [(t, t._replace(body=self.anew(t.body))) for t in some])

    def is_stale(self, blob: bytes | None) -> bool:
        if not blob:
            return False
        kind, secret = serialized(blob) or ("", b"")
        return not (kind.endswith(CIPHER) and secret.startswith(self._serde.cipher.newest))

    def anew(self, blob: bytes) -> bytes:
        old = self._log.rows.serde_of(blob) if is_under_key_file(blob) else self._serde
        return seal(unseal(blob, old), self._serde)

    def vector_anew(self, stored: Vector) -> Vector:
        return sealed(unsealed(stored, self._serde), self._serde)
