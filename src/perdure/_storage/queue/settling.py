"""Stores what workers' attempts have come to: their events, and how they leave their runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice
from typing import NamedTuple

from msgspec.structs import replace

from perdure._io.driver import now
from perdure._model.records import RunStage
from perdure._storage.batches import EACH, HELD, RELEASE, UNPARK, statements
from perdure._storage.log import RowLog
from perdure._storage.queue import spawns
from perdure._storage.queue.events import COUNT_EVENTS, KEEP_EVENTS, Chunk, end_of
from perdure._storage.queue.runs import AS_READ, END, FORGET_REQUEST, NOTE_DUE, TOUCH, QueuedRun
from perdure._storage.rows import Statement, escaped, in_lists
from perdure._storage.schema import HELD_BACK, PARKED
from perdure._storage.tables import Batch

_LOCK = "SELECT 1 FROM perdure_threads WHERE thread_id IN ({}) ORDER BY thread_id /* FOR UPDATE */"
_COUNT = f"UPDATE perdure_threads SET {COUNT_EVENTS} WHERE thread_id IN ({{}})"
_NOTED = f"{COUNT_EVENTS}, {TOUCH}, {NOTE_DUE}"
_NOTE = f"UPDATE perdure_threads SET {_NOTED} WHERE thread_id IN ({{}})"
_RELEASE_AND_NOTE = RELEASE.format("NULL", f", {_NOTED}")
_END = (
    f"{END}, error = ?, output = ?, checkpoint = ?, request = CASE WHEN ? = 1 THEN request END "
    f"{EACH} WHERE {AS_READ} AND coalesce(cancel, '') = ?"
)
_END_IF_HELD = f"{_END} AND EXISTS (SELECT 1 FROM perdure_threads WHERE {HELD.format('?', '?')})"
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


class RunEnding(NamedTuple):
    run: QueuedRun
    outcome: RunOutcome
    last_batch: Batch | None = None  # of a run that is done, and still holds its thread


class Settled(NamedTuple):
    was_as_read: bool  # the run, so that it has ended or waits now
    released: bool  # its last batch was written


def settle(log: RowLog, chunks: Sequence[Chunk], endings: Sequence[RunEnding]) -> list[Settled]:
    """All in one commit. Statements of one kind stand together, so that they can be merged."""
    at, batches = now(), [one.last_batch for one in endings if one.last_batch]
    threads = {*(one.run.thread_id for one in endings), *(one.thread_id for one in chunks)}
    noted = {one.run.thread_id for one in endings if one.last_batch is None}
    counted = {one.thread_id for one in chunks if one.holder is None} - noted
    parts = {
        "locks": escaped(in_lists(_LOCK, sorted(threads))),
        "events": escaped(log.events.appending(chunks)),
        "rows": [one[:2] for batch in batches for one in statements(replace(batch, release=None))],
        "before": escaped([*log.events.closing(chunks), *_counting(endings)]),
        "runs": escaped([_leaving(one, at) for one in endings]),
        "after": escaped([*_after_ends(endings, at), *_telling_spawns(endings)]),
        "releases": escaped([_releasing(batch, at) for batch in batches]),
        "notes": escaped([*in_lists(_NOTE, sorted(noted), at, at), *in_lists(_COUNT, [*counted])]),
    }
    found = iter(log.rows.database.together([*chain(*parts.values())]))
    counts = {name: [*islice(found, len(part))] for name, part in parts.items()}
    ended = [one for one in compress(endings, counts["runs"]) if one.outcome.status != "pending"]
    for one in ended:
        log.queue.outcomes[one.outcome.status] += 1
    log.events.tell([*compress(chunks, counts["events"]), *(end_of(e.run.run_id) for e in ended)])
    released = iter(counts["releases"])
    return [
        Settled(bool(count), one.last_batch is not None and bool(next(released)))
        for one, count in zip(endings, counts["runs"], strict=True)
    ]


def _counting(endings: Sequence[RunEnding]) -> Iterator[Statement]:
    for run, outcome, _ in endings:
        if run.spawn_id is not None and outcome.spent is not None:
            yield from spawns.counting(run.spawn_id, run.run_id, run.spent, outcome.spent)


def _telling_spawns(endings: Sequence[RunEnding]) -> Iterator[Statement]:
    halting = {one.run.spawn_id for one in endings if one.outcome.spends_budget}
    for spawn_id in sorted({one.run.spawn_id for one in endings if one.run.spawn_id}):
        yield from spawns.after_change(spawn_id, halts=spawn_id in halting)


def _leaving(ending: RunEnding, at: float) -> Statement:
    """Ends the run, or has it wait."""
    run, outcome, batch = ending
    as_read, status = (run.run_id, run.attempts), outcome.status
    if status == "pending":
        stage, due_at = (
            (RunStage.AGAIN, HELD_BACK) if outcome.spends_budget else (RunStage.PARKED, PARKED)
        )
        return _PUT_OFF, at, stage.value, run.thread_id, outcome.token, due_at, *as_read
    keeps = outcome.keeps_request or (run.spawn_id is not None and status != "success")
    results = (outcome.error, outcome.output, outcome.checkpoint, int(keeps))
    arguments = (status, at, at + KEEP_EVENTS, *results, *as_read, run.cancel or "")
    return (_END_IF_HELD, *arguments, run.thread_id, batch.run) if batch else (_END, *arguments)


def _after_ends(endings: Sequence[RunEnding], at: float) -> Iterator[Statement]:
    for run, outcome, _ in endings:
        if outcome.status == "pending":
            continue
        as_read, thread_id = (run.run_id, run.attempts), run.thread_id
        if outcome.start_error is not None:
            sql = f"UPDATE perdure_threads SET start_error = ? WHERE thread_id = ? AND {_HAS_ENDED}"
            yield sql, outcome.start_error, thread_id, *as_read, outcome.status
        if not outcome.is_first:
            # A run that never began leaves the thread to go on like the one before it.
            others = f"thread_id = ? AND run_id <> ? AND (attempts = 0 OR ? > 0) AND {_HAS_ENDED}"
            yield f"{FORGET_REQUEST} AND {others}", thread_id, *as_read, *as_read, outcome.status
            yield UNPARK, at, None, thread_id


def _releasing(batch: Batch, at: float) -> Statement:
    assert batch.release is not None
    status, error, released_at, _, asked_at, _ = batch.release
    arguments = (status, error, released_at, asked_at, at, at, batch.thread_id, batch.run)
    return _RELEASE_AND_NOTE, *arguments
