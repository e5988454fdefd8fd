"""How all the threads of a database stand, in numbers."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from perdure._core.status import InQueue, ThreadStatus, status_of
from perdure._io.driver import now
from perdure._storage.log import RowLog
from perdure._threads import listing

_BY_STATUS = (
    "SELECT status, CASE WHEN queued_for <= ? THEN 'due' WHEN queued_for > 0 THEN 'later' END, "
    "start_error IS NOT NULL, wake_at IS NOT NULL, count(*) FROM perdure_threads "
    "WHERE status <> 'running' AND NOT (temporary = 1 AND queued_for IS NULL) GROUP BY 1, 2, 3, 4"
)
_OLDEST = (
    "SELECT min(CASE WHEN wake_at <= ? THEN CASE WHEN wake_at > updated_at THEN wake_at ELSE "
    "updated_at END END), min(CASE WHEN status = 'paused' THEN asked_at END) FROM perdure_threads "
    "WHERE status IN ('paused', 'stopped', 'error')"
)
_OLDEST_RUN = (
    "SELECT min(CASE WHEN due_at = 0 THEN updated_at ELSE due_at END) FROM perdure_runs "
    "WHERE status IN ('pending', 'running') AND status = 'pending' AND due_at <= ?"
)


class Census(NamedTuple):
    """Each age is in seconds, of the oldest of its kind, and 0 if there is none."""

    threads: dict[ThreadStatus, int]
    queued_run_age: float
    overdue_thread_age: float
    open_question_age: float


def census(log: RowLog) -> Census:
    """It reads every thread's row, and blocks."""
    at, counts = now(), Counter[ThreadStatus](dict.fromkeys(listing.STATUSES, 0))
    in_queue: InQueue | None
    for stored, in_queue, failed_to_start, wakes, count in log.rows.query(_BY_STATUS, at):
        counts[status_of(stored, in_queue, bool(failed_to_start), bool(wakes))] += count
    counts.update(listing.status_of(log, log.info(row)) for row in log.listed(["running"]))
    [[queued]] = log.queue.rows.query(_OLDEST_RUN, at) if log.awaits_queue() else [[None]]
    [[overdue, asked]] = log.rows.query(_OLDEST, at)
    ages = (0.0 if since is None else max(at - since, 0.0) for since in (queued, overdue, asked))
    return Census(dict(counts), *ages)
