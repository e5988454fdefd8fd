"""A store's rows on SQLite, where a query reads sketches of the vectors, at a quarter of the size.

A sketch rounds each number of a vector to one of 255 levels, which bounds the score that the vector
can reach. Only those vectors are read whose bound could place them next, so the ranking is exact.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from importlib import import_module
from typing import Any

from perdure._model.pages import pages
from perdure._storage.batches import Execute
from perdure._storage.rows import marks
from perdure._storage.stores.ranges import Query
from perdure._storage.stores.sql import ONE, SqlBackend
from perdure._storage.stores.vectors import Vector

_ADD = f"INSERT INTO perdure_sketches SELECT id, ?, ? FROM perdure_items WHERE {ONE}"
_FROM = "FROM perdure_sketches WHERE dims = ? AND item"
_JOIN = (
    "SELECT group_concat(item), CAST(group_concat(body, '') AS BLOB), "
    f"sum(length(body)), hex('a') = '61' {_FROM}"
)
_PAGE, _SCORED = 900, 200  # sketches, and items with their vectors, held at a time


class SqliteBackend(SqlBackend):
    beside_items = (*SqlBackend.beside_items, "perdure_sketches")

    def add_vectors(self, execute: Execute, one: Sequence[str], vectors: Sequence[Vector]) -> None:
        super().add_vectors(execute, one, vectors)
        if len(set(map(len, vectors))) == 1 and not self.seals_vectors:
            execute(_ADD, (len(vectors[0]), b"".join(map(_sketch, vectors)), *one))

    def forget_clear(self, execute: Execute, item: int) -> None:
        execute("DELETE FROM perdure_sketches WHERE item = ?", (item,))

    def ranked(
        self, where: str, arguments: Sequence[Any], query: Vector, metric: str
    ) -> Iterator[tuple[int, float]]:
        try:
            numpy = import_module("numpy")
        except ImportError:
            yield from super().ranked(where, arguments, query, metric)
            return
        sql = f"SELECT group_concat(id) FROM perdure_items WHERE {where}"  # quicker than rows
        [(ids,)] = self._db.query(sql, arguments)
        items = numpy.sort(numpy.fromstring(ids or "", "i8", sep=","))
        ceilings = self._ceilings(numpy, items, numpy.array(query), metric)
        scored: list[tuple[float, int]] = []  # a heap, so each score is negated
        for page in pages(numpy.argsort(-ceilings), _SCORED):
            while scored and -scored[0][0] > ceilings[page[0]]:
                negated, id = heappop(scored)
                yield id, -negated
            for id, score in self.scored(items[page].tolist(), query, metric):
                heappush(scored, (-score, id))
        yield from ((id, -negated) for negated, id in sorted(scored))

    def _ceilings(self, numpy: Any, items: Any, point: Any, metric: str) -> Any:
        """For each item, a score that it cannot exceed."""
        ceilings = numpy.full(len(items), math.inf)  # as it stays without a sketch
        bounds, joins = _Bounds(numpy, point, metric), True
        for start in range(0, len(items), _PAGE):
            page = items[start : start + _PAGE]
            if page[-1] - page[0] < len(page):
                among: Query = "BETWEEN ? AND ?", (len(point), int(page[0]), int(page[-1]))
            else:
                among = f"IN ({marks(len(page))})", (len(point), *page.tolist())
            if joins and (found := self._joined(among, bounds.size)):
                owners, best = numpy.fromstring(found[0], "i8", sep=","), bounds.of(found[1])
            elif rows := self._db.query(f"SELECT item, body {_FROM} {among[0]}", among[1]):
                joins, (owners, bodies) = False, zip(*rows, strict=True)
                counts = numpy.fromiter(map(len, bodies), int) // bounds.size
                best = numpy.maximum.reduceat(bounds.of(b"".join(bodies)), counts.cumsum() - counts)
            else:
                continue
            ceilings[start + page.searchsorted(numpy.asarray(owners, "i8"))] = best
        return ceilings

    def _joined(self, among: Query, size: int) -> tuple[str, bytes] | None:
        """Items and their sketches in one row, which takes half the time, if each has one sketch.

        SQLite joins them as text, which an old version ends at a zero, and UTF-16 would change.
        """
        [(owners, bodies, total, is_utf8)] = self._db.query(f"{_JOIN} {among[0]}", among[1])
        is_whole = bodies and is_utf8 and len(bodies) == total == (owners.count(",") + 1) * size
        return (owners, bodies) if is_whole else None


def _sketch(vector: Vector) -> bytes:
    numbers = array("f", vector)  # as they are stored
    step = max(map(abs, numbers)) / 127 or 1.0
    levels = array("b", [round(number / step) for number in numbers])
    return struct.pack("<dd", step, math.hypot(*numbers)) + levels.tobytes()


class _Bounds:
    """The most that a vector can score against one query, by its sketch."""

    def __init__(self, numpy: Any, point: Any, metric: str) -> None:
        self._numpy, self._metric, self._own = numpy, metric, math.hypot(*point.tolist())
        fields = [("step", "<f8"), ("length", "<f8"), ("levels", "i1", point.shape)]
        self._layout = numpy.dtype(fields)
        self.size: int = self._layout.itemsize
        direction = point / (self._own or 1)
        self._direction = direction.astype("f")
        # A level is off by half a step at most, and a sum of float32 by far less than the rest.
        self._error = (0.5 + len(point) / 2**14) * numpy.abs(direction).sum()

    def of(self, joined: bytes) -> Any:
        numpy, own = self._numpy, self._own
        sketches = numpy.frombuffer(joined, self._layout)
        along = sketches["step"] * (sketches["levels"].astype("f") @ self._direction + self._error)
        lengths = sketches["length"]
        if self._metric == "cosine":
            return along / numpy.where(lengths, lengths, 1)
        if self._metric == "l2":
            squares = (lengths**2 + own**2) * (1 - 1e-9) - 2 * own * along
            return -numpy.sqrt(squares.clip(0))
        return own * along
