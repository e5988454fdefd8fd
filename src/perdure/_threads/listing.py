"""Threads with their status, one at a time or the most recently updated first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from perdure._core import status
from perdure._core.status import InQueue, ThreadStatus
from perdure._io.driver import now
from perdure._model.records import ThreadInfo
from perdure._storage.log import RowLog
from perdure._storage.queue.ending import is_held
from perdure._storage.tables import Cursor, Listing

# Where the threads of each status are found.
_LISTINGS: dict[ThreadStatus, tuple[Listing, ...]] = {
    "new": ("new",),
    "queued": ("queue", "error"),
    "running": ("queue", "running"),
    "paused": ("paused", "stopped"),
    "done": ("done",),
    "error": ("queue", "error"),
    "crashed": ("running",),
}
STATUSES = tuple(_LISTINGS)


def status_of(log: RowLog, info: ThreadInfo) -> ThreadStatus:
    in_queue: InQueue | None = None
    if info.queued_for is not None:
        in_queue = "due" if info.queued_for <= now() else "later"
        if in_queue == "due" and info.status != "running":
            head = log.queue.head(info.thread_id)
            if head is None and (fresh := log.thread(info.thread_id)) and fresh != info:
                return status_of(log, fresh)  # the run has ended since `info` was read
            in_queue = "held" if head and is_held(log, head) else in_queue
    return status.status_of(info.status, in_queue, info.failed_to_start, info.wake_at is not None)


def is_spent(info: ThreadInfo) -> bool:
    """A thread that was made for one run stays a while for that run's output, and is hidden."""
    return info.temporary and info.status == "new" and info.queued_for is None


def listed(
    log: RowLog,
    statuses: Iterable[ThreadStatus] = STATUSES,
    after: Cursor | None = None,
    owner: str | None = None,
) -> Iterator[ThreadInfo]:
    """Fetched a page at a time."""
    wanted = set(statuses)
    rows = log.listed({listing for one in wanted for listing in _LISTINGS[one]}, after, owner)
    infos = (info for info in map(log.info, rows) if not is_spent(info))
    return (
        info for info in infos if len(wanted) == len(STATUSES) or status_of(log, info) in wanted
    )


def cursor_in(text: str | None) -> Cursor | None:
    """Reads a time and a thread's id, with a space between them."""
    if text is None:
        return None
    moment, _, thread_id = str(text).partition(" ")
    with suppress(ValueError):
        if math.isfinite(float(moment)):
            return float(moment), thread_id
    raise ValueError(f"after must be a thread from `list`, or its cursor, not {text!r:.100}.")
