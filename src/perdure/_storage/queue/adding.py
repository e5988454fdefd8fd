"""Adds runs to the queue: all of them or none, as their strategies say, and within the limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from perdure._io.driver import now
from perdure._model.errors import QueueFullError, ThreadBusyError, unknown_thread
from perdure._storage.catalog import ThreadEntry
from perdure._storage.live import new_token
from perdure._storage.queue.runs import COLUMNS, NOTE_QUEUE, Queue, QueuedRun, cancel
from perdure._storage.queue.turns import NEXT_TURN, turn_of
from perdure._storage.rows import Json, Transaction, marks
from perdure._storage.schema import HELD_BACK, UNFINISHED

MAX_QUEUE = 10_000  # unfinished runs of a server, by default
MAX_THREAD_QUEUE = 100

_LOCK = (
    "UPDATE perdure_threads SET touched_at = ?, expires_at = ttl + ?, "
    "queue_revision = queue_revision + ?, served_as = coalesce(?, served_as), "
    "graph = CASE WHEN status = 'new' THEN ? ELSE graph END "
    "WHERE thread_id = ? AND queue_revision = coalesce(?, queue_revision)"
)
_COUNT = f"(SELECT count(*) FROM perdure_runs WHERE {UNFINISHED} AND {{}})"
_SERVED = "assistant_id <> ''"
_THREAD_HAS_ROOM = f"{_COUNT.format('thread_id = ?')} < {MAX_THREAD_QUEUE}"
# A user may take as many places as stay free, so nobody can fill the queue.
_SERVER_HAS_ROOM = f"{_COUNT.format(_SERVED)} + {_COUNT.format(f'{_SERVED} AND user_id = ?')} < ?"
_GIVEN = COLUMNS.index("attempts")  # the fields of a run that come before its first claim
_INSERT = (
    f"INSERT INTO perdure_runs ({', '.join(COLUMNS[:_GIVEN])}, shown, request, hook, error, "
    f"forget_at, turn, applied) SELECT {marks(_GIVEN + 5)}, {NEXT_TURN}, 0 WHERE {{}} "
    "ON CONFLICT DO NOTHING"
)
_CREATE_THREAD = (
    "INSERT INTO perdure_threads (thread_id, token, owner, graph, created_at, updated_at, "
    "queued_for, status, crashes) SELECT ?, ?, ?, ?, ?, ?, ?, 'new', 0 "
    "WHERE NOT EXISTS (SELECT 1 FROM perdure_runs WHERE run_id = ?) ON CONFLICT DO NOTHING"
)
_INSERT_FIRST = _INSERT.format(
    "EXISTS (SELECT 1 FROM perdure_threads WHERE thread_id = ? AND token = ?)"
)


class Draft(NamedTuple):
    """A run that is yet to be queued."""

    run: QueuedRun
    request: Json  # see `_threads/run_requests.py`
    thread: ThreadEntry | None = None  # to create with it
    revision: int | None = None  # of its thread's queue, as it was when the run was bound
    refusal: Json | None = None  # the error of a run that is stored as failed
    # Given if the request is no JSON, and holds any values that the log can store.
    classes: Mapping[str, type] | None = None


class QueueChanged(Exception):
    """A run must be bound anew."""


class AlreadyQueued(Exception):
    """There is a run with this id."""


def add(
    queue: Queue,
    drafts: Sequence[Draft],
    shown: Callable[[Draft], Json],
    most: int = MAX_QUEUE,
    only_if: Callable[[Transaction], bool] | None = None,
) -> bool:
    """In one transaction with `only_if`. `shown` makes what readers may see of a request."""
    # In one order, so that two batches cannot deadlock.
    ordered = sorted(drafts, key=lambda draft: draft.run.thread_id)
    values = {draft.run.run_id: _values(queue, draft, shown(draft)) for draft in drafts}

    def work(execute: Transaction) -> bool:
        if only_if is not None and not only_if(execute):
            return False
        for thread_id, group in groupby(ordered, lambda draft: draft.run.thread_id):
            same = list(group)
            if not (is_new := len(same) == 1 and _creates_thread(queue, execute, same[0])):
                _lock(queue, execute, same)
            for draft in same:
                _insert(execute, draft, values[draft.run.run_id], most)
            if not is_new:
                execute(NOTE_QUEUE, thread_id)
        return True

    if added := queue.rows.atomically(work):
        for draft in drafts:
            queue.announce(draft.run)
    return added


def add_with_thread(queue: Queue, draft: Draft, shown: Json) -> bool:
    """A run and its thread, in one round trip. False, with nothing added, if either exists."""
    run, token = draft.run, new_token()
    thread = (run.thread_id, token, run.user_id, run.graph_id, run.created_at, run.created_at)
    create = (_CREATE_THREAD, *thread, run.due_at, run.run_id)
    insert = (_INSERT_FIRST, *_values(queue, draft, shown), run.thread_id, token)
    created, added = queue.rows.together([create, insert])
    if created and not added:  # the same run was added meanwhile, with another thread
        queue.rows.execute(
            "DELETE FROM perdure_threads WHERE thread_id = ? AND token = ?", *thread[:2]
        )
    if added:
        queue.announce(run)
    return bool(added)


def _values(queue: Queue, draft: Draft, shown: Json) -> list[Any]:
    run, request, rows = draft.run, draft.request, queue.rows
    sealed: list[bytes | None] = [None, None, None]
    if draft.refusal is not None:
        sealed[2] = rows.pack(draft.refusal)
    else:
        if draft.classes is None:
            sealed[0] = rows.pack(request, request)
        else:
            sealed[0] = rows.pack_request(request, draft.classes, "the run's request")
        sealed[1] = rows.pack(url, {"webhook": url}) if (url := request.get("webhook")) else None
    return [*run[:_GIVEN], rows.pack(shown), *sealed, run.forget_at, *turn_of(run)]


def _creates_thread(queue: Queue, execute: Transaction, draft: Draft) -> bool:
    """As `_lock` and `NOTE_QUEUE` would leave it."""
    if (thread := draft.thread) is None or (run := draft.run).over:
        return False
    served_as = run.graph_id if run.assistant_id else None
    thread = thread._replace(served_as=served_as, graph=run.graph_id, queued_for=run.due_at)
    return queue.catalog.insert(execute, thread)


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


def _insert(execute: Transaction, draft: Draft, values: list[Any], most: int) -> None:
    run, thread_id, wakes = draft.run, draft.run.thread_id, draft.request.get("wakes")
    touch = "UPDATE perdure_runs SET cancel = cancel WHERE"
    if not run.assistant_id and execute(f"{touch} run_id = ?", run.run_id):
        raise AlreadyQueued
    if run.strategy == "reject" and not run.over:
        sql = f"{touch} thread_id = ? AND {UNFINISHED} AND due_at <= ?"
        if execute(sql, thread_id, now() if wakes else HELD_BACK):
            raise busy(thread_id)
    elif run.strategy != "enqueue" and not run.over:
        cancel(execute, thread_id, "thread_id = ?", thread_id, run.strategy)
    room: list[Any] = [_THREAD_HAS_ROOM, thread_id]
    if wakes:  # a thread has one at most, and its timer must not wait for room
        room = ["true"]
    elif run.assistant_id:
        room = [f"{_THREAD_HAS_ROOM} AND {_SERVER_HAS_ROOM}", thread_id, run.user_id, most]
    if execute(_INSERT.format(room[0]), *values, *room[1:]):
        return
    if execute(f"{touch} run_id = ?", run.run_id):
        raise AlreadyQueued
    of_server = f" and {most:,} in all, and a user may have only as many as there are places left"
    raise QueueFullError(
        f"The queue is full: it holds {MAX_THREAD_QUEUE} unfinished runs of one thread"
        f"{of_server * bool(run.assistant_id)}. This run was not accepted; send it again later."
    )


def busy(thread_id: str) -> ThreadBusyError:
    return ThreadBusyError(f"Thread {thread_id!r} is busy with a run. Wait for it, or cancel it.")
