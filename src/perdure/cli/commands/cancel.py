"""`perdure cancel`: stops a thread's live and queued runs."""

from __future__ import annotations

from perdure._threads.data import to_data
from perdure.cli import options
from perdure.cli.terminal import stdout


def cancel(thread_id: options.ThreadId, db: options.Db = None, json: options.Json = False) -> None:
    """Stop a thread's live and queued runs, in whatever process, and keep it from waking."""
    with options.threads_with(db, thread_id) as threads:
        cancelled, status = threads.cancel(thread_id), threads.get(thread_id).status
    if json:
        stdout().json(to_data({"thread_id": thread_id, "cancelled": cancelled, "status": status}))
    elif not cancelled:
        stdout().say(f"Nothing to cancel: thread {thread_id} neither runs nor is waiting to wake.")
    elif status == "running":
        stdout().say(f"Cancelled thread {thread_id}. Its run starts nothing new, and then stops.")
    else:
        more = " `perdure run` can still continue it." * (status in ("paused", "error"))
        stdout().say(f"Cancelled thread {thread_id}.{more}")
