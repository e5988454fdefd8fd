"""The statements of a transaction that writes several batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from perdure._storage.batches import (
    HELD,
    HOLD_RUN,
    PUT_CHECKPOINT,
    RELEASE_IDLE,
    statements,
)
from perdure._storage.escaping import escape
from perdure._storage.postgres.arrays import binary_array
from perdure._storage.postgres.database import RECEIPT
from perdure._storage.postgres.each import merged
from perdure._storage.tables import Batch

_Statement = tuple[str, Sequence[Any]]

# The receipt locks the threads that are still their runs', and keeps which those were. Its arrays
# are given through subqueries, since a planner that saw their length would plan anew each time.
_RUNS = "array_to_string(runs, ' ')"
_ACCEPT = RECEIPT.format(
    runs=f"ARRAY(SELECT (SELECT token FROM perdure_threads WHERE {HELD.format('name', 'holder')} "
    "/* FOR UPDATE */) FROM unnest((SELECT ?::text[]), (SELECT ?::bigint[])) AS t (name, holder))"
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
    puts, holds, releases = ([(sql, one) for one in each] for sql, each in alike.items())
    names = binary_array(str, [escape(batch.thread_id) for batch in batches])
    tokens = binary_array(int, [batch.run for batch in batches])
    accept = (f"{_ACCEPT} RETURNING {_RUNS}", (*receipt, names, tokens))
    first = [one[:2] for one in merged(claims)]
    last = [one[:2] for one in merged([*puts, *holds, *rest, *releases])]
    return Combined([*first, accept, *last], len(first))
