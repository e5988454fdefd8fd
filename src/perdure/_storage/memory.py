"""Tables in this process's memory."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter

from perdure._storage.tables import Batch, Row, TaskRow, ThreadRow, busy, stale

_by_id = attrgetter("id")


@dataclass
class _Thread:
    row: ThreadRow
    checkpoints: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    tasks: dict[tuple[str, str], dict[str, TaskRow]] = field(default_factory=dict)


def _recency(row: ThreadRow) -> tuple[float, str]:
    return row.updated_at, row.thread_id


class MemoryTables:
    blocks = False
    where = "memory"

    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}
        self._lock = threading.RLock()

    def thread(self, thread_id: str) -> ThreadRow | None:
        thread = self._threads.get(thread_id)
        return thread.row if thread else None

    def threads(self, after: ThreadRow | None, limit: int) -> list[ThreadRow]:
        with self._lock:
            rows = [thread.row for thread in self._threads.values()]
        older = [row for row in rows if after is None or _recency(row) < _recency(after)]
        return sorted(older, key=_recency, reverse=True)[:limit]

    def namespaces(self, thread_id: str) -> list[str]:
        thread = self._threads.get(thread_id)
        return list(thread.checkpoints) if thread else []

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
            if batch.claim is not None:
                self._claim(batch)
            thread = self._held(batch.thread_id, batch.run)
            for row in batch.checkpoints:
                rows = thread.checkpoints[row.ns]
                if not rows or rows[-1].id < row.id:
                    rows.append(row)
                else:
                    at = bisect_left(rows, row.id, key=_by_id)
                    rows[at : at + (rows[at].id == row.id)] = [row]
            for task in batch.tasks:
                thread.tasks.setdefault((task.ns, task.checkpoint), {})[task.key] = task
            for step in batch.closed:
                thread.tasks.pop(step, None)
            if batch.release is not None:
                status, error, at_time = batch.release
                thread.row = thread.row._replace(status=status, error=error, updated_at=at_time)

    def _claim(self, batch: Batch) -> None:
        assert batch.claim is not None
        after, graph, context, at = batch.claim
        thread = self._threads.get(batch.thread_id)
        if (thread.row.run if thread else None) != after:
            raise busy(batch.thread_id)
        created = thread.row.created_at if thread else at
        row = ThreadRow(batch.thread_id, batch.run, "running", graph, created, at, context, None)
        self._threads.setdefault(batch.thread_id, _Thread(row)).row = row

    def _held(self, thread_id: str, run: int) -> _Thread:
        thread = self._threads.get(thread_id)
        if thread is None or thread.row.run != run or thread.row.status != "running":
            raise stale(thread_id)
        return thread

    def delete(self, thread_id: str, run: int) -> None:
        with self._lock:
            self._held(thread_id, run)
            del self._threads[thread_id]

    def hold(self, run: int) -> None:
        """No other process sees these tables."""

    def drop(self, run: int) -> None:
        """No other process sees these tables."""

    def alive(self, run: int) -> bool:
        return False

    def close(self) -> None:
        """There is nothing to release, and the threads stay readable."""
