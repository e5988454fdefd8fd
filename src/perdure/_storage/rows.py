"""SQL for the tables beside the log's: any text goes in, and data is sealed. Every call blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from perdure._model.errors import DamagedRecordError, UnstorableValueError
from perdure._model.pages import pages
from perdure._storage import contexts, credentials
from perdure._storage.batches import Execute
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec.freeze import Freezer, Serializer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.escaping import MARK, escape, unescape
from perdure._storage.keys import encrypts
from perdure._storage.sql import Database

T = TypeVar("T")
_AT_ONCE = 256  # values in an `IN` list
Json = dict[str, Any]
Statement = tuple[Any, ...]  # SQL, and then its arguments
Transaction = Callable[..., int]  # runs SQL with arguments, and returns how many rows it changed


def _escaped(arguments: Sequence[Any]) -> list[Any]:
    return [escape(v) if type(v) is str and not v.isprintable() else v for v in arguments]


def escaped(statements: Sequence[Statement]) -> list[tuple[str, Sequence[Any]]]:
    """As a `Database` takes them."""
    return [(sql, _escaped(values)) for sql, *values in statements]


class Rows:
    def __init__(self, database: Database, serde: Serializer | None) -> None:
        self.database, self._serde = database, serde
        self._key_file = credentials.KeyFile(database.file or "")

    def query(self, sql: str, *arguments: Any) -> list[Any]:
        rows = self.database.query(sql, _escaped(arguments))
        return [[unescape(v) if type(v) is str and MARK in v else v for v in row] for row in rows]

    def execute(self, sql: str, *arguments: Any) -> int:
        """One statement that is safe to repeat."""
        return self.database.execute(sql, _escaped(arguments))

    def atomically(self, work: Callable[[Transaction], T]) -> T:
        """`work` is committed once, even if it has to be tried again."""

        def attempt(execute: Execute) -> T:
            return work(lambda sql, *arguments: execute(sql, _escaped(arguments)))

        return self.database.atomically(attempt)

    def together(self, statements: Sequence[Statement]) -> list[int]:
        """One transaction that is safe to repeat. Returns how many rows each statement changed."""
        return self.database.together(escaped(statements))

    def pack(self, data: Any, request: Mapping[str, Any] | None = None) -> bytes:
        """JSON data, sealed as the log's records are. `request` may hold credentials."""
        private = self.database.file and not encrypts(self._serde)
        hidden = private and request is not None and credentials.may_hold_any(request)
        return seal(msgspec.json.encode(data), self._key_file if hidden else self._serde)

    def pack_value(self, value: Any, classes: Mapping[str, type], what: str) -> bytes:
        """Any value that the log can store."""
        return seal(self._frozen(value, classes, what), self._serde)

    def pack_request(self, request: Json, classes: Mapping[str, type], what: str) -> bytes:
        """The same, for one whose config or context may hold credentials."""
        tree = self._frozen(request, classes, what)
        is_secret = any(contexts.holds_secret(tree.get(key)) for key in ("config", "context"))
        if encrypts(self._serde) or self.database.file == "":
            return seal(tree, self._serde)
        if is_secret and self.database.file is None:
            raise credentials.refusal()
        hidden = self.database.file and (is_secret or credentials.may_hold_any(request))
        return seal(tree, self._key_file if hidden else self._serde)

    def _frozen(self, value: Any, classes: Mapping[str, type], what: str) -> Any:
        return Freezer(classes, self._serde).freeze_as(what, value)

    def can_store(self, value: Any, classes: Mapping[str, type]) -> bool:
        with suppress(UnstorableValueError):
            self._frozen(value, classes, "")
            return True
        return False

    def check_may_store(self, request: Mapping[str, Any]) -> None:
        is_clear = self.database.file is None and not encrypts(self._serde)
        if is_clear and credentials.holds_any(request):
            raise credentials.refusal()

    def unpack(self, blob: bytes | None, classes: Mapping[str, type] | None = None) -> Any:
        try:
            tree = None if blob is None else unseal(blob, self.serde_of(blob))
        except Damaged as error:
            raise DamagedRecordError(f"A row of the queue is damaged: {error}.") from None
        return (
            msgspec.json.decode(tree)
            if type(tree) is bytes
            else Thawer(classes, self._serde).thaw(tree)
        )

    def serde_of(self, blob: bytes) -> Serializer | None:
        return self._key_file if credentials.is_under_key_file(blob) else self._serde


def marks(count: int) -> str:
    return ", ".join("?" * count)


def padded(values: Sequence[T]) -> list[T]:
    """With its last repeated up to a power of two, so that `IN` lists make few statements."""
    return [*values, *[values[-1]] * ((1 << (len(values) - 1).bit_length()) - len(values))]


def in_lists(sql: str, values: Sequence[Any], *before: Any) -> list[Statement]:
    """`sql`, whose `{}` is an `IN` list, as often as it takes to cover `values`."""
    parts = map(padded, pages(values, _AT_ONCE))
    return [(sql.format(marks(len(part))), *before, *part) for part in parts]
