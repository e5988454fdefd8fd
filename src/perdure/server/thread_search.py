"""Finds, sorts and counts threads in SQL, by the status words of LangGraph's API."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure._core.status import ThreadStatus, status_of
from perdure._io.driver import now
from perdure._model.labels import Labels
from perdure._storage.catalog import ThreadEntry
from perdure._storage.queue.runs import Queue
from perdure._storage.rows import marks, padded
from perdure._storage.schema import AWAITS_QUEUE

_RENAMED: dict[ThreadStatus, str] = {
    **dict.fromkeys(("queued", "running", "crashed"), "busy"),
    "paused": "interrupted",
    "error": "error",
}
# `api_status`, for the database.
_STATUS = (
    "CASE WHEN status = 'running' OR queued_for <= ? THEN 'busy' "
    "WHEN start_error IS NOT NULL THEN 'error' "
    "WHEN status = 'error' THEN CASE WHEN wake_at IS NULL THEN 'error' ELSE 'busy' END "
    "WHEN status IN ('paused', 'stopped') THEN 'interrupted' ELSE 'idle' END"
)
# Where an index finds all the threads of a status, among few others.
_AMONG = (
    "key IN (SELECT key FROM perdure_threads WHERE status IN ({}) "
    f"UNION ALL SELECT key FROM perdure_threads WHERE {AWAITS_QUEUE})"
)
_FOUND_BY = {
    "busy": _AMONG.format("'running', 'error'"),
    "error": _AMONG.format("'error'"),
    "interrupted": "status IN ('paused', 'stopped')",
}
_SORTED_BY = {
    "thread_id": "thread_id",
    "status": _STATUS,
    "created_at": "created_at",
    "updated_at": "CASE WHEN touched_at > updated_at THEN touched_at ELSE updated_at END",
    "state_updated_at": "updated_at",
}
_LABELLED = (
    "thread_id IN (SELECT thread_id FROM perdure_labels WHERE label IN ({}) "
    "GROUP BY thread_id HAVING count(*) = ?)"
)


def api_status(thread: ThreadEntry) -> str:
    """A run that is put off leaves its thread idle here, since other runs may pass it."""
    in_queue: Any = "due" if thread.is_busy else None
    status = status_of(thread.status, in_queue, thread.failed_to_start, thread.wake_at is not None)
    return _RENAMED.get(status, "idle")


@dataclass(frozen=True)
class Search:
    labels: Labels = frozenset()
    owners: Sequence[str] = ()  # each of them, so two different ones match nothing
    ids: Sequence[str] | None = None
    status: str | None = None
    graphs: Sequence[str] | None = None  # ids and labels

    def find(
        self, queue: Queue, sort_by: str, descending: bool, limit: int, offset: int
    ) -> list[ThreadEntry]:
        where, arguments = self._where()
        way = "DESC" if descending else "ASC"  # for both, so that an index has the order
        order = f"{_SORTED_BY[sort_by]} {way}, thread_id {way}"
        arguments += [now()] * (sort_by == "status")
        return queue.catalog.select(
            f"{where} ORDER BY {order} LIMIT ? OFFSET ?", *arguments, limit, offset
        )

    def count(self, queue: Queue) -> int:
        where, arguments = self._where()
        [(count,)] = queue.rows.query(f"SELECT count(*) FROM perdure_threads {where}", *arguments)
        return int(count)

    def _where(self) -> tuple[str, list[Any]]:
        tests: list[tuple[str, Sequence[Any]]] = [("temporary = 0", ())]
        tests += [("owner = ?", [owner]) for owner in self.owners]
        if self.ids is not None:
            ids = padded(self.ids or [None])
            tests.append((f"thread_id IN ({marks(len(ids))})", ids))
        if self.labels:
            wanted = padded(sorted(self.labels))
            tests.append((_LABELLED.format(marks(len(wanted))), [*wanted, len(self.labels)]))
        if self.status is not None:
            among = _FOUND_BY.get(self.status, "true")
            tests.append((f"{among} AND {_STATUS} = ?", [now(), self.status]))
        if self.graphs is not None:
            among = marks(len(self.graphs))
            tests.append((f"coalesce(served_as, graph) IN ({among})", self.graphs))
        where = " AND ".join(sql for sql, _ in tests)
        return f"WHERE {where}", [value for _, values in tests for value in values]
