"""Adds runs to the queue: all of them or none, as their strategies say, and within the limits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from perdure._io.driver import now
from perdure._model.errors import QueueFullError, ThreadBusyError, unknown_thread
from perdure._storage.catalog import ThreadEntry
from perdure._storage.queue.runs import NOTE_QUEUE, Queue, QueuedRun, cancel
from perdure._storage.rows import Json, Transaction
from perdure._storage.schema import UNFINISHED

MAX_QUEUE = 10_000  # unfinished runs, by default
MAX_THREAD_QUEUE = 100

_LOCK = (
    "UPDATE perdure_threads SET touched_at = ?, expires_at = ttl + ?, "
    "queue_revision = queue_revision + ?, served_as = coalesce(?, served_as), "
    "graph = CASE WHEN status = 'new' THEN ? ELSE graph END "
    "WHERE thread_id = ? AND queue_revision = coalesce(?, queue_revision)"
)
_COUNT = f"(SELECT count(*) FROM perdure_runs WHERE {UNFINISHED} {{}})"
# A user may take as many places as stay free, so nobody can fill the queue.
_HAS_ROOM = (
    f"{_COUNT.format('AND thread_id = ?')} < ? "
    f"AND {_COUNT.format('')} + {_COUNT.format('AND user_id = ?')} < ?"
)
_INSERT = (
    "INSERT INTO perdure_runs (run_id, thread_id, assistant_id, graph_id, strategy, created_at, "
    "updated_at, due_at, user_id, bound_to, status, shown, request, hook, error, forget_at, "
    f"applied) SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0 WHERE {_HAS_ROOM}"
)
_UNLIMITED = 2**31 - 1


class Draft(NamedTuple):
    """A run that is yet to be queued."""

    run: QueuedRun
    request: Json  # see `_threads/run_requests.py`
    thread: ThreadEntry | None = None  # to create with it
    revision: int | None = None  # of its thread's queue, as it was when the run was bound
    refusal: Json | None = None  # the error of a run that is stored as failed
    is_json: bool = True  # or else its values may be any that the log can store


class QueueChanged(Exception):
    """A run must be bound anew."""


def add(
    queue: Queue,
    drafts: Sequence[Draft],
    shown: Callable[[Json], Json],
    most: int = MAX_QUEUE,
    only_if: Callable[[Transaction], bool] | None = None,
) -> bool:
    """In one transaction with `only_if`. `shown` makes what readers may see of a request."""
    # In one order, so that two batches cannot deadlock.
    ordered = sorted(drafts, key=lambda draft: draft.run.thread_id)
    sealed = {draft.run.run_id: _sealed(queue, draft, shown(draft.request)) for draft in drafts}

    def work(execute: Transaction) -> bool:
        if only_if is not None and not only_if(execute):
            return False
        for thread_id, group in groupby(ordered, lambda draft: draft.run.thread_id):
            _lock(queue, execute, same := list(group))
            for draft in same:
                _insert(execute, draft, sealed[draft.run.run_id], most)
            execute(NOTE_QUEUE, thread_id, thread_id)
        return True

    if added := queue.rows.atomically(work):
        for draft in drafts:
            queue.announce(draft.run)
    return added


def _sealed(queue: Queue, draft: Draft, shown: Json) -> list[bytes | None]:
    request, pack = draft.request, queue.rows.pack
    if draft.refusal is not None:
        return [pack(shown), None, None, pack(draft.refusal)]
    hook = pack(url, {"webhook": url}) if (url := request.get("webhook")) else None
    return [pack(shown), pack(request, request, draft.is_json), hook, None]


def _lock(queue: Queue, execute: Transaction, drafts: Sequence[Draft]) -> None:
    run, at = drafts[-1].run, now()
    for thread in filter(None, (draft.thread for draft in drafts)):
        queue.catalog.insert(execute, thread)
    read = min((draft.revision for draft in drafts if draft.revision is not None), default=None)
    revises = read is not None or any(
        one.run.strategy in ("interrupt", "rollback") for one in drafts
    )
    graphs = (run.graph_id if run.assistant_id else None, run.graph_id)
    if not execute(_LOCK, at, at, int(revises), *graphs, run.thread_id, read):
        raise unknown_thread(run.thread_id) if read is None else QueueChanged


def _insert(execute: Transaction, draft: Draft, sealed: list[bytes | None], most: int) -> None:
    run, thread_id, wakes = draft.run, draft.run.thread_id, draft.request.get("wakes")
    limits = (thread_id, MAX_THREAD_QUEUE, run.user_id, most)
    if wakes:  # a thread has one at most, and its timer must not wait for room
        limits = (thread_id, _UNLIMITED, None, _UNLIMITED)
    if run.strategy == "reject" and not run.over:
        sql = f"UPDATE perdure_runs SET cancel = cancel WHERE thread_id = ? AND {UNFINISHED}"
        if execute(f"{sql} AND due_at <= ?", thread_id, now() if wakes else 1e18):
            raise busy(thread_id)
    elif run.strategy != "enqueue" and not run.over:
        cancel(execute, thread_id, "thread_id = ?", thread_id, run.strategy)
    if not execute(_INSERT, *run[:11], *sealed, run.forget_at, *limits):
        raise QueueFullError(
            f"The queue is full: it holds {MAX_THREAD_QUEUE} unfinished runs of one thread and "
            f"{most:,} in all, and a user may have only as many as there are places left. This "
            "run was not accepted; send it again later."
        )


def busy(thread_id: str) -> ThreadBusyError:
    return ThreadBusyError(f"Thread {thread_id!r} is busy with a run. Wait for it, or cancel it.")
