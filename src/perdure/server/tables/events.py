"""The recent events of runs, stored a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from perdure._storage.served import OPEN
from perdure.server.tables.base import Sql, marks, padded
from perdure.server.tables.runs import HELD, Run

_APPEND = (
    "INSERT INTO perdure_events SELECT run_id, ?, ? FROM perdure_runs "
    f"WHERE {HELD} /* FOR UPDATE */"
)
_LAST = "coalesce((SELECT max(last) FROM perdure_events e WHERE e.run_id = r.run_id), 0)"
_PAGE, _AT_ONCE = 8, 512


class Event(NamedTuple):
    id: int  # from 1, in each run
    name: str
    data: bytes  # JSON


class Events:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql

    def append(self, chunks: Sequence[tuple[Run, Sequence[Event]]]) -> list[bool]:
        """All in one commit. A chunk is dropped if its worker no longer holds the run."""
        rows = [
            (events[-1].id, self._pack(events), run.run_id, run.attempts) for run, events in chunks
        ]

        def work(execute: Callable[..., int]) -> list[bool]:
            return [bool(execute(_APPEND, *row)) for row in rows]

        return self._sql.atomically(work)

    def _pack(self, events: Sequence[Event]) -> bytes:
        return self._sql.pack([(id, name, data.decode()) for id, name, data in events])

    def after(self, run_id: str, id: int) -> list[Event]:
        """Some of the next events, if there are any."""
        sql = "SELECT body FROM perdure_events WHERE run_id = ? AND last > ? ORDER BY last LIMIT ?"
        chunks = (self._sql.unpack(body) for (body,) in self._sql.query(sql, run_id, id, _PAGE))
        return [Event(n, name, data.encode()) for c in chunks for n, name, data in c if n > id]

    def progress(self, run_ids: Sequence[str]) -> dict[str, int]:
        """The id of the last event of each of these runs that is not over."""
        found: dict[str, int] = {}
        for start in range(0, len(run_ids), _AT_ONCE):
            some = padded(run_ids[start : start + _AT_ONCE])
            sql = f"SELECT run_id, {_LAST} FROM perdure_runs r WHERE run_id IN ({marks(len(some))})"
            found.update(self._sql.query(f"{sql} AND {OPEN}", *some))
        return found
