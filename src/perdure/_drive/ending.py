"""How a run ends: done, paused, failed, cancelled or taken over."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from perdure._core import outcome
from perdure._drive import observer, recovery
from perdure._drive.scope import CURRENT
from perdure._io.driver import now
from perdure._io.sync import SYNC
from perdure._model.constants import INTERRUPT
from perdure._model.control import Interrupt
from perdure._model.errors import (
    GraphBubbleUp,
    GraphInterrupt,
    is_invalid_resume,
)
from perdure._model.ports import IO
from perdure._model.records import (
    Ending,
    Status,
    failure_of,
)

if TYPE_CHECKING:
    from perdure._drive.run import Run


async def end(run: Run, status: Status | None, error: BaseException | None = None) -> None:
    journal = run.journal
    if journal is not None and run.caller is None:
        await journal.close(run.io, status and _ending(run, status, error))
        if status and observer.installed:
            observer.installed.run_ended(run.plan.label, status, monotonic() - journal.opened_at)
    elif journal is not None and status == "done":
        await journal.commit(run.io)
        journal.writer.forget(run.step.checkpoint)
    if status == "done":
        run.state.meter = None  # which points back at the run
    if run.fanout is not None:
        if run.fanout.own is not None:
            run.fanout.own.release_pauses()
        run.fanout.publish()


def _ending(run: Run, status: Status, error: BaseException | None) -> Ending:
    if run.state.meter is not None and run.options.budget is not None:
        run.state.meter.store()
    wake_at = recovery.next_time(run, status, error) if run.step else None
    if status == "stopped" and run.options.started_by_worker and recovery.is_still_paused(run):
        status = "paused"
    failure = failure_of(error) if error else None
    if isinstance(error, Exception) and run.options.retry_errors and run.step and wake_at is None:
        failure, wake_at = recovery.with_retry(run, error)
    asked_at = (
        outcome.asked_at([t.record for t in run.step.tasks], now())
        if status == "paused" and run.step
        else None
    )
    owes_events = run.options.started_by_worker and run.options.queued is None
    return Ending(status, failure, wake_at, asked_at, owes_events)


async def end_early(run: Run, error: BaseException) -> bool:
    """Wind the run down. Returns whether it ends without raising, as a root does at a pause."""
    if isinstance(error, GraphInterrupt):
        await end(run, "paused")
        if run.caller is None:
            error.__traceback__ = None  # its frames would hold the state in a cycle
            _show_pause(run, tuple(error.args[0]))
            if run.span is not None:
                await run.span.paused(run, run.state.interrupts)
        else:
            run.caller.note_raised()
        return run.caller is None
    if isinstance(error, GraphBubbleUp):
        # A worker that is stopped before it has claimed the thread leaves it as it was.
        untouched = (
            run.options.started_by_worker and run.journal is not None and not run.journal.claimed
        )
        await end(run, None if untouched else "stopped")
    elif isinstance(error, Exception) and not (run.state.group and run.state.group.busy):
        await _end_failed(run, error)
    else:
        _stop_tasks(run)
        if not isinstance(error, GeneratorExit):
            await run.io.finish(_wind_down(run, error), wait=not run.root.state.offloaded)
        elif run.journal and run.caller is None and not run.journal.running:
            await run.journal.close(SYNC, Ending("stopped"))  # its event loop is gone
    return False


def _stop_tasks(run: Run) -> None:
    run.state.abandoned = True
    if run.journal is not None and run.caller is None:
        run.journal.leaving = True
    if run.fanout is not None and run.fanout.own is not None:
        run.fanout.own.close()
    if run.state.group is not None:
        run.state.group.cancel()


async def let_go(run: Run, error: BaseException) -> None:
    """Free the thread if an exception from a signal handler has cut the run's ending short."""
    journal = run.journal
    assert journal is not None
    ends_elsewhere = isinstance(error, GeneratorExit) or (run.io.is_async and run.state.abandoned)
    if not (journal.released or ends_elsewhere):
        _stop_tasks(run)
        with suppress(Exception):  # the caller is about to get the first error
            await journal.close(run.io, Ending("stopped") if journal.claimed else None, again=True)


async def _end_failed(run: Run, error: Exception) -> None:
    try:
        if run.journal is not None and not run.journal.claimed:
            await end(run, None)  # a refused call leaves the thread as it was
        elif is_invalid_resume(error):
            await end(run, "paused")
        else:
            await end(run, "error", error)
    except Exception as unsaved:
        if unsaved is not error:
            error.add_note(f"The end of this run could not be saved either: {unsaved}")


async def _wind_down(run: Run, error: BaseException) -> None:
    try:
        if run.state.group is not None:
            await run.state.group.join(run.io)
    finally:
        if isinstance(error, Exception):
            await _end_failed(run, error)
        else:
            await end(run, "stopped" if run.journal and run.journal.claimed else None)


def _show_pause(run: Run, asked: tuple[Interrupt[Any], ...]) -> None:
    run.state.interrupts = asked
    step = run.step
    if writes := step.finished_writes():
        run.show_if_written(step.so_far(), writes)
    elif asked:
        run.state.shown = step.values
    if not asked:
        run.emit("updates", {INTERRUPT: ()}, later=True)
    if run.fanout is not None:
        run.fanout.publish()


def abandon(run: Run, io: IO) -> bool:
    """Stop for a new call, unless waiting for the tasks in flight would block them."""
    calling = CURRENT.get()
    if calling is not None and calling.run.root is run:
        return False
    if run.state.group is not None:
        if run.state.group.busy and not io.is_async and run.state.group.needs_this_thread():
            return False
        run.state.group.drop_waiting()
    run.state.abandoned = True
    if run.fanout is not None and run.fanout.own is not None:
        run.fanout.own.unbound()
    return True
