"""Takes a task of a step to its outcome, and records that."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perdure._core import branches, outcome, state
from perdure._core.step import Step, Task
from perdure._drive import effect_failures, events, observer, recovery
from perdure._drive.attempt import RouterFailed, attempt, input_of, is_failure, retried
from perdure._drive.scope import Role, TaskScope
from perdure._model.control import Command
from perdure._model.errors import (
    GraphBubbleUp,
    GraphInterrupt,
    NodeError,
    ParentCommand,
    StaleRunError,
    StorageError,
    UnstorableValueError,
    is_invalid_resume,
)
from perdure._model.fingerprints import data_digest
from perdure._model.records import TaskRecord, failure_of, total_usage

if TYPE_CHECKING:
    from perdure._drive.run import Run


async def perform(run: Run, task: Task, lone: bool, step: Step | None = None) -> None:
    """Leaves a record in `task.record`, and raises what stopped the task, a pause included.

    A `lone` task is the last of its step, so its record is committed with the next checkpoint.
    `step` is the run's step as this task sees it.
    """
    scope = TaskScope(run, step or run.step, task, task.node, run.io, task.key)
    journal, prior, cached = run.journal, task.record, False
    began = monotonic() if observer.installed else None
    if run.options.started_by_worker and prior is not None:
        await recovery.leave_if_idle(run, prior)
    try:
        if prior is not None and prior.handoff is not None:
            raise ParentCommand(prior.handoff)
        work = admit(scope, is_step=True) if run.options.budget and task.node.action else None
        if task.node.plain:
            record = await attempt(scope, final=lone)
        else:
            record, cached = await _with_policies(scope)
        if run.plan.reach is not None and task.node.action is not None:
            branches.check_declared(run.plan, task.node.name, record.goto)
        save(scope, record if task.record is None else outcome.with_history(record, task.record))
        if work is not None:
            run.metered().count_run(work)
    except BaseException as raised:
        error = await _record_stop(scope, raised, lone)
        if error is raised:
            raise
        raise error from error.__cause__
    finally:
        if began is not None and observer.installed and task.node.action:
            observer.installed.node_ended(run.plan.label, task.node.name, monotonic() - began)
    if journal is not None and (not lone or journal.suspended):
        await journal.commit(run.io)
    if run.modes:
        events.finished(scope, record, cached=cached, later=lone)
    if scope._config is not None or scope.model_watcher or scope.attempt.made is not None:
        scope.end(is_last=lone)


def admit(scope: TaskScope, is_step: bool) -> str | None:
    """Pause if the budget is spent. Returns what `repeats` is to count the task as."""
    run, work = scope.run, None
    if run.options.budget is not None and run.options.budget.repeats is not None:
        work = data_digest((run.plan.label, scope.node.name, input_of(scope)))[:12]
    run.metered().admit(scope, work, is_step)
    return work


def save(scope: TaskScope, record: TaskRecord) -> None:
    run = scope.run
    if run.journal is not None:
        run.journal.record(scope.step.checkpoint, scope.key, storable(run, record))
    scope.task.record = record


def storable(run: Run, record: TaskRecord) -> TaskRecord:
    plan = run.plan
    if plan.stamps:
        state.stamp(plan, record.writes)
    if plan.version is not None:
        record.version = plan.version
    if plan.untracked:
        writes = [write for write in record.writes if write[0] not in plan.untracked]
        return replace(record, writes=writes, goto=state.tracked_targets(plan, record.goto))
    return record


async def _with_policies(scope: TaskScope) -> tuple[TaskRecord, bool]:
    """The task's record, and whether it came from the cache."""
    prior = scope.task.record
    if prior is not None and prior.handled:
        assert prior.error is not None
        return await _handle(scope, RuntimeError(prior.error.summary)), False
    try:
        if scope.node.cache is None or scope.run.setup.cache is None:
            return await retried(scope), False
        from perdure._drive.caching import cached

        return await cached(scope)
    except (Exception, RouterFailed) as raised:
        error = raised.error if isinstance(raised, RouterFailed) else raised
        if scope.node.handler is None or not is_failure(error):
            raise
    # Recorded first, so that a crash in the handler does not run the node again.
    prior = scope.task.record or TaskRecord(scope.node.name)
    failed = TaskRecord(
        scope.node.name, error=failure_of(error), handled=True, id_checkpoint=prior.id_checkpoint
    )
    usage, scope.usage = total_usage(prior.usage, scope.usage), None
    save(scope, replace(failed, answers=prior.answers, receipts=prior.receipts, usage=usage))
    if scope.run.journal is not None:
        await scope.run.journal.commit(scope.io)
    return await _handle(scope, error), False


async def _handle(failed: TaskScope, error: BaseException) -> TaskRecord:
    assert failed.node.handler is not None
    key = f"{failed.key}|handler"
    scope = TaskScope(failed.run, failed.step, failed.task, failed.node.handler, failed.io, key)
    scope.role = Role(stand_in_for=failed, error=NodeError(failed.node.name, error))
    failed.attempt.answered, failed.attempt.told_results = None, ()
    try:
        return replace(await retried(scope), handled=True)
    finally:
        failed.attempt.answered, failed.usage = scope.attempt.answered, scope.usage


async def _record_stop(scope: TaskScope, raised: BaseException, lone: bool) -> BaseException:
    """Record why the task did not finish. Returns the exception for the run to act on."""
    run, prior = scope.run, scope.task.record or TaskRecord(scope.node.name)
    error, record = raised, prior
    if isinstance(raised, RouterFailed):
        error, record = raised.error, outcome.with_history(raised.record, prior)
    if run.caller is None and isinstance(error, Exception):
        with suppress(StaleRunError, StorageError):  # saving its record finds the same
            effect_failures.settle(scope, error if is_failure(error) else None)
    if isinstance(error, GraphInterrupt):
        record = outcome.paused(record, error.args[0], scope.questions, scope.root is scope)
    elif isinstance(error, ParentCommand):
        error, record = _handed_off(scope, record, error.args[0])
    elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
        record = _failed(scope, record, error)
    if record is prior:
        return error
    record.usage = total_usage(prior.usage, scope.usage)
    try:
        save(scope, record)
    except UnstorableValueError as unstorable:
        error, record = unstorable, _failed(scope, prior, unstorable)
        save(scope, record)
    except Exception:
        if not isinstance(error, GraphBubbleUp):
            return error  # the log's own failure will surface when the run ends
        raise
    if run.journal is not None and not lone and isinstance(error, Exception):
        await run.journal.commit(run.io)
    if run.modes:
        events.stopped(scope, error, later=lone)
    return error


def _handed_off(
    scope: TaskScope, record: TaskRecord, command: Command[Any]
) -> tuple[ParentCommand, TaskRecord]:
    if command.graph != Command.PARENT:
        return ParentCommand(command), record
    caller = scope.run.caller
    addressed = dataclasses.replace(command, graph=caller.top.ns if caller else "")
    return ParentCommand(addressed), record if record.handoff else replace(record, handoff=command)


def _failed(scope: TaskScope, record: TaskRecord, error: Exception) -> TaskRecord:
    reopen(scope)
    failure = None
    if not is_invalid_resume(error):
        error.add_note(f"During task with name {scope.node.name!r} and id {scope.id!r}")
        failure = failure_of(error)
    return outcome.failed(record, failure, scope.questions, scope.root is scope)


def reopen(scope: TaskScope) -> None:
    """The task failed, perhaps because of its last answer: let a new answer replace that one."""
    for question in (*scope.attempt.told_results, *filter(None, [scope.attempt.answered])):
        scope.questions.reopened[question.interrupt.id] = question
