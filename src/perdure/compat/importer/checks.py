"""Reads an archive's thread in a scratch log, so that only what can be read is imported."""

from __future__ import annotations

import msgspec

from perdure._model.budgets import Spending
from perdure._model.records import Failure
from perdure._storage import copies
from perdure._storage.blobs import unseal
from perdure._storage.codec.freeze import Serializer
from perdure._storage.codec.trees import pack
from perdure._storage.copies import Copy
from perdure._storage.dedup import referred
from perdure._storage.expansion import Expansion
from perdure._storage.log import RowLog
from perdure._storage.memory import MemoryTables
from perdure._storage.reader import RowReader, Stored
from perdure._storage.tables import Row, TaskRow

# A checkpoint expands to at most this much, so that a small file cannot fill the memory.
_ANY_SIZE, _MOST_RATIO = 32 * 2**20, 1000
_PAGE = 100
_SHAPES = {"error": Failure, "settings": dict, "spending": Spending}


def check_copy(copy: Copy, serde: Serializer | None) -> None:
    """Raises `DamagedRecordError`, or one of `MALFORMED`."""
    scratch, thread_id = RowLog(MemoryTables(), serde), copy.thread.thread_id
    copies.write(scratch, copy)
    reader = scratch.reader(thread_id, None)
    for name in ("context", *_SHAPES):
        if blob := getattr(copy.thread, name):
            msgspec.convert(reader.thawer.thaw(unseal(blob, serde)), _SHAPES.get(name, object))
    for _, body in copy.signals:
        reader.thawer.thaw(unseal(body, serde))
    rows: list[Row | TaskRow] = [*copy.checkpoints, *copy.tasks]
    size = sum(len(pack(unseal(row.body, serde))) for row in rows)
    reader.expansion = Expansion(min(_ANY_SIZE + _MOST_RATIO * size, reader.expansion.most))
    for ns in scratch.tables.namespaces(thread_id):
        before = None
        while page := reader.stored_page(ns, before, _PAGE):
            if before is None:
                _check_newest(reader, page[0])
            before = page[-1].row.id


def _check_newest(reader: RowReader, stored: Stored) -> None:
    with reader.reading(stored.row):
        trees = [stored.body.get("sends"), *stored.records.values()]
        reader.expansion.check([part for t in trees for part in referred(t, stored.chain.document)])
    reader.thaw(stored)
