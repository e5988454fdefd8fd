"""A store's rows on Postgres: the shared SQL, with vectors compared by pgvector.

Vectors are kept as plain arrays, so a store without an index needs no extension.
"""

from __future__ import annotations

import sys
from array import array as floats
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from perdure._model.errors import StorageError
from perdure._storage.keys import Key
from perdure._storage.postgres.address import quoted
from perdure._storage.postgres.connection import array
from perdure._storage.postgres.database import SETUP_LOCK, PostgresDatabase
from perdure._storage.stores.sql import Deserializer, SqlBackend
from perdure._storage.stores.vectors import Vector, other_dimensions

# pgvector's operator, the name of its index class, and the score for a distance.
_METRICS = {
    "cosine": ("<=>", "cosine", "coalesce(1 - nullif({}, 'NaN'), 0)"),
    "l2": ("<->", "l2", "-({})"),
    "inner_product": ("<#>", "ip", "-({})"),
}
_TUNING = {"hnsw": {"m": "m", "ef_construction": "ef_construction"}, "ivfflat": {"nlist": "lists"}}
_FIRST_PAGE = 220  # most searches look no further
_PAIRS = "FROM perdure_items JOIN perdure_vectors ON item = id"
_EXTENSION = (
    "SELECT nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace "
    "WHERE extname = 'vector'"
)
_APPROXIMATE = (
    "SELECT 1 FROM pg_indexes WHERE schemaname = ? AND indexname ~ '^perdure_vectors_(hnsw|ivf)'"
)
_INDEX_EXISTS = "SELECT 1 FROM pg_indexes WHERE schemaname = ? AND indexname = ?"


class PostgresBackend(SqlBackend):
    _db: PostgresDatabase
    for_each = ", LATERAL (SELECT id, updated_at {}) AS own"
    embedding = "array_send(embedding)"
    cascades = True  # a statement of its own could strip an item that is renewed before the next

    def __init__(
        self,
        database: PostgresDatabase,
        index: Mapping[str, Any] | None,
        key: Key,
        deserializer: Deserializer | None,
    ) -> None:
        super().__init__(database, key, deserializer)
        self._index = index or {}
        self._ann = _checked(self._index)
        self._home = ""  # the schema of the extension, quoted

    def open(self) -> None:
        self._db.open()
        if self._index and not self._home:
            home = quoted(self._extension())
            if self._ann:
                self._create_index(home)
            self._home = home

    def _extension(self) -> str:
        if not self._db.query(_EXTENSION):
            try:
                self._create("CREATE EXTENSION IF NOT EXISTS vector")
            except StorageError as error:
                raise StorageError(
                    "Semantic search needs pgvector. Install it on the server, and have a "
                    f"superuser run `CREATE EXTENSION vector`. {error}"
                ) from None
        return str(self._db.query(_EXTENSION)[0][0])

    def _create_index(self, home: str) -> None:
        kind, type, dims = self._ann["kind"], self._ann["vector_type"], self._index["dims"]
        family = f"{type}_{_METRICS[self._index.get('distance_type', 'cosine')][1]}_ops"
        name = f"perdure_vectors_{kind}_{family}_{dims}"
        tuning = [f"{own} = {self._ann[k]}" for k, own in _TUNING[kind].items() if k in self._ann]
        if not self._db.query(_INDEX_EXISTS, (self._db.schema, name)):
            self._create(
                f"CREATE INDEX IF NOT EXISTS {name} ON perdure_vectors USING {kind} "
                f"((embedding::{home}.{type}({dims})) {home}.{family}) "
                + (f"WITH ({', '.join(tuning)}) " if tuning else "")
                + f"WHERE cardinality(embedding) = {dims}"
            )

    def _create(self, sql: str) -> None:
        self._db.atomically(lambda execute: (execute(SETUP_LOCK, ()), execute(sql, ())))

    def pack(self, vector: Vector) -> str:
        return array(floats("f", vector))

    def unpack(self, packed: bytes) -> Vector:
        numbers = floats("f", packed[20:])[1::2]  # a header, and then each after its length
        if sys.byteorder == "little":
            numbers.byteswap()
        return numbers

    @property
    def seals_vectors(self) -> bool:
        return not self._ann and super().seals_vectors

    def has_approximate_index(self) -> bool:
        return bool(self._db.query(_APPROXIMATE, (self._db.schema,)))

    def ranked(
        self, where: str, arguments: Sequence[Any], query: Vector, metric: str
    ) -> Iterator[tuple[int, float]]:
        if self.seals_vectors:
            yield from super().ranked(where, arguments, query, metric)
            return
        self.open()
        seen = set()
        for found in self._pages(where, (self.pack(query), *arguments), len(query), metric):
            for id, score in found:
                if id not in seen:
                    seen.add(id)
                    yield id, score

    def _pages(
        self, where: str, arguments: Sequence[Any], dims: int, metric: str
    ) -> Iterator[list[tuple[int, float]]]:
        """Ever longer beginnings of the ranking. Only an index's is approximate."""
        operator, _, score = _METRICS[metric]

        def distance(type: str) -> str:
            cast = f"::{self._home}.{type}({dims})"
            return f"(embedding{cast} OPERATOR({self._home}.{operator}) ?::real[]{cast})"

        fits = f"cardinality(embedding) = {dims}"
        if self._ann and dims == self._index["dims"]:
            near = f"SELECT id, {distance(self._ann['vector_type'])} AS distance {_PAIRS}"
            near += f" WHERE {where} AND {fits} ORDER BY 2 LIMIT {_FIRST_PAGE}"
            sql = f"SELECT id, {score.format('distance')} FROM ({near}) AS near ORDER BY 2 DESC"
            yield self._db.query(sql, arguments)
        sql = (
            f"SELECT id, max(CASE WHEN {fits} THEN {score.format(distance('vector'))} END), "
            f"max(nullif(cardinality(embedding), {dims})) {_PAIRS} WHERE {where} "
            "GROUP BY id ORDER BY 3 NULLS LAST, 2 DESC, id LIMIT ?"
        )
        for limit in (_FIRST_PAGE, None):
            found = self._db.query(sql, (*arguments, limit))
            if found and found[0][2] is not None:
                raise other_dimensions(dims, found[0][2])
            yield [(id, score) for id, score, _ in found]
            if len(found) < _FIRST_PAGE:
                return


def _checked(index: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of an approximate index, safe to put in SQL. Empty for an exact search."""
    if index.get("ann_index_config") is None or index["ann_index_config"].get("kind") == "flat":
        return {}
    ann = {"kind": "hnsw", "vector_type": "vector", **index["ann_index_config"]}
    numbers = [index.get("dims"), *(v for k, v in ann.items() if k not in ("kind", "vector_type"))]
    if (
        ann["kind"] not in _TUNING
        or ann["vector_type"] not in ("vector", "halfvec")
        or not all(type(number) is int and number > 0 for number in numbers)
    ):
        raise ValueError(
            f"Cannot use ann_index_config {index['ann_index_config']!r:.200}. Its kind is hnsw, "
            "ivfflat or flat, its vector_type is vector or halfvec, and its other settings, like "
            "the index's dims, are positive integers."
        )
    return ann
