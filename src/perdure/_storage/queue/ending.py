"""Ends a queued run, and leaves its thread as that ending demands. It needs no graph's code."""

from __future__ import annotations

from contextlib import suppress

from perdure._model.constants import CONF
from perdure._model.errors import ThreadBusyError
from perdure._storage import live, retention
from perdure._storage.log import RowLog
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.queue.settling import RunEnding, RunOutcome, settle

INTERRUPTED = RunOutcome("interrupted")


def is_held(log: RowLog, run: QueuedRun) -> bool:
    """Whether a live worker is on the run."""
    holder = run.holder if run.status == "running" else None
    return holder is not None and live.is_alive(log.tables, holder)


def cancel(log: RowLog, run: QueuedRun, action: str = "interrupt") -> bool:
    """False if the run is over. If a worker is on it, that one ends it."""
    if not log.queue.cancel(run, action):
        return False
    if (marked := log.queue.get(run.run_id)) is None or marked.over:
        log.events.tell_ended(run.run_id)
    elif is_held(log, marked):
        log.tell_cancelled(marked.holder)
    else:
        finish(log, marked, INTERRUPTED)
    return True


def finish(log: RowLog, run: QueuedRun, outcome: RunOutcome | None) -> None:
    """Without an outcome, the run is deleted. Nothing happens if another worker has taken it."""
    queue, thread_id = log.queue, run.thread_id
    while (now := queue.get(run.run_id)) and not now.over and now.attempts == run.attempts:
        if now.cancel and outcome and outcome.status == "pending":
            outcome = INTERRUPTED
        if run.attempts and outcome and outcome.status in ("interrupted", "timeout"):
            _stop_thread(log, now)
        if now.cancel == "rollback":
            with suppress(ThreadBusyError):
                retention.delete_runs_of(log, thread_id, {run.run_id})
            outcome = None
        row = log.tables.thread(thread_id)
        goes_on = bool(run.attempts) and row is not None and row.wake_at is not None
        if outcome is None:
            if not queue.discard(now):
                continue
            queue.outcomes["interrupted"] += 1
            log.events.tell_ended(run.run_id)
        else:
            keeps = goes_on or outcome.keeps_request or outcome.status in ("error", "timeout")
            ending = RunEnding(now, outcome._replace(keeps_request=keeps))
            if not settle(log, (), [ending])[0].was_as_read:
                continue
        if row is not None and row.temporary and not goes_on:
            clear_temporary(log, thread_id)
        return


def clear_temporary(log: RowLog, thread_id: str) -> None:
    with suppress(ThreadBusyError):
        log.delete(thread_id, "log")  # its client is yet to read the output


def _stop_thread(log: RowLog, run: QueuedRun) -> None:
    """Or a worker would go on with it. Whatever has used the thread since is left alone."""
    # A stuck node may still hold it, and then stops when it returns.
    is_stuck = log.tables.cancel(run.thread_id, run.holder or 0) and run.holder in live.holders
    if (row := log.tables.thread(run.thread_id)) is None:
        return
    if log.settings_of(row).get(CONF, {}).get("run_id") != run.run_id:
        return
    if not is_stuck and (row.status == "running" or row.wake_at is not None):
        with suppress(ThreadBusyError), log.editing(run.thread_id) as writer:
            if writer.stored_settings().get(CONF, {}).get("run_id") == run.run_id:
                writer.thread.stop()
    log.cancel_children(run.thread_id)
