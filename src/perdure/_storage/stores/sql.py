"""A store's tables in SQL, written once for every database.

SQL picks rows by namespace, age and `terms`. Values are kept by the codec, and Python has the last
word on a filter, so that it means the same everywhere. `{text}` must compare bytewise, since a
prefix is a range.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec

from perdure._model.errors import DamagedRecordError, StorageError
from perdure._model.pages import pages
from perdure._storage.batches import Execute
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.escaping import escape, unescape
from perdure._storage.keys import Key, encrypts
from perdure._storage.rows import marks
from perdure._storage.sql import Database
from perdure._storage.stores import term_index
from perdure._storage.stores.backend import Address, Change, Row, Scope
from perdure._storage.stores.items import Namespace
from perdure._storage.stores.ranges import LIVE, NEWEST_FIRST, Query, Range
from perdure._storage.stores.sealed_vectors import pack_vector, sealed, unpack_vector, unsealed
from perdure._storage.stores.terms import required_terms, terms_of
from perdure._storage.stores.vectors import Vector, rank

Deserializer = Callable[[bytes], dict[str, Any]]

ONE = "ns = ? AND key = ?"
_ROWS = "SELECT id, ns, key, body, created_at, updated_at, lifetime FROM perdure_items"
_PUT = (
    "INSERT INTO perdure_items "
    "(ns, key, body, terms, created_at, updated_at, lifetime, expires_at) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (ns, key) DO UPDATE SET body = excluded.body, "
    "terms = excluded.terms, updated_at = excluded.updated_at, lifetime = excluded.lifetime, "
    "expires_at = excluded.expires_at, "
    "created_at = CASE WHEN perdure_items.expires_at <= excluded.created_at "
    "THEN excluded.created_at ELSE perdure_items.created_at END"
)
_RENEW = f"UPDATE perdure_items SET expires_at = ? + lifetime WHERE {ONE}"
_DROP = "DELETE FROM {} WHERE item IN (SELECT id FROM perdure_items WHERE {})"
_ADD_TERMS = term_index.ADD.format(ONE)
_FEW, _PAGE = 20, 200  # rows held at a time


class StoredVector(NamedTuple):
    address: Address
    item: int
    n: int
    numbers: Vector


class SqlBackend:
    """Rows come newest first, and those without vectors are not ranked.

    Each database overrides some of the members that end this class.
    """

    def __init__(self, database: Database, key: Key, deserializer: Deserializer | None) -> None:
        self._db, self._key, self._deserializer = database, key, deserializer
        self.blocks = database.blocks
        database.ensure("store")

    def encode(self, address: Address, value: dict[str, Any]) -> tuple[bytes, str | None]:
        """The body and its terms. Terms would give away what a serializer encrypts."""
        serde = self._key.current()
        tree = Freezer({}, serde).freeze_as(f"item {address[1]!r} in {address[0]}", value)
        return seal(tree, serde), terms_of(tree) if serde is None else None

    def decode(self, body: bytes) -> Any:
        serde = self._key.current()
        value = Thawer({}, serde).thaw(unseal(body, serde))
        # A deserializer is written for LangGraph, which keeps values as JSON.
        return self._deserializer(msgspec.json.encode(value)) if self._deserializer else value

    def _row(self, ns: str, key: str, body: bytes, *times: Any) -> Row:
        namespace, key = _labels(ns), unescape(key)
        try:
            return Row(namespace, key, self.decode(body), *times)
        except Damaged as error:
            raise DamagedRecordError(
                f"Item {key!r} in {namespace} of {self._db.where} is damaged: {error}. "
                "Put it again, delete it, or restore a backup."
            ) from error
        except StorageError as error:
            raise StorageError(
                f"Item {key!r} in {namespace} of {self._db.where} cannot be read with this key, "
                "or without one. Give the store, or the saver of a Memory, the `serde` that wrote "
                "it. If it was never encrypted, run `perdure reencrypt`."
            ) from error

    def get(self, address: Address, at: int) -> Row | None:
        found = self._db.query(f"{_ROWS} WHERE {ONE} AND {LIVE}", (*_columns(address), at))
        return self._row(*found[0][1:]) if found else None

    def _where(self, scope: Scope) -> Query:
        under = Range(_text(scope.prefix), scope.at)
        where, arguments = under.where, under.arguments
        # A deserializer may make any value of the one that the terms stand for.
        groups = required_terms(scope.filter) if scope.filter and not self._deserializer else []
        if groups and (few := term_index.few_candidates(self._db, under, groups)):
            where, arguments = f"id IN ({few[0]}) AND {LIVE}", (*few[1], scope.at)
        for group in groups:
            where += f" AND (terms IS NULL{' OR terms LIKE ?' * len(group)})"
        return where, (*arguments, *(f"%{term}%" for group in groups for term in group))

    def scan(self, scope: Scope, enough: int | None) -> Iterator[Row]:
        if enough is None:
            where, arguments = self._where(scope)
            sql = f"SELECT id FROM perdure_items WHERE {where} {NEWEST_FIRST}"
            found = self._db.query(sql, arguments)
        else:
            found = self._either(
                *Range(_text(scope.prefix), scope.at).newest(enough, self.for_each)
            )
        return (row for row, _ in self._fetch([(id, None) for (id,) in found], scope.prefix))

    def _either(self, plain: Query, leaping: Query) -> list[Any]:
        return self._db.query(*plain) or self._db.query(*leaping)

    def nearest(
        self, scope: Scope, query: Vector, metric: str
    ) -> Iterator[tuple[Row, float | None]]:
        return self._fetch(self.ranked(*self._where(scope), query, metric), scope.prefix)

    def _fetch(
        self, scored: Iterable[tuple[int, float | None]], prefix: Namespace
    ) -> Iterator[tuple[Row, float | None]]:
        start, rest = _text(prefix), iter(scored)
        # A few first, since each that is ranked has a cost, and most searches need no more.
        for page in chain(pages(islice(rest, _FEW), _FEW), pages(rest, _PAGE)):
            sql = f"{_ROWS} WHERE id IN ({marks(len(page))})"
            rows = {row[0]: row[1:] for row in self._db.query(sql, [id for id, _ in page])}
            for id, score in page:
                # Since the ids were read, one may have been deleted and given to another item.
                if id in rows and rows[id][0].startswith(start):
                    yield self._row(*rows[id]), score

    def namespaces(self, prefix: Namespace, at: int) -> list[Namespace]:
        return [_labels(ns) for (ns,) in self._either(*Range(_text(prefix), at).namespaces())]

    def write(self, changes: Sequence[Change], renewed: Sequence[Address], now: int) -> None:
        def work(execute: Execute) -> None:
            for address in sorted(renewed):
                execute(_RENEW, (now, *_columns(address)))
            for change in changes:
                self._write(execute, change, now)

        if any(change.body is not None for change in changes) and self._key.is_missing():
            raise self._key.refusal()
        self._db.atomically(work)
        if any(change.body is None for change in changes):
            self._db.erase_deleted()

    def _write(self, execute: Execute, change: Change, now: int) -> None:
        namespace, key, body, ttl, vectors = change
        one = _columns((namespace, key))
        if body is None:
            self._delete(execute, ONE, one)
            return
        execute(_PUT, (*one, *body, now, now, ttl, None if ttl is None else now + ttl))
        self._drop_beside(execute, ONE, one)
        if body[1]:
            execute(_ADD_TERMS, one)
        self.add_vectors(execute, one, vectors)

    def _delete(self, execute: Execute, where: str, arguments: Sequence[Any]) -> int:
        if not self.cascades:
            self._drop_beside(execute, where, arguments)
        return execute(f"DELETE FROM perdure_items WHERE {where}", arguments)

    def _drop_beside(self, execute: Execute, where: str, arguments: Sequence[Any]) -> None:
        for table in self.beside_items:
            execute(_DROP.format(table, where), arguments)

    def sweep(self, now: int) -> int:
        count = self._db.atomically(lambda run: self._delete(run, "expires_at <= ?", (now,)))
        if count:
            self._db.erase_deleted()
        return count

    def bodies(self) -> Iterator[list[tuple[Address, bytes]]]:
        """Every item as it is stored, a page at a time."""
        sql, after = "SELECT id, ns, key, body FROM perdure_items WHERE id > ? ORDER BY id", -1
        while page := self._db.query(f"{sql} LIMIT {_PAGE}", (after,)):
            yield [((_labels(ns), unescape(key)), body) for _, ns, key, body in page]
            after = page[-1][0]

    def swap(self, bodies: Sequence[tuple[Address, bytes, bytes]]) -> None:
        """Replace bodies by encrypted ones. An item that was put meanwhile stays as it is."""
        sql = f"UPDATE perdure_items SET body = ?, terms = NULL WHERE {ONE} AND body = ?"
        rows = sorted((_columns(address), old, new) for address, old, new in bodies)
        forget = _DROP.format("perdure_terms", f"{ONE} AND terms IS NULL")

        def work(execute: Execute) -> None:
            for one, old, new in rows:
                execute(sql, (new, *one, old))
                execute(forget, one)

        self._db.atomically(work)

    def vectors(self) -> Iterator[list[StoredVector]]:
        """Every vector as it is stored, a page at a time."""
        sql = (
            f"SELECT ns, key, item, n, {self.embedding} FROM perdure_vectors JOIN perdure_items "
            f"ON item = id WHERE (item, n) > (?, ?) ORDER BY item, n LIMIT {_PAGE}"
        )
        after = (-1, 0)
        while page := self._db.query(sql, after):
            yield [
                StoredVector((_labels(ns), unescape(key)), item, n, self.unpack(packed))
                for ns, key, item, n, packed in page
            ]
            after = page[-1][2:4]

    def swap_vectors(self, changes: Sequence[tuple[StoredVector, Vector]]) -> None:
        sql = "UPDATE perdure_vectors SET embedding = ? WHERE item = ? AND n = ? AND embedding = ?"

        def work(execute: Execute) -> None:
            for old, new in changes:
                execute(sql, (self.pack(new), old.item, old.n, self.pack(old.numbers)))
                self.forget_clear(execute, old.item)

        self._db.atomically(work)

    def scored(self, ids: list[int], query: Vector, metric: str) -> list[tuple[int, float]]:
        """Those of the items that have vectors, compared in Python, the highest first."""
        select = f"SELECT item, {self.embedding} FROM perdure_vectors WHERE item IN"
        serde = self._key.current()
        vectors = (
            (id, unsealed(self.unpack(packed), serde))
            for page in pages(ids, _PAGE)
            for id, packed in self._db.query(f"{select} ({marks(len(page))})", page)
        )
        try:
            return rank(query, metric, vectors)
        except Damaged as error:
            raise DamagedRecordError(
                f"A vector in {self._db.where} is damaged: {error}. Put the items again."
            ) from error

    def close(self) -> None:
        self._db.close()

    for_each = "CROSS JOIN perdure_items WHERE id IN (SELECT id {})"  # see `Range.newest`
    embedding = "embedding"  # how to select one for `unpack`
    beside_items: tuple[str, ...] = (
        "perdure_terms",
        "perdure_vectors",
    )  # the tables that a put fills
    cascades = False  # whether an item takes its rows in those with it

    def add_vectors(self, execute: Execute, one: Sequence[str], vectors: Sequence[Vector]) -> None:
        if self.seals_vectors:
            vectors = [sealed(vector, self._key.serde) for vector in vectors]
        for n, vector in enumerate(vectors):
            execute(
                "INSERT INTO perdure_vectors (item, n, embedding) "
                f"SELECT id, ?, ? FROM perdure_items WHERE {ONE}",
                (n, self.pack(vector), *one),
            )

    def forget_clear(self, execute: Execute, item: int) -> None:
        """Delete whatever else shows an item's vectors, which have been encrypted."""

    @property
    def seals_vectors(self) -> bool:
        return encrypts(self._key.current())

    def has_approximate_index(self) -> bool:
        """Such an index needs its vectors in the clear."""
        return False

    def pack(self, vector: Vector) -> Any:
        return pack_vector(vector)

    def unpack(self, packed: bytes) -> Vector:
        return unpack_vector(packed)

    def ranked(
        self, where: str, arguments: Sequence[Any], query: Vector, metric: str
    ) -> Iterable[tuple[int, float]]:
        """The ids and scores of the `perdure_items` that meet `where`, the highest first."""
        found = self._db.query(f"SELECT id FROM perdure_items WHERE {where}", arguments)
        return self.scored([id for (id,) in found], query, metric)


def _text(namespace: Namespace) -> str:
    """Each label ends in a period, which none contains, so a prefix matches whole labels."""
    return "".join(escape(label) + "." for label in namespace)


def _labels(text: str) -> Namespace:
    return tuple(map(unescape, text.split(".")[:-1]))


def _columns(address: Address) -> tuple[str, str]:
    return _text(address[0]), escape(address[1])
