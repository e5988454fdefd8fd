"""The recent events of queued runs, as the engine streams them, stored a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from perdure._storage.migrations.records import upgraded_event
from perdure._storage.rows import Rows, Transaction, marks, padded
from perdure._storage.schema import UNFINISHED

_APPEND = (
    "INSERT INTO perdure_events SELECT run_id, ?, ? FROM perdure_runs WHERE run_id = ? "
    f"AND attempts = ? AND {UNFINISHED} /* FOR UPDATE */ ON CONFLICT DO NOTHING"
)
_LAST = "coalesce((SELECT max(last) FROM perdure_events e WHERE e.run_id = r.run_id), 0)"
_PAGE, _AT_ONCE = 8, 512


class Event(NamedTuple):
    id: int  # from 1, in each run
    mode: str
    data: bytes  # JSON
    ns: Sequence[str] = ()


class Chunk(NamedTuple):
    run_id: str
    attempt: int
    events: Sequence[Event]  # none, for a listener, if the run has ended


class Events:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        # Spares this process's followers the wait for a poll. Any thread may call them.
        self.listeners: list[Callable[[Sequence[Chunk]], None]] = []

    def append(self, chunks: Sequence[Chunk]) -> None:
        """All in one commit. A chunk is dropped if its worker no longer holds the run."""
        rows = [(one.events[-1].id, self._pack(one.events), *one[:2]) for one in chunks]

        def work(execute: Transaction) -> list[Chunk]:
            return [one for one, row in zip(chunks, rows, strict=True) if execute(_APPEND, *row)]

        self._tell(self._rows.atomically(work))

    def tell_ended(self, run_id: str) -> None:
        self._tell([Chunk(run_id, 0, ())])

    def _tell(self, chunks: Sequence[Chunk]) -> None:
        for listener in list(self.listeners):
            listener(chunks)

    def _pack(self, events: Sequence[Event]) -> bytes:
        return self._rows.pack([(id, mode, data.decode(), ns) for id, mode, data, ns in events])

    def after(self, run_id: str, id: int) -> list[Event]:
        """Some of the next events, if there are any."""
        sql = "SELECT body FROM perdure_events WHERE run_id = ? AND last > ? ORDER BY last LIMIT ?"
        chunks = (self._rows.unpack(body) for (body,) in self._rows.query(sql, run_id, id, _PAGE))
        stored = (upgraded_event(event) for chunk in chunks for event in chunk)
        return [Event(n, mode, data.encode(), ns) for n, mode, data, ns in stored if n > id]

    def progress(self, run_ids: Sequence[str]) -> dict[str, int]:
        """The id of the last event of each of these runs that is not over."""
        found: dict[str, int] = {}
        for start in range(0, len(run_ids), _AT_ONCE):
            some = padded(run_ids[start : start + _AT_ONCE])
            sql = f"SELECT run_id, {_LAST} FROM perdure_runs r WHERE run_id IN ({marks(len(some))})"
            found.update(self._rows.query(f"{sql} AND {UNFINISHED}", *some))
        return found
