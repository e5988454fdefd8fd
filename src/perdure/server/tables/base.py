"""What the tables share: the database, and how JSON is kept in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from perdure._model.errors import DamagedRecordError
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.sql import Database, Execute, escape, unescape
from perdure._storage.sqlite import SqliteDatabase

T = TypeVar("T")


def _escaped(arguments: Sequence[Any]) -> list[Any]:
    return [escape(value) if type(value) is str else value for value in arguments]


class Sql:
    """The saver's database, for any text."""

    def __init__(self, saver: Any) -> None:
        self._database: Database = saver._database
        self._tables, self._serde = saver._log.tables, saver._log.serde
        self.is_sqlite = isinstance(self._database, SqliteDatabase)
        self.ensure, self.tables = self._database.ensure, self._database.tables
        self.erase_deleted = self._database.erase_deleted

    def query(self, sql: str, *arguments: Any) -> list[Any]:
        rows = self._database.query(sql, _escaped(arguments))
        return [[unescape(value) if type(value) is str else value for value in row] for row in rows]

    def execute(self, sql: str, *arguments: Any) -> int:
        """One statement that is safe to repeat."""
        return self._database.execute(sql, _escaped(arguments))

    def atomically(self, work: Callable[[Callable[..., int]], T]) -> T:
        """`work` gets an `execute`, and is committed once even if it has to be tried again."""

        def attempt(execute: Execute) -> T:
            return work(lambda sql, *arguments: execute(sql, _escaped(arguments)))

        return self._tables._atomically(attempt)  # type: ignore[no-any-return]

    def pack(self, data: Any) -> bytes:
        """Plain data, compressed and encrypted as the log's records are."""
        return seal(msgspec.json.encode(data), self._serde)

    def unpack(self, blob: bytes | None) -> Any:
        try:
            return None if blob is None else msgspec.json.decode(unseal(blob, self._serde))
        except Damaged as error:
            raise DamagedRecordError(f"A row of the server's is damaged: {error}.") from None


def marks(count: int) -> str:
    return ", ".join("?" * count)


def padded(values: Sequence[T]) -> list[T]:
    """With its last repeated up to a power of two, so that `IN` lists make few statements."""
    return [*values, *[values[-1]] * ((1 << (len(values) - 1).bit_length()) - len(values))]
