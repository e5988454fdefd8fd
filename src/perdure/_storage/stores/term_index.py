"""Finds the items that have a term, where those are few. `terms` has what a term is.

Reading a whole range of the index on namespace and age is quicker than looking up many items.
"""

from __future__ import annotations

from perdure._storage.rows import marks, padded
from perdure._storage.sql import Database
from perdure._storage.stores.ranges import Query, Range
from perdure._storage.stores.terms import MOST, WIDTH

_FEW = 500  # items
_TRIED = 8  # groups of a filter
_STARTS = ", ".join(f"({n * WIDTH + 1})" for n in range(MOST))

# It takes a test of `perdure_items`.
ADD = (
    f"INSERT INTO perdure_terms SELECT id, substr(terms, column1, {WIDTH}), ns "
    f"FROM perdure_items CROSS JOIN (VALUES {_STARTS}) AS starts "
    "WHERE {} AND column1 < length(terms) ON CONFLICT DO NOTHING"
)


def few_candidates(database: Database, under: Range, groups: list[list[str]]) -> Query | None:
    """Selects the ids in `under` that the rarest group lets through, if it is rare."""
    choices = [_candidates(under, group) for group in groups[:_TRIED]]
    counted = (f"(SELECT count(*) FROM ({sql} LIMIT {_FEW}) AS found)" for sql, _ in choices)
    arguments = [argument for _, some in choices for argument in some]
    [counts] = database.query(f"SELECT {', '.join(counted)}", arguments)
    return choices[counts.index(min(counts))] if min(counts) < _FEW else None


def _candidates(under: Range, group: list[str]) -> Query:
    (within, bounds), terms = under.spaces, padded(group)
    return (
        f"SELECT item FROM perdure_terms WHERE term IN ({marks(len(terms))}) AND {within} "
        f"UNION ALL SELECT id FROM perdure_items WHERE terms IS NULL AND {within}",
        (*terms, *bounds, *bounds),
    )
