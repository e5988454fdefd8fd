"""The statements of a transaction that writes several batches, with all their checkpoints in one.

Arrays are given through subqueries. A planner that saw their length would plan anew each time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from perdure._storage.batches import (
    HELD,
    HOLD_RUN,
    PUT_CHECKPOINT,
    PUT_CHECKPOINTS,
    RELEASE_IDLE,
    statements,
)
from perdure._storage.escaping import escape
from perdure._storage.postgres.connection import BYTEA, TEXT, binary_array
from perdure._storage.postgres.database import RECEIPT
from perdure._storage.postgres.each import FEW, merged
from perdure._storage.tables import Batch

_Statement = tuple[str, Sequence[Any]]

_TEXTS, _BLOBS = "(SELECT ?::text[])", "(SELECT ?::bytea[])"
_HELD = f"FROM perdure_threads WHERE {HELD.format('name', 'holder::bigint')} /* FOR UPDATE */"
_TYPES = (TEXT, TEXT, TEXT, TEXT, TEXT, TEXT, BYTEA, TEXT, TEXT)  # of PUT_CHECKPOINT's arguments
_PUT_ALL = PUT_CHECKPOINTS.format(
    "SELECT key, ns, long_ns, id, parent, base, source, body "
    f"FROM unnest({', '.join(_TEXTS if kind == TEXT else _BLOBS for kind in _TYPES)}) "
    "AS given (ns, long_ns, id, parent, base, source, body, name, holder), "
    f"LATERAL (SELECT key {_HELD}) AS held"
)

# The receipt locks the threads that are still their runs', and keeps which those were.
_RUNS = "array_to_string(runs, ' ')"
_ACCEPT = RECEIPT.format(
    runs=f"ARRAY(SELECT (SELECT token {_HELD}) FROM unnest({_TEXTS}, {_TEXTS}) AS t (name, holder))"
)
RECALL = f"SELECT {_RUNS} FROM perdure_receipts WHERE book = ?"


class Combined(NamedTuple):
    statements: list[_Statement]
    receipt_at: int  # the statement that returns the accepted runs, as RECALL would


def combined(batches: Sequence[Batch], receipt: tuple[int, int]) -> Combined:
    """Each batch keeps its order: its claim, its checkpoints, and then the rest."""
    claims: list[_Statement] = []
    rest: list[_Statement] = []
    alike: dict[str, list[Sequence[Any]]] = {PUT_CHECKPOINT: [], HOLD_RUN: [], RELEASE_IDLE: []}
    for batch in batches:
        for place, (sql, arguments, _) in enumerate(statements(batch)):
            if sql in alike:
                alike[sql].append(arguments)
            else:
                (claims if place == 0 and batch.claim else rest).append((sql, arguments))
    holds, releases = ([(sql, one) for one in alike[sql]] for sql in (HOLD_RUN, RELEASE_IDLE))
    names = binary_array(TEXT, [escape(batch.thread_id) for batch in batches])
    tokens = binary_array(TEXT, [batch.run for batch in batches])
    accept = (f"{_ACCEPT} RETURNING {_RUNS}", (*receipt, names, tokens))
    first = [one[:2] for one in merged(claims)]
    last = [one[:2] for one in merged([*holds, *rest, *releases])]
    return Combined([*first, accept, *_puts(alike[PUT_CHECKPOINT]), *last], len(first))


def _puts(rows: list[Sequence[Any]]) -> list[_Statement]:
    if len(rows) <= FEW:
        return [(PUT_CHECKPOINT, row) for row in rows]
    return [(_PUT_ALL, list(map(binary_array, _TYPES, zip(*rows, strict=True))))]
