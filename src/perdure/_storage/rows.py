"""SQL for the tables beside the log's: any text goes in, and data is sealed. Every call blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from perdure._model.errors import DamagedRecordError
from perdure._storage import credentials
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec.freeze import Freezer, Serializer, Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.keys import encrypts
from perdure._storage.sql import Database, Execute, escape, unescape

T = TypeVar("T")
Json = dict[str, Any]
Transaction = Callable[..., int]  # runs SQL with arguments, and returns how many rows it changed


def _escaped(arguments: Sequence[Any]) -> list[Any]:
    return [escape(value) if type(value) is str else value for value in arguments]


class Rows:
    def __init__(self, database: Database, serde: Serializer | None) -> None:
        self.database, self._serde = database, serde
        self._key_file = credentials.KeyFile(database.file or "")

    def query(self, sql: str, *arguments: Any) -> list[Any]:
        rows = self.database.query(sql, _escaped(arguments))
        return [[unescape(value) if type(value) is str else value for value in row] for row in rows]

    def execute(self, sql: str, *arguments: Any) -> int:
        """One statement that is safe to repeat."""
        return self.database.execute(sql, _escaped(arguments))

    def atomically(self, work: Callable[[Transaction], T]) -> T:
        """`work` is committed once, even if it has to be tried again."""

        def attempt(execute: Execute) -> T:
            return work(lambda sql, *arguments: execute(sql, _escaped(arguments)))

        return self.database.atomically(attempt)

    def pack(
        self, data: Any, request: Mapping[str, Any] | None = None, is_json: bool = True
    ) -> bytes:
        """Sealed as the log's records are. `request` is the part that may hold credentials."""
        private = self.database.file and not encrypts(self._serde)
        hidden = private and request is not None and credentials.may_hold_any(request)
        try:
            tree = msgspec.json.encode(data) if is_json else Freezer({}, self._serde).freeze(data)
        except Unstorable as error:
            raise error.explained("the request") from None
        return seal(tree, self._key_file if hidden else self._serde)

    def check_may_store(self, request: Mapping[str, Any]) -> None:
        is_clear = self.database.file is None and not encrypts(self._serde)
        if is_clear and credentials.holds_any(request):
            raise credentials.refusal()

    def unpack(self, blob: bytes | None, classes: Mapping[str, type] | None = None) -> Any:
        try:
            tree = None if blob is None else unseal(blob, self.serde_of(blob))
        except Damaged as error:
            raise DamagedRecordError(f"A row of the server's is damaged: {error}.") from None
        return msgspec.json.decode(tree) if type(tree) is bytes else Thawer(classes).thaw(tree)

    def serde_of(self, blob: bytes) -> Serializer | None:
        return self._key_file if credentials.is_under_key_file(blob) else self._serde


def marks(count: int) -> str:
    return ", ".join("?" * count)


def padded(values: Sequence[T]) -> list[T]:
    """With its last repeated up to a power of two, so that `IN` lists make few statements."""
    return [*values, *[values[-1]] * ((1 << (len(values) - 1).bit_length()) - len(values))]
