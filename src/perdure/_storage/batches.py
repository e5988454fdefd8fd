"""The statements that write a run's batch or an upkeep, for every database."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from perdure._storage.escaping import SIGNAL_NAME, each, escape, indexed, short
from perdure._storage.schema import BY_THREAD_KEY, PARKED, UNFINISHED
from perdure._storage.tables import (
    Batch,
    Claim,
    Row,
    Upkeep,
    busy,
    pruned,
    stale,
)

if TYPE_CHECKING:
    from perdure._storage.keys import Key

Execute = Callable[[str, Sequence[Any]], int]  # returns how many rows it changed
# SQL, its arguments, and what makes the error for the thread if it changes no row.
Statement = tuple[str, Sequence[Any], Callable[[str], Exception] | None]

EACH = "/* EACH */"  # see `postgres/each.py`
# The fence: a write selects its thread's key through this, and so finds none once it is stale.
# The `||` keeps a planner from the index on status, where it would pass every running thread.
HELD = "thread_id = {} AND token = {} AND status || '' = 'running'"
_HELD = HELD.format("?", "?")
# Where writers run side by side, the dialect unwraps the comment, so that a takeover waits.
_FENCED = f"FROM perdure_threads WHERE {_HELD} /* FOR UPDATE */"
PUT_CHECKPOINT = (
    "INSERT INTO perdure_checkpoints (thread, ns, long_ns, id, parent, base, source, body) "
    f"SELECT key, ?, ?, ?, ?, ?, ?, ? FROM perdure_threads {EACH} WHERE {_HELD} /* FOR UPDATE */ "
    "ON CONFLICT (thread, ns, id) DO UPDATE SET "
    "parent = excluded.parent, base = excluded.base, source = excluded.source, body = excluded.body"
)
_PUT_TASK = (
    "INSERT INTO perdure_tasks (thread, ns, checkpoint, key, long_key, body) "
    f"SELECT key, ?, ?, ?, ?, ? {_FENCED} "
    "ON CONFLICT (thread, ns, checkpoint, key) DO UPDATE SET body = excluded.body"
)
_OF_HELD = f"thread = (SELECT key {_FENCED})"
_FENCE = f"UPDATE perdure_threads SET token = token WHERE {_HELD}"
_TAKE = f"DELETE FROM perdure_signals WHERE number = ? AND EXISTS (SELECT key {_FENCED})"
_QUEUE = (
    "INSERT INTO perdure_signals (thread_id, name, long_name, body) "
    f"SELECT thread_id, ?, ?, ? {_FENCED}"
)
_CLOSE_STEP = f"DELETE FROM perdure_tasks WHERE ns = ? AND checkpoint = ? AND {_OF_HELD}"
_REMOVE = f"DELETE FROM perdure_checkpoints WHERE ns = ? AND id = ? AND {_OF_HELD}"
_NEED = f"UPDATE perdure_checkpoints SET base = base WHERE ns = ? AND id = ? AND {_OF_HELD}"
# A run may repeat its claim, as it does if it never learnt that the first one was committed.
_CREATE = (
    "INSERT INTO perdure_threads "
    "(token, graph, context, owner, settings, crashes, updated_at, thread_id, created_at, parent, "
    "status) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'running') ON CONFLICT (thread_id) DO UPDATE "
    "SET status = 'running' WHERE perdure_threads.token = excluded.token"
)
# A cancel that has come since the thread was read refuses the claim, which would clear it.
_TAKE_OVER = (
    "UPDATE perdure_threads SET token = ?, graph = ?, context = ?, owner = ?, settings = ?, "
    "crashes = ?, updated_at = ?, status = 'running', error = NULL, wake_at = NULL, "
    "start_error = NULL, cancelling = CASE WHEN token = ? THEN cancelling ELSE 0 END{} "
    "WHERE thread_id = ? "
    "AND (token = ? OR (token = ? AND (status <> 'running' OR cancelling <= ?)))"
)
_REVISED = "queue_revision = queue_revision + 1"
_CLAIM = _TAKE_OVER.format("")
_CLAIM_UNQUEUED = f"{_CLAIM} AND (token = ? OR coalesce(queued_for, 0) = 0)"
# The queue is fenced through the thread's row, the only one that a waiting UPDATE reads again.
_CLAIM_FOR_QUEUE = (
    _TAKE_OVER.format(f", {_REVISED} {EACH}") + " AND (token = ? OR queue_revision = ?)"
)
_REVISE_QUEUE = f"UPDATE perdure_threads SET {_REVISED} WHERE {_HELD}"
HOLD_RUN = (
    "UPDATE perdure_runs SET status = 'running', due_at = 0, attempts = ?, holder = ?, applied = ? "
    f"{EACH} WHERE run_id = ? AND EXISTS (SELECT key {_FENCED})"
)
UNPARK = (
    "UPDATE perdure_runs SET due_at = 0, turn = 0, updated_at = ?, "
    "cancel = coalesce(cancel, CASE WHEN attempts > 0 THEN ? END) "
    f"WHERE thread_id = ? AND {UNFINISHED} AND due_at = {PARKED}"
)
_UNPARK = f"{UNPARK} AND EXISTS (SELECT key {_FENCED})"
_SPEND = f"UPDATE perdure_threads SET spending = ? WHERE {_HELD}"
_PROGRESS = f"UPDATE perdure_threads SET crashes = 0 WHERE {_HELD}"
_OWE_EVENTS = f"UPDATE perdure_threads SET events_owed_since = ? WHERE {_HELD}"
RELEASE = (  # its gaps are for the waking time, and for more to set
    "UPDATE perdure_threads SET status = ?, error = ?, updated_at = ?, asked_at = ?, "
    f"wake_at = {{}}{{}} {EACH} WHERE {_HELD}"
)
RELEASE_IDLE = RELEASE.format("NULL", "")
_RELEASE_WAITING = RELEASE.format("CASE WHEN cancelling = 0 THEN coalesce(wake_at, ?) END", "")


def check_key_of_new_thread(batch: Batch, key: Key) -> None:
    """An old thread's own records show whether it needs a key."""
    if (claim := batch.claim) and (claim.after is None or claim.was_empty) and key.is_missing():
        raise key.refusal()


