"""What is particular to a queued run: it starts, or goes on from what an earlier attempt stored.

All of this is decided after the thread has been read, so the run's claim fences the decision.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from perdure._core import resume
from perdure._drive import bridge, recovery
from perdure._drive.journal import Journal
from perdure._io.driver import now
from perdure._model.constants import CONF
from perdure._model.control import Command, has_answer
from perdure._model.errors import CrashesWorkersError, PerdureError, thread_moved
from perdure._model.ports import QueueWriter
from perdure._model.records import QueuedStart, RunStage

if TYPE_CHECKING:
    from perdure._drive.run import Run


class AlreadyOver(PerdureError):
    """An earlier attempt, or another run, has taken the thread as far as it can go now."""


async def admit(run: Run, journal: Journal, start: QueuedStart, input: Any) -> Any:
    """The input to open the run with: its own, or None to go on."""
    writer, thread = cast(QueueWriter, journal.writer), journal.writer.thread
    # A tracer must not hear of an end that is not stored yet.
    is_traced = run.span is not None and bridge.is_heard(run)
    writer.stage_queued(start, start.leaves_end and not is_traced)
    if start.attempt > 1 and thread.status == "crashed" and thread.crashes >= start.max_crashes:
        raise CrashesWorkersError(
            f"The run's worker died {thread.crashes} times in a row before it finished a task. "
            "Look for a node that exhausts memory or ends the process."
        )
    if start.as_before:
        recovery.take_up_last_call(run, journal)
        run.config[CONF]["run_id"] = start.run_id
    if start.stage:
        await _go_on(run, journal, start, input)
        return None
    if start.checkpoint_seen and await journal.newest(run.io, "") != start.checkpoint_seen:
        raise thread_moved(journal.thread_id, start.checkpoint_seen)
    if start.wakes:
        writer.stage_settings(recovery.settings_of(run))
        run.adopt(started_by_worker=True)
    return input


async def _go_on(run: Run, journal: Journal, start: QueuedStart, input: Any) -> None:
    writer, thread = cast(QueueWriter, journal.writer), journal.writer.thread
    is_due = thread.status == "crashed" or (thread.wake_at is not None and thread.wake_at <= now())
    if start.stage == RunStage.AGAIN:
        goes_on = thread.status != "done"
    elif start.stage == RunStage.PARKED:
        goes_on = is_due
    else:
        was_last = writer.stored_settings().get(CONF, {}).get("run_id") == start.run_id
        goes_on = was_last and resume.goes_on_after(
            thread.status, writer.stored_failure(), start.attempt
        )
    if not goes_on:
        raise AlreadyOver
    for key in ("checkpoint_id", "checkpoint_ns"):
        run.config[CONF].pop(key, None)
    wakes = thread.status == "crashed" or start.stage == RunStage.PARKED
    run.adopt(started_by_worker=wakes, preauthorized=True)  # as it was let in once
    # At a breakpoint, a fork or an edit, an answer is stored only when its question is asked.
    if (
        start.stage == RunStage.STORED
        and isinstance(input, Command)
        and has_answer(input)
        and (head := await journal.load(run.io, ""))
    ):
        at, records = head.checkpoint, head.records.values()
        has_stepped = at.source == "loop" and (at.metadata or {}).get("run_id") == start.run_id
        if not (has_stepped or any(record.receipts for record in records)):
            run.state.offers = {resume.ANY_QUESTION: input.resume}
