"""Tables in this process's memory."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nlargest, nsmallest
from itertools import count
from operator import attrgetter
from typing import Any

from perdure._io import forks
from perdure._model.errors import StaleRunError
from perdure._storage.live import new_token
from perdure._storage.tables import (
    Batch,
    CheckpointRef,
    Cursor,
    Listing,
    Reach,
    Row,
    SignalRow,
    TaskRow,
    ThreadRow,
    Upkeep,
    busy,
    pruned,
    recency,
    stale,
)
from perdure._storage.uninterruptible import complete

_by_id = attrgetter("id")


@dataclass
class _Thread:
    row: ThreadRow
    checkpoints: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    tasks: dict[tuple[str, str], dict[str, TaskRow]] = field(default_factory=dict)


def _updated(row: ThreadRow, batch: Batch) -> ThreadRow:
    if batch.spending is not None:
        row = row._replace(spending=batch.spending or None)
    if batch.progressed:
        row = row._replace(crashes=0)
    if batch.release is None:
        return row
    status, error, at, wake_at, asked_at, _ = batch.release
    if wake_at is not None and (row.cancelling or row.wake_at is not None):
        wake_at = None if row.cancelling else row.wake_at
    return row._replace(
        status=status, error=error, updated_at=at, wake_at=wake_at, asked_at=asked_at
    )


class MemoryTables:
    blocks = False
    where = "memory"
    database = None

    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}
        self._signals: dict[str, list[SignalRow]] = {}
        self._signal_keys: dict[str, set[str]] = {}
        self._children: dict[str, set[str]] = {}
        self._numbers = count()
        self._asked: dict[int, str] = {}  # to stop: runs, and their threads
        self._lock = threading.RLock()
        forks.register(self, "_lock")

    def thread(self, thread_id: str) -> ThreadRow | None:
        thread = self._threads.get(thread_id)
        return thread.row if thread else None

    def threads(
        self, status: Listing, after: Cursor | None, limit: int, owner: str | None = None
    ) -> list[ThreadRow]:
        rows = [r for r in self._all() if r.status == status and owner in (None, r.owner)]
        rows = [row for row in rows if not after or recency(row) < after]
        return nlargest(limit, rows, key=recency)

    def thread_ids(self) -> list[str]:
        return [row.thread_id for row in self._all()]

    def due(self, graph: str, now: float, limit: int) -> list[ThreadRow]:
        idle = [row for row in self._all() if row.graph == graph and row.status != "running"]
        ready = [row for row in idle if row.wake_at is not None and row.wake_at <= now]
        return nsmallest(limit, ready, key=attrgetter("wake_at"))

    def owned(self, owner: str) -> list[ThreadRow]:
        theirs = (row for row in self._all() if row.owner == owner)
        return sorted(theirs, key=attrgetter("created_at", "thread_id"))

    def children(self, thread_id: str, after: str, limit: int, open: bool) -> list[ThreadRow]:
        with self._lock:
            rows = filter(None, map(self.thread, sorted(self._children.get(thread_id, ()))))
            later = (row for row in rows if row.thread_id > after and row.parent == thread_id)
            return [row for row in later if not open or row.status in ("running", "paused")][:limit]

    def _all(self) -> list[ThreadRow]:
        with self._lock:
            return [thread.row for thread in self._threads.values()]

    def namespaces(self, thread_id: str) -> list[str]:
        thread = self._threads.get(thread_id)
        return [ns for ns, rows in list(thread.checkpoints.items()) if rows] if thread else []

    def _rows(self, thread_id: str, ns: str) -> list[Row]:
        thread = self._threads.get(thread_id)
        return thread.checkpoints.get(ns, []) if thread else []

    def newest(self, thread_id: str, ns: str, before: str | None, limit: int) -> list[Row]:
        with self._lock:
            rows = self._rows(thread_id, ns)
            end = len(rows) if before is None else bisect_left(rows, before, key=_by_id)
            return rows[max(end - limit, 0) : end][::-1]

    def span(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        with self._lock:
            rows = self._rows(thread_id, ns)
            return rows[bisect_left(rows, first, key=_by_id) : bisect_right(rows, last, key=_by_id)]

    def successor(self, thread_id: str, ns: str, id: str) -> Row | None:
        with self._lock:
            rows = self._rows(thread_id, ns)
            later = (rows[n] for n in range(bisect_right(rows, id, key=_by_id), len(rows)))
            return next((row for row in later if row.parent == id and row.source == "loop"), None)

    def later_successors(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        with self._lock:
            rows = self._rows(thread_id, ns)
            later = rows[bisect_right(rows, last, key=_by_id) :]
        return [r for r in later if r.parent and first <= r.parent <= last and r.source == "loop"]

    def tasks(self, thread_id: str, ns: str, first: str, last: str) -> list[TaskRow]:
        with self._lock:
            thread = self._threads.get(thread_id)
            return [
                row
                for (at_ns, at_id), rows in (thread.tasks.items() if thread else ())
                if at_ns == ns and first <= at_id <= last
                for row in rows.values()
            ]

    def write(self, batch: Batch) -> None:
        with self._lock:
            if batch.needs:
                self._check_needs(batch)
            if batch.claim is None:
                self._held(batch.thread_id, batch.run)
            else:
                row = self.thread(batch.thread_id)
                if (row.run if row else None) not in (batch.claim.after, batch.run):
                    raise busy(batch.thread_id)
                is_anothers = row is not None and row.status == "running" and row.run != batch.run
                if row and is_anothers and row.cancelling and not batch.stops:
                    raise busy(batch.thread_id)
            complete(self._apply, batch, batch.queued and self._numbered(batch.queued))

    def _apply(self, batch: Batch, signals: list[SignalRow]) -> None:
        if batch.claim is not None:
            self._claim(batch)
        thread = self._threads[batch.thread_id]
        for row in batch.checkpoints:
            rows = thread.checkpoints[row.ns]
            if not rows or rows[-1].id < row.id:
                rows.append(row)
            else:
                at = bisect_left(rows, row.id, key=_by_id)
                rows[at : at + (rows[at].id == row.id)] = [row]
        for task in batch.tasks:
            thread.tasks.setdefault((task.ns, task.checkpoint), {})[task.key] = task
        if not batch.only_adds:
            self._remove(thread, batch)
            self._queue(batch.thread_id, signals)
            thread.row = _updated(thread.row, batch)

    def _check_needs(self, batch: Batch) -> None:
        """Losing the thread is the first thing to report, and is left to the caller."""
        row, coming = self.thread(batch.thread_id), {row[:2] for row in batch.checkpoints}
        if row is not None and row.run == (batch.claim.after if batch.claim else batch.run):
            for ns, id in set(batch.needs) - coming:
                if not self.span(batch.thread_id, ns, id, id):
                    raise pruned(batch.thread_id)

    def outline(self, thread_id: str) -> list[CheckpointRef]:
        with self._lock:
            spaces = sorted(self.namespaces(thread_id))
            return [
                CheckpointRef(*r[:4], len(r.body))
                for ns in spaces
                for r in self._rows(thread_id, ns)
            ]

    def upkeep(self, change: Upkeep) -> None:
        with self._lock:
            complete(self._keep_up, change, None if change.run is None else self._as_read(change))

    def _keep_up(self, change: Upkeep, thread: _Thread | None) -> None:
        if thread is not None:
            fields: dict[str, Any] = {name: new for name, (_, new) in change.fields.items()}
            thread.row = thread.row._replace(**fields)
            for _, row in change.checkpoints:
                rows = thread.checkpoints[row.ns]
                at = bisect_left(rows, row.id, key=_by_id)
                rows[at : bisect_right(rows, row.id, key=_by_id)] = [row]
            for prior, task in change.tasks:
                step = thread.tasks.setdefault(task[:2], {})
                step[task.key] = task if prior else step.get(task.key, task)
            self._remove(thread, Batch(change.thread_id, thread.row.run, removed=change.removed))
        if queue := self._signals.get(change.thread_id):
            fresh = {signal.number: signal for signal in change.signals}
            queue[:] = [fresh.get(signal.number, signal) for signal in queue]

    def _as_read(self, change: Upkeep) -> _Thread:
        name, thread = change.thread_id, self._threads.get(change.thread_id)
        if not (
            thread is not None
            and thread.row.run == change.run
            and all(getattr(thread.row, key) == was for key, (was, _) in change.fields.items())
            and all(self.span(name, r.ns, r.id, r.id) == [r] for r, _ in change.checkpoints)
            and all(t in thread.tasks.get(t[:2], {}).values() for t, _ in change.tasks if t)
            and all(self.span(name, ns, id, id) for ns, id in change.removed)
        ):
            raise busy(name)
        return thread

    def signalled(self) -> list[str]:
        with self._lock:
            return [thread_id for thread_id, queue in self._signals.items() if queue]

    def _remove(self, thread: _Thread, batch: Batch) -> None:
        for step in (*batch.closed, *batch.removed):
            thread.tasks.pop(step, None)
        removed = set(batch.removed)
        for ns in {ns for ns, _ in removed}:
            thread.checkpoints[ns] = [r for r in thread.checkpoints[ns] if r[:2] not in removed]
            if not thread.checkpoints[ns]:
                del thread.checkpoints[ns]
        if batch.taken:
            queue = self._signals.get(batch.thread_id, [])
            queue[:] = [signal for signal in queue if signal.number not in batch.taken]

    def _claim(self, batch: Batch) -> None:
        claim, thread = batch.claim, self._threads.get(batch.thread_id)
        assert claim is not None
        row = ThreadRow(
            batch.thread_id,
            batch.run,
            "running",
            claim.graph,
            created_at=thread.row.created_at if thread else claim.at,
            updated_at=claim.at,
            context=claim.context,
            error=None,
            owner=claim.owner,
            settings=claim.settings,
            spending=thread.row.spending if thread else None,
            crashes=claim.crashes,
            cancelling=thread is not None and thread.row.run == batch.run and thread.row.cancelling,
            parent=thread.row.parent if thread else claim.parent,
        )
        if row.parent is not None:
            self._children.setdefault(row.parent, set()).add(row.thread_id)
        self._threads.setdefault(batch.thread_id, _Thread(row)).row = row

    def _held(self, thread_id: str, run: int) -> _Thread:
        thread = self._threads.get(thread_id)
        if thread is None or thread.row.run != run or thread.row.status != "running":
            raise stale(thread_id)
        return thread

    def delete(self, thread_id: str, after: int | None, reach: Reach = "all") -> None:
        with self._lock:
            thread = self._threads.get(thread_id)
            if thread is not None and thread.row.run != after:
                raise busy(thread_id)
            complete(self._delete, thread_id)

    def _delete(self, thread_id: str) -> None:
        self._threads.pop(thread_id, None)
        for by_thread in (self._signals, self._signal_keys, self._children):
            by_thread.pop(thread_id, None)

    def erase_deleted(self, at_any_cost: bool = False) -> None:
        """Nothing is left of them."""

    def send(self, thread_id: str, name: str, body: bytes, digest: str | None = None) -> None:
        with self._lock:
            if digest not in self._signal_keys.get(thread_id, ()):
                complete(self._send, thread_id, self._numbered([(name, body)]), digest)

    def _send(self, thread_id: str, signals: list[SignalRow], digest: str | None) -> None:
        if digest is not None:
            self._signal_keys.setdefault(thread_id, set()).add(digest)
        self._queue(thread_id, signals)
        thread = self._threads.get(thread_id)
        if thread and (thread.row.status == "running" or thread.row.wake_at is not None):
            thread.row = thread.row._replace(wake_at=0.0)

    def _numbered(self, signals: list[tuple[str, bytes]]) -> list[SignalRow]:
        return [SignalRow(next(self._numbers), name, body) for name, body in signals]

    def _queue(self, thread_id: str, signals: list[SignalRow]) -> None:
        if signals and (queue := self._signals.setdefault(thread_id, []))[-1:] != signals[-1:]:
            queue += signals

    def signals(self, thread_id: str, name: str | None, limit: int) -> list[SignalRow]:
        with self._lock:
            return [s for s in self._signals.get(thread_id, ()) if name in (None, s.name)][:limit]

    def cancel(self, thread_id: str, run: int) -> bool:
        with self._lock, suppress(StaleRunError):
            thread = self._held(thread_id, run)
            self._asked[run] = thread_id
            thread.row = thread.row._replace(cancelling=True)
            return True
        return False

    def cancelling(self) -> list[int]:
        with self._lock:
            rows = filter(None, map(self.thread, self._asked.values()))
            self._asked = {
                r.run: r.thread_id for r in rows if r.cancelling and r.status == "running"
            }
            return list(self._asked)

    def new_run(self) -> int:
        return new_token()

    def hold(self, run: int) -> None:
        """No other process sees these tables."""

    def drop(self, run: int) -> None:
        """No other process sees these tables."""

    def released(self, run: int) -> None:
        """No other process sees these tables."""

    def alive(self, run: int) -> bool:
        return False

    def close(self) -> None:
        """There is nothing to release, and the threads stay readable."""