def run_all(execute: Execute, steps: Iterator[Statement], thread_id: str) -> None:
    for sql, arguments, refusal in steps:
        if not execute(sql, arguments) and refusal is not None:
            raise refusal(thread_id)


def statements(batch: Batch) -> Iterator[Statement]:
    """What writes `batch`, in order.

    Each statement is fenced, so if the run has lost the thread, none changes anything. Only a
    batch with `needs` or `removed` can be refused part of the way through.
    """
    _, run = held = (escape(batch.thread_id), batch.run)
    if batch.claim is not None:
        yield _claim(batch, batch.claim)
    elif not batch.checkpoints and not batch.tasks and (batch.closed or batch.taken):
        yield _FENCE, held, stale
    if (queued := batch.queued_run) is not None:
        if batch.claim is None:
            yield _REVISE_QUEUE, held, stale
        yield HOLD_RUN, (queued.attempt, run, int(queued.applied), queued.run_id, *held), None
    if batch.claim is not None and batch.claim.parked in ("wake", "cancel"):
        action = "interrupt" if batch.claim.parked == "cancel" else None
        yield _UNPARK, (batch.claim.at, action, held[0], *held), None
    for row in batch.checkpoints:
        yield PUT_CHECKPOINT, _arguments(row, held), stale
    for ns, checkpoint, key, body in batch.tasks:
        yield _PUT_TASK, (short(ns), escape(checkpoint), *indexed(key), body, *held), stale
    for ns, checkpoint in batch.needs:
        yield _NEED, (short(ns), escape(checkpoint), *held), pruned
    for ns, checkpoint in batch.closed:
        yield _CLOSE_STEP, (short(ns), escape(checkpoint), *held), None
    for ns, checkpoint in batch.removed:
        yield _CLOSE_STEP, (short(ns), escape(checkpoint), *held), None
        yield _REMOVE, (short(ns), escape(checkpoint), *held), stale
    for number in batch.taken:
        yield _TAKE, (number, *held), None
    for name, body in batch.queued:
        yield _QUEUE, (*indexed(name, SIGNAL_NAME), body, *held), stale
    if batch.spending is not None:
        yield _SPEND, (batch.spending or None, *held), stale
    if batch.progressed:
        yield _PROGRESS, held, stale
    if batch.release is not None:
        status, error, at, wake_at, asked_at, owes_events = batch.release
        if owes_events:
            yield _OWE_EVENTS, (at, *held), stale
        if wake_at is None:
            yield RELEASE_IDLE, (status, error, at, asked_at, *held), stale
        else:
            yield _RELEASE_WAITING, (status, error, at, asked_at, wake_at, *held), stale


