"""The one word for where a thread stands. Python, the command line and Studio all show it."""

from __future__ import annotations

from typing import Literal

from perdure._model.records import Status

ThreadStatus = Literal["new", "queued", "running", "paused", "done", "error", "crashed"]
"""Where a thread stands, as `Threads`, the command line and Studio show it."""
# Of the thread's unfinished queued runs: a worker is on one, one is due, or all are put off.
InQueue = Literal["held", "due", "later"]


def status_of(
    stored: Status, in_queue: InQueue | None, failed_to_start: bool, wakes: bool
) -> ThreadStatus:
    """`wakes` says that the thread has a waking time, which a failed one gets from a retry."""
    if stored == "running" or in_queue == "held":
        return "running"
    if stored == "crashed":
        return stored
    if in_queue == "due":
        return "queued"
    if failed_to_start:
        return "error"
    # A run that is put off must not hide a question or an error for all that time.
    if (in_queue and stored in ("new", "done")) or (wakes and stored == "error"):
        return "queued"
    return "paused" if stored == "stopped" else stored
