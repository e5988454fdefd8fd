"""Stores what workers' attempts have come to: their events, and how they leave their runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from perdure._io.driver import now
from perdure._model.records import RunStage
from perdure._storage.batches import EACH, UNPARK
from perdure._storage.log import RowLog
from perdure._storage.queue import spawns
from perdure._storage.queue.events import COUNT_EVENTS, KEEP_EVENTS, Chunk
from perdure._storage.queue.runs import AS_READ, END, FORGET_REQUEST, NOTE_DUE, TOUCH, QueuedRun
from perdure._storage.rows import Statement, in_lists
from perdure._storage.schema import HELD_BACK, PARKED

_LOCK = "SELECT 1 FROM perdure_threads WHERE thread_id IN ({}) ORDER BY thread_id /* FOR UPDATE */"
_COUNT = f"UPDATE perdure_threads SET {COUNT_EVENTS} WHERE thread_id IN ({{}})"
_NOTE = f"UPDATE perdure_threads SET {COUNT_EVENTS}, {TOUCH}, {NOTE_DUE} WHERE thread_id IN ({{}})"
_END = (
    f"{END}, error = ?, output = ?, checkpoint = ?, request = CASE WHEN ? = 1 THEN request END "
    f"{EACH} WHERE {AS_READ} AND coalesce(cancel, '') = ?"
)
_HAS_ENDED = "EXISTS (SELECT 1 FROM perdure_runs WHERE run_id = ? AND attempts = ? AND status = ?)"
_PUT_OFF = (
    "UPDATE perdure_runs SET status = 'pending', updated_at = ?, "
    "applied = CASE WHEN applied > 0 THEN ? ELSE applied END, due_at = CASE WHEN cancel IS NULL "
    "AND EXISTS (SELECT 1 FROM perdure_threads WHERE thread_id = ? AND token = ?) "
    f"THEN CAST(? AS DOUBLE PRECISION) ELSE 0 END WHERE {AS_READ}"
)


class RunOutcome(NamedTuple):
    """Its blobs are packed. With the status "pending", the run waits."""

    status: str  # or "success", "error", "timeout" or "interrupted"
    output: bytes | None = None
    error: bytes | None = None
    start_error: bytes | None = None  # for the thread's row, if the run never claimed that
    checkpoint: str | None = None
    token: int | None = None  # of the thread, as it was when the run was seen to have to wait
    spent: spawns.Use | None = None  # by a child with a budget, in all
    spends_budget: bool = False  # so it is held back with all its siblings
    keeps_request: bool = False  # which may hold credentials, so only while something needs it
    is_first: bool = False  # its thread had no run before it, and has none that is parked


def settle(
    log: RowLog, chunks: Sequence[Chunk], endings: Sequence[tuple[QueuedRun, RunOutcome]]
) -> list[bool]:
    """All in one commit. Says of each ending whether its run was still as it had been read."""
    ended = sorted({run.thread_id for run, _ in endings})
    others = sorted({chunk.thread_id for chunk in chunks}.difference(ended))
    locks, appends = in_lists(_LOCK, sorted([*ended, *others])), log.events.appending(chunks)
    statements, places, at = [*locks, *appends, *log.events.closing(chunks)], [], now()
    for run, outcome in endings:
        if run.spawn_id is not None and outcome.spent is not None:
            statements += spawns.counting(run.spawn_id, run.run_id, run.spent, outcome.spent)
        places.append(len(statements))
        statements += (
            _waiting(run, outcome, at) if outcome.status == "pending" else _ending(run, outcome, at)
        )
    halting = {run.spawn_id for run, outcome in endings if outcome.spends_budget}
    for spawn_id in sorted({run.spawn_id for run, _ in endings if run.spawn_id}):
        statements += spawns.after_change(spawn_id, halts=spawn_id in halting)
    counts = log.rows.together(
        [*statements, *in_lists(_NOTE, ended, at, at), *in_lists(_COUNT, others)]
    )
    log.events.tell(
        [one for one, count in zip(chunks, counts[len(locks) :], strict=False) if count]
    )
    for (run, outcome), place in zip(endings, places, strict=True):
        if counts[place] and outcome.status != "pending":
            log.queue.outcomes[outcome.status] += 1
            log.events.tell_ended(run.run_id)
    return [bool(counts[place]) for place in places]


def _waiting(run: QueuedRun, outcome: RunOutcome, at: float) -> list[Statement]:
    stage, due_at = (
        (RunStage.AGAIN, HELD_BACK) if outcome.spends_budget else (RunStage.PARKED, PARKED)
    )
    fence = (run.thread_id, outcome.token)
    return [(_PUT_OFF, at, stage.value, *fence, due_at, run.run_id, run.attempts)]


def _ending(run: QueuedRun, outcome: RunOutcome, at: float) -> list[Statement]:
    as_read, status, thread_id = (run.run_id, run.attempts), outcome.status, run.thread_id
    keeps = outcome.keeps_request or (run.spawn_id is not None and status != "success")
    results = (outcome.error, outcome.output, outcome.checkpoint, int(keeps))
    statements: list[Statement] = [
        (_END, status, at, at + KEEP_EVENTS, *results, *as_read, run.cancel or "")
    ]
    if outcome.start_error is not None:
        sql = f"UPDATE perdure_threads SET start_error = ? WHERE thread_id = ? AND {_HAS_ENDED}"
        statements.append((sql, outcome.start_error, thread_id, *as_read, status))
    if not outcome.is_first:
        # A run that never began leaves the thread to go on like the one before it.
        others = f"thread_id = ? AND run_id <> ? AND (attempts = 0 OR ? > 0) AND {_HAS_ENDED}"
        statements.append((f"{FORGET_REQUEST} AND {others}", thread_id, *as_read, *as_read, status))
        statements.append((UNPARK, at, None, thread_id))
    return statements
