"""The recent events of runs, as the engine streams them, stored a chunk at a time.

Each has a number in its run and one in its thread. A run that a worker wakes or recovers without a
queued run has events too. It lets its thread go before the last of them are stored, and so leaves a
mark there that keeps followers waiting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perdure._io.driver import now
from perdure._storage.batches import EACH, HELD
from perdure._storage.migrations.records import upgraded_event
from perdure._storage.rows import Rows, Statement, in_lists
from perdure._storage.schema import AT_WORK, UNFINISHED
from perdure._storage.sql import OPEN

KEEP_EVENTS = 600.0  # seconds after a run's end
_OWED_FOR = 10.0  # seconds after which a worker that owes events counts as dead
GAP = "gap"  # the mode of an event that stands for those that are no longer kept

COUNT_EVENTS = (
    "events = coalesce((SELECT max(upto) FROM perdure_events e WHERE "
    "e.thread_id = perdure_threads.thread_id AND upto > perdure_threads.events), events)"
)
_APPEND = (
    "INSERT INTO perdure_events SELECT ?, ?, ?, thread_id, events + ?, ? FROM perdure_threads "
    f"{EACH} WHERE {{}} ON CONFLICT DO NOTHING"
)
_APPEND_ALONE = _APPEND.format("thread_id = ?")
_APPEND_OF_HOLDER = _APPEND.format(HELD.format("?", "?"))
_APPEND_OF_QUEUED = _APPEND.format(
    "thread_id = ? AND EXISTS "
    f"(SELECT 1 FROM perdure_runs WHERE run_id = ? AND attempts = ? AND {AT_WORK})"
)
_PAID = "UPDATE perdure_threads SET events_owed_since = NULL WHERE thread_id = ? AND token = ?"
_OF_OPEN_RUNS = (
    "SELECT run_id, (SELECT coalesce(max(last), 0) FROM perdure_events WHERE run_id = r.run_id) "
    f"FROM perdure_runs r WHERE run_id IN ({{}}) AND {UNFINISHED}"
)
_OF_OPEN_THREADS = (
    "SELECT thread_id, events FROM perdure_threads t WHERE (events_owed_since > ? "
    "OR status = 'running' OR coalesce(queued_for, wake_at, asked_at) IS NOT NULL "
    f"OR EXISTS (SELECT 1 FROM perdure_threads c WHERE c.parent = t.thread_id AND {OPEN})) "
    "AND thread_id IN ({})"
)
_PAGE = 8  # chunks


class Event(NamedTuple):
    id: int  # from 1
    mode: str
    data: bytes  # JSON
    ns: Sequence[str] = ()
    run_id: str = ""  # given where `id` counts in the thread


class Chunk(NamedTuple):
    run_id: str
    thread_id: str
    attempt: int | None  # of its queued run, if it has one
    events: Sequence[Event]  # none, for a listener, if the run has ended
    closes: int | None = None  # the token of a run that is not queued, if these are its last
    holder: int | None = None  # the token that must still hold the thread, if they tell of a write


class Events:
    """They are read by run."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        # Spares this process's followers the wait for a poll. Any thread may call them.
        self.listeners: list[Callable[[Sequence[Chunk]], None]] = []

    def appending(self, chunks: Sequence[Chunk]) -> list[Statement]:
        """One for each, to run before `COUNT_EVENTS` while the threads are locked."""
        added: Counter[str] = Counter()
        statements: list[Statement] = []
        for run_id, thread_id, attempt, events, _, holder in chunks:
            added[thread_id] += len(events)
            body = self.rows.pack([(e.id, e.mode, e.data.decode(), e.ns) for e in events])
            row = (run_id, events[-1].id, body, added[thread_id])
            if holder is not None:
                statements.append((_APPEND_OF_HOLDER, *row, None, thread_id, holder))
            elif attempt is None:
                statements.append((_APPEND_ALONE, *row, now() + KEEP_EVENTS, thread_id))
            else:
                statements.append((_APPEND_OF_QUEUED, *row, None, thread_id, run_id, attempt))
        return statements

    def closing(self, chunks: Sequence[Chunk]) -> list[Statement]:
        return [(_PAID, one.thread_id, one.closes) for one in chunks if one.closes is not None]

    def tell(self, chunks: Sequence[Chunk]) -> None:
        for listener in list(self.listeners):
            listener(chunks)

    def tell_ended(self, run_id: str) -> None:
        self.tell([end_of(run_id)])

    def after(self, run_id: str, id: int) -> list[Event]:
        """Some of the next events, if there are any."""
        sql = "SELECT body FROM perdure_events WHERE run_id = ? AND last > ? ORDER BY last LIMIT ?"
        found = self.rows.query(sql, run_id, id, _PAGE)
        return [event for (body,) in found for event in self._unpacked(body) if event.id > id]

    def _unpacked(self, body: bytes) -> list[Event]:
        stored = map(upgraded_event, self.rows.unpack(body))
        return [Event(n, mode, data.encode(), ns) for n, mode, data, ns in stored]

    def progress(self, run_ids: Sequence[str]) -> dict[str, int]:
        """The id of the last event of each of these that is not over."""
        return self._last_ids(in_lists(_OF_OPEN_RUNS, run_ids))

    def _last_ids(self, queries: Sequence[Statement]) -> dict[str, int]:
        return {id: last for query in queries for id, last in self.rows.query(*query)}

    def forget_old(self) -> None:
        """Those that have no queued run."""
        old = "FROM perdure_events WHERE forget_at <= ?"
        if self.rows.query(f"SELECT 1 {old} LIMIT 1", now()):
            self.rows.execute(f"DELETE {old}", now())


class ThreadEvents(Events):
    """The same, read by thread. One is over when it has no work ahead and no open question."""

    def after(self, thread_id: str, id: int) -> list[Event]:
        count = self.rows.query("SELECT events FROM perdure_threads WHERE thread_id = ?", thread_id)
        sql = "SELECT run_id, upto, body FROM perdure_events WHERE thread_id = ? AND upto > ?"
        found: list[Event] = []
        for run_id, upto, body in self.rows.query(
            f"{sql} ORDER BY upto LIMIT ?", thread_id, id, _PAGE
        ):
            chunk = self._unpacked(body)
            first, known = upto - len(chunk) + 1, found[-1].id if found else id
            found += [gap(first - 1)] * (first > known + 1)
            numbered = (one._replace(id=n, run_id=run_id) for n, one in enumerate(chunk, first))
            found += (event for event in numbered if event.id > id)
        return found or [gap(last) for (last,) in count if last > id]

    def progress(self, thread_ids: Sequence[str]) -> dict[str, int]:
        return self._last_ids(in_lists(_OF_OPEN_THREADS, thread_ids, now() - _OWED_FOR))


def gap(upto: int) -> Event:
    return Event(upto, GAP, b"null")


def end_of(run_id: str) -> Chunk:
    return Chunk(run_id, "", 0, ())
