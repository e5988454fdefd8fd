"""Queries over all the items under a prefix, which are one range of the index on namespace and age.

Each comes in two forms with the same result. The plain one reads the whole range. The other leaps
from one namespace to the next, and a leap costs as much as reading about 80 entries. So the
plain form samples the range first, and returns nothing if its namespaces are crowded.
"""

from __future__ import annotations

from typing import Any

Query = tuple[str, tuple[Any, ...]]

LIVE = "(expires_at IS NULL OR expires_at > ?)"
NEWEST_FIRST = "ORDER BY updated_at DESC, id DESC"

_SAMPLE, _FEW = 1024, 12  # entries, and the namespaces that they are in if those are crowded
_ALL = 2**62


class Range:
    """The items that live `at` some time, and whose namespace's text begins with `start`."""

    def __init__(self, start: str, at: int) -> None:
        self._at = at
        # A namespace's text ends in ".", which "/" follows.
        end = start[:-1] + "/"
        self._end: Query = (f"ns < ? AND {LIVE}", (end, at)) if start else (LIVE, (at,))
        self.spaces: Query = ("ns >= ? AND ns < ?", (start, end)) if start else ("true", ())
        self.where, self.arguments = f"ns >= ? AND {self._end[0]}", (start, *self._end[1])

    def namespaces(self) -> tuple[Query, Query]:
        leaps, arguments = self._leaps()
        return (
            self._unless_crowded("DISTINCT ns", "", _ALL),
            (f"{leaps} SELECT space FROM spaces WHERE space IS NOT NULL", arguments),
        )

    def newest(self, count: int, join: str) -> tuple[Query, Query]:
        """The ids of so many items. `join` is the dialect's way to run `{}` for each namespace."""
        leaps, arguments = self._leaps()
        first = f"{NEWEST_FIRST} LIMIT ?"
        own = join.format(f"FROM perdure_items WHERE ns = space AND {LIVE} {first}")
        return (
            self._unless_crowded("id", NEWEST_FIRST, count),
            (f"{leaps} SELECT id FROM spaces {own} {first}", (*arguments, self._at, count, count)),
        )

    def _unless_crowded(self, columns: str, order: str, limit: int) -> Query:
        rows = f"FROM perdure_items WHERE {self.where}"
        return (
            f"SELECT {columns} {rows} {order} LIMIT (SELECT CASE WHEN count(*) = {_SAMPLE} "
            f"AND count(DISTINCT ns) <= {_FEW} THEN 0 ELSE CAST(? AS BIGINT) END "
            f"FROM (SELECT ns {rows} ORDER BY ns LIMIT {_SAMPLE}) AS sample)",
            (*self.arguments, limit, *self.arguments),
        )

    def _leaps(self) -> Query:
        """Makes the table `spaces`, with each namespace and then a NULL."""
        first = "(SELECT ns FROM perdure_items WHERE {} ORDER BY ns LIMIT 1)"
        following = first.format(f"ns > space AND {self._end[0]}")
        return (
            f"WITH RECURSIVE spaces (space) AS (SELECT {first.format(self.where)} "
            f"UNION ALL SELECT {following} FROM spaces WHERE space IS NOT NULL)",
            (*self.arguments, *self._end[1]),
        )