def _arguments(row: Row, held: tuple[str, int]) -> tuple[Any, ...]:
    ns, id, parent, base, source, body = row
    if f"{id}{parent}{base}{source}".isprintable():  # one check for all
        return (*indexed(ns), id, parent, base, source, body, *held)
    return (*indexed(ns), *each(escape, row[1:]), *held)


def _claim(batch: Batch, claim: Claim) -> Statement:
    after, graph, context, at, owner, settings, crashes, *_ = claim
    run, thread_id = batch.run, escape(batch.thread_id)
    values = (run, escape(graph), context, owner and escape(owner), settings, crashes, at)
    taking = (*values, run, thread_id, run, after, int(batch.stops))
    if batch.queued_run is not None:  # whose thread exists, unless both have been deleted
        return _CLAIM_FOR_QUEUE, (*taking, run, batch.queued_run.revision), busy
    if after is None:
        return _CREATE, (*values, thread_id, at, claim.parent and escape(claim.parent)), busy
    if claim.parked == "none":
        return _CLAIM_UNQUEUED, (*taking, run), busy
    return _CLAIM, taking, busy


def upkeep_statements(change: Upkeep) -> Iterator[Statement]:
    """What makes `change`, in order. A body is known by its first five bytes, its checksum."""
    name = escape(change.thread_id)
    checkpoint = f"WHERE {BY_THREAD_KEY} AND ns = ? AND id = ?"
    step = f"WHERE {BY_THREAD_KEY} AND ns = ? AND checkpoint = ?"
    if change.run is not None:  # also locks the thread, so that a claim waits
        sql = "UPDATE perdure_threads SET token = token WHERE thread_id = ? AND token = ?"
        yield sql, (name, change.run), busy
    for column, (was, blob) in change.fields.items():
        sql = f"UPDATE perdure_threads SET {column} = ? WHERE thread_id = ? AND {column} = ?"
        yield sql, (blob, name, was), busy
    for old, row in change.checkpoints:
        sql = f"UPDATE perdure_checkpoints SET parent = ?, base = ?, body = ? {checkpoint}"
        id, parent, base = each(escape, row[1:4])
        values = (parent, base, row.body, name, short(row.ns), id, old.body[:5])
        yield f"{sql} AND substr(body, 1, 5) = ?", values, busy
    for prior, task in change.tasks:
        key, long_key = indexed(task.key)
        place = (short(task.ns), escape(task.checkpoint), key)
        if prior is None:
            sql = (
                "INSERT INTO perdure_tasks (thread, ns, checkpoint, key, long_key, body) SELECT "
                "key, ?, ?, ?, ?, ? FROM perdure_threads WHERE thread_id = ? ON CONFLICT DO NOTHING"
            )
            yield sql, (*place, long_key, task.body, name), None
        else:
            sql = f"UPDATE perdure_tasks SET body = ? {step} AND key = ? AND substr(body, 1, 5) = ?"
            yield sql, (task.body, name, *place, prior.body[:5]), busy
    for ns, id in change.removed:
        yield f"DELETE FROM perdure_tasks {step}", (name, short(ns), escape(id)), None
        yield f"DELETE FROM perdure_checkpoints {checkpoint}", (name, short(ns), escape(id)), busy
    for number, signal, body in change.signals:
        sql = "UPDATE perdure_signals SET body = ? WHERE number = ? AND thread_id = ? AND name = ?"
        yield sql, (body, number, name, short(signal, SIGNAL_NAME)), None
