"""How an attempt at a queued run ends, and what the queue is told of that."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from perdure._drive.recovery import ConfigWithheld, NotDue
from perdure._io.aio import ASYNC
from perdure._model.errors import (
    CrashesWorkersError,
    GraphDrained,
    RunTimeoutError,
    StaleRunError,
    StorageError,
    ThreadBusyError,
    ThreadMovedError,
    UnknownInterruptError,
    UnstorableValueError,
)
from perdure._model.records import failure_of
from perdure._model.runtime import RunControl
from perdure._storage.log import RowLog
from perdure._storage.queue import ending
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.queue.settling import RunOutcome
from perdure._storage.tables import busy
from perdure._threads import failures
from perdure.worker import children
from perdure.worker.attempt import Attempt, FailedEarlier
from perdure.worker.graphs import logger
from perdure.worker.ports import Outcome

RUN_TIMEOUT = "BG_JOB_TIMEOUT_SECS"  # the variable, as LangGraph's server names it

_POLL = 0.02
_LAST_WORDS = 1.0  # seconds for which a run that is over its time limit may wind down
_NOT_THE_RUNS = (StorageError, ThreadBusyError, StaleRunError)  # exactly these: it is tried again


class Cancelled(GraphDrained):
    """As opposed to a run that its worker hands back."""


def is_handed_back(drained: GraphDrained, worker: RunControl) -> bool:
    """Whether the run is left for another worker, and is not cancelled."""
    return worker.drain_requested and not isinstance(drained, Cancelled)


async def in_time(task: asyncio.Task[Any], limit: float | None) -> Any:
    """Unlike `asyncio.timeout`, it does not wait for good for a node that will not stop."""
    if limit is None:
        return await task
    try:
        ended, _ = await asyncio.wait([task], timeout=limit)
    except asyncio.CancelledError:
        task.cancel()
        return await task
    if ended:
        return task.result()
    task.cancel()
    stopped, _ = await asyncio.wait([task], timeout=_LAST_WORDS)
    if stopped and not task.cancelled():
        return task.result()
    raise RunTimeoutError(
        f"The run was stopped at the server's limit of {limit:g} seconds ({RUN_TIMEOUT}). "
        "Its finished steps are kept, and a run without input goes on from there."
    )


async def settle(
    log: RowLog, attempt: Attempt, work: Callable[[], Awaitable[RunOutcome]], worker: RunControl
) -> Outcome:
    """Do `work`, and then end the run, park it or put it back."""
    try:
        queued = attempt.queued
        outcome = (
            ending.INTERRUPTED if queued.cancel else await _outcome(log, attempt, work, worker)
        )
        if outcome is not None and queued.spawn_id and attempt.request.get("budgeted"):
            outcome = await ASYNC.blocking(children.with_use, log, queued, outcome)
        if outcome is not None and outcome.status != "pending":
            status = {"success": attempt.status, "interrupted": "cancelled"}.get(outcome.status)
            await attempt.publish("end", {"status": status or "error"})
        if not await _shares_commit(log, attempt, outcome):
            await attempt.publisher.drain()
            await ASYNC.blocking(lambda: ending.finish(log, _as_held(log, attempt), outcome))
    except (*_NOT_THE_RUNS, GraphDrained) as error:
        if attempt.claimed:
            await ASYNC.blocking(log.queue.release, _as_held(log, attempt))
        if isinstance(error, StorageError):
            raise
        return "taken"
    finally:
        if attempt.writer is not None:
            attempt.writer.drop_token()
    return "ran" if attempt.claimed or not (outcome and outcome.status == "pending") else "put off"


async def _shares_commit(log: RowLog, attempt: Attempt, outcome: RunOutcome | None) -> bool:
    """The usual endings need no more reading."""
    is_usual = outcome is not None and outcome.status in ("success", "pending")
    if outcome is None or not (is_usual and attempt.claimed and await attempt.end(outcome)):
        return False
    if attempt.thread.temporary and outcome.status == "success" and not outcome.keeps_request:
        await ASYNC.blocking(ending.clear_temporary, log, attempt.queued.thread_id)
    return True


def _as_held(log: RowLog, attempt: Attempt) -> QueuedRun:
    """A claim may have been committed although its run was stopped before it learnt so."""
    queued, writer = attempt.queued, attempt.writer
    if attempt.claimed:
        return queued._replace(attempts=queued.attempts + 1)
    current = log.queue.get(queued.run_id)
    return current if current and writer and current.holder == writer.run else queued


async def _outcome(
    log: RowLog, attempt: Attempt, work: Callable[[], Awaitable[RunOutcome]], worker: RunControl
) -> RunOutcome | None:
    """None if the run is to be deleted. Raises if it should be tried again."""
    try:
        try:
            return await work()
        except BaseException:
            await attempt.close()
            raise
    except NotDue:
        if attempt.queued.attempts:  # its thread has been used since it was read
            raise busy(attempt.queued.thread_id) from None
        return None
    except GraphDrained as drained:
        if is_handed_back(drained, worker):
            raise
    except Exception as error:
        is_left = isinstance(error, ConfigWithheld) and not attempt.queued.assistant_id
        if is_left or type(error) in _NOT_THE_RUNS:
            raise
        return await _failed(log, attempt, error)
    # A sync node cannot be stopped, and the thread is the run's until that has returned.
    while attempt.claimed and attempt.writer and not attempt.writer.is_closed:
        await asyncio.sleep(_POLL)
    return ending.INTERRUPTED


async def _failed(log: RowLog, attempt: Attempt, error: Exception) -> RunOutcome:
    run, request = attempt.queued, attempt.request
    by_operator = not (request.get("user") or request.get("guest"))
    if isinstance(error, FailedEarlier):
        logger.error(
            "Run %s of thread %r failed: %s", run.run_id, run.thread_id, error.args[0].summary
        )
        return RunOutcome(
            "error", error=log.rows.pack(failures.record_of_stored(error.args[0], by_operator))
        )
    logger.error("Run %s of thread %r failed.", run.run_id, run.thread_id, exc_info=error)
    status = "timeout" if isinstance(error, RunTimeoutError) else "error"
    left = attempt.writer and attempt.writer.release
    if (
        attempt.writer
        and left
        and left.status == "error"
        and left.wake_at is not None
        and not run.assistant_id
    ):
        return RunOutcome("pending", token=attempt.writer.run)  # for its retry
    outcome = RunOutcome(status, error=_packed(log, attempt, error, by_operator))
    if isinstance(error, CrashesWorkersError):
        await ASYNC.blocking(log.park, run.thread_id, str(error))
        return outcome
    refusals = (
        UnknownInterruptError,
        ThreadMovedError,
        *[PermissionError] * ("command" in request),
    )
    if attempt.claimed or isinstance(error, refusals):  # the thread says so itself, or is as it was
        return outcome
    return outcome._replace(start_error=log.sealed_failure(failure_of(error)))


def _packed(log: RowLog, attempt: Attempt, error: Exception, by_operator: bool) -> bytes:
    """A handle in another process raises the exception itself, if that can be stored."""
    record = failures.record_of(error, by_operator)
    if not attempt.queued.assistant_id:
        classes = attempt.run.plan.classes if attempt.run else {}
        with suppress(UnstorableValueError):
            return log.rows.pack_value({**record, "raised": error}, classes, "the error")
    return log.rows.pack(record)
