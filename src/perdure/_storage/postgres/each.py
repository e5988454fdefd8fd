"""Makes one statement of many that differ only in their arguments.

Postgres prepares each of a table's indexes anew for every statement, which takes longer than
changing a row does. The shared SQL has `EACH` before the WHERE of an UPDATE or an INSERT whose
repeats do not read what the others write.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from psycopg.pq.abc import PGresult

from perdure._storage.batches import EACH
from perdure._storage.postgres.arrays import TYPES, binary_array, kind_of
from perdure._storage.postgres.connection import rows

_FEW = 2  # statements, which are quicker one by one


class Merged(NamedTuple):
    sql: str
    arguments: Sequence[Any]
    size: int = 1  # how many statements it stands for

    def counts(self, result: PGresult) -> list[int]:
        """How many rows each of those has changed. Inserts count only if all have succeeded."""
        if self.size == 1:
            return [result.command_tuples or 0]
        if not result.nfields:
            return [int(result.command_tuples == self.size)] * self.size
        counts = [0] * self.size
        for (place,) in rows(result):
            counts[place - 1] += 1
        return counts


def merged(statements: Sequence[tuple[str, Sequence[Any]]]) -> Iterator[Merged]:
    """In their order. Only neighbours are merged."""
    for sql, group in groupby(statements, itemgetter(0)):
        each = [arguments for _, arguments in group]
        if len(each) <= _FEW or EACH not in sql:
            yield from (Merged(sql, arguments) for arguments in each)
            continue
        columns = list(zip(*each, strict=True))
        kinds = tuple(map(kind_of, columns))
        arrays = [binary_array(kind, one) for kind, one in zip(kinds, columns, strict=True) if kind]
        yield Merged(_for_arrays(sql, kinds), [*arrays, len(each)], len(each))


@cache
def _for_arrays(sql: str, kinds: tuple[type | None, ...]) -> str:
    """A kind of None is an argument that is always NULL. The LIMIT is for the planner, which
    then expects one row, and looks each up as it would for a statement of its own."""
    given = {f"given_{n}": kind for n, kind in enumerate(kinds) if kind is not None}
    values = (f"given_{n}" if kind else "NULL" for n, kind in enumerate(kinds))
    arrays = ", ".join(f"?::{TYPES[kind].name}[]" for kind in given.values())
    source = (
        f"(SELECT * FROM unnest({arrays}) WITH ORDINALITY "
        f"AS given ({', '.join(given)}, given_place) LIMIT ?) AS given"
    )
    sql = re.sub(r"\?", lambda _: next(values), sql)
    if sql.startswith("INSERT"):  # which can return only what it has inserted
        return sql.replace(EACH, f", {source}")
    return sql.replace(EACH, f"FROM {source}") + " RETURNING given_place"
