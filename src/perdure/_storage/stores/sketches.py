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
from perdure._storage.stores.sql import ONE, SqlBackend
from perdure._storage.stores.vectors import Vector

_ADD = f"INSERT INTO perdure_sketches SELECT id, ?, ? FROM perdure_items WHERE {ONE}"
_READ = "SELECT item, body FROM perdure_sketches WHERE dims = ? AND item"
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
        for start in range(0, len(items), _PAGE):
            page = items[start : start + _PAGE].tolist()
            if page[-1] - page[0] < len(page):
                found = self._db.query(f"{_READ} BETWEEN ? AND ?", (len(point), page[0], page[-1]))
            else:
                found = self._db.query(f"{_READ} IN ({marks(len(page))})", (len(point), *page))
            if found:
                owners, bodies = zip(*found, strict=True)
                places = items.searchsorted(numpy.array(owners, "i8"))
                ceilings[places] = _best_cases(numpy, bodies, point, metric)
        return ceilings


def _sketch(vector: Vector) -> bytes:
    numbers = array("f", vector)  # as they are stored
    step = max(map(abs, numbers)) / 127 or 1.0
    levels = array("b", [round(number / step) for number in numbers])
    return struct.pack("<dd", step, math.hypot(*numbers)) + levels.tobytes()


def _best_cases(numpy: Any, bodies: Sequence[bytes], point: Any, metric: str) -> Any:
    """The most that each item can score. Its body has a sketch for each of its vectors."""
    layout = numpy.dtype([("step", "<f8"), ("length", "<f8"), ("levels", "i1", point.shape)])
    sketches, own = numpy.frombuffer(b"".join(bodies), layout), math.hypot(*point.tolist())
    direction, lengths = point / (own or 1), sketches["length"]
    # A level is off by half a step at most, and a sum of float32 by far less than the rest of this.
    error = (0.5 + len(point) / 2**14) * numpy.abs(direction).sum()
    along = sketches["step"] * (sketches["levels"].astype("f") @ direction.astype("f") + error)
    if metric == "cosine":
        best = along / numpy.where(lengths, lengths, 1)
    elif metric == "l2":
        squares = (lengths**2 + own**2) * (1 - 1e-9) - 2 * own * along
        best = -numpy.sqrt(squares.clip(0))
    else:
        best = own * along
    if len(best) == len(bodies):
        return best
    counts = numpy.fromiter(map(len, bodies), int) // layout.itemsize
    return numpy.maximum.reduceat(best, counts.cumsum() - counts)
