"""The payloads of the stream modes that describe steps and tasks."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from perdure._core import state
from perdure._drive import snapshots
from perdure._drive.attempt import input_of
from perdure._drive.scope import TaskScope
from perdure._io.driver import now
from perdure._model.config import user_metadata
from perdure._model.constants import CONF, INTERRUPT, PUSH, RETURN, TAG_HIDDEN
from perdure._model.control import Interrupt
from perdure._model.errors import GraphBubbleUp, GraphInterrupt
from perdure._model.records import TaskRecord, Write
from perdure._model.snapshots import PregelTask
from perdure._plan.plan import View

if TYPE_CHECKING:
    from perdure._drive.run import Run


def checkpoint(run: Run) -> None:
    if run.journal is None or not ("checkpoints" in run.modes or "debug" in run.modes):
        return
    shot = snapshots.of_step(run.step, run.journal.thread_id, live=False, as_added=False)
    given = {k: v for k, v in run.config[CONF].items() if not k.startswith("__pregel_")}
    given.pop("checkpoint_map", None)
    at, id = run.step.checkpoint, run.journal.stored_parent(run.step.checkpoint)
    parent = id and snapshots.config_of(run.journal.thread_id, at, id)[CONF]
    payload = {
        "config": {CONF: {**given, **shot.config[CONF]}},
        "parent_config": {CONF: {**given, **parent}} if parent else None,
        "values": shot.values,
        "metadata": shot.metadata,
        "next": [task.name for task in shot.tasks],
        "tasks": [_checkpoint_task(task) for task in shot.tasks],
    }
    _describe(run, "checkpoints", "checkpoint", run.step.checkpoint.step, payload, later=True)


def _checkpoint_task(task: PregelTask) -> dict[str, Any]:
    outcome: dict[str, Any] = {"result": task.result} if task.result else {}
    outcome["interrupts"] = tuple(map(_plain, task.interrupts))
    if task.error:
        outcome = {"error": task.error}
    return {"id": task.id, "name": task.name, **outcome, "state": task.state}


def step_begins(run: Run) -> None:
    """Announce the step's tasks, and repeat the updates of those that an earlier run finished."""
    scopes = [TaskScope(run, run.step, t, t.node, run.io, t.key) for t in run.step.listed()]
    for scope in scopes if run.step.branches is None else ():  # or each is, as it starts
        started(scope, later=True)
    for scope in scopes:
        record = (run.step.records or {}).get(scope.key)
        if record is not None and record.done and not _hidden(scope):
            run.emit("updates", _update(run.view, record, cached=True), later=True)


def started(scope: TaskScope, later: bool = False) -> None:
    if _hidden(scope) or not _describes_tasks(scope.run):
        return
    by_edge = scope.parent is None and scope.task.send is None
    payload = {
        "id": scope.id,
        "name": scope.node.name,
        "input": input_of(scope),
        "triggers": scope.node.triggers if by_edge else (PUSH,),
    }
    metadata = user_metadata(scope.metadata())
    if tags := [tag for tag in scope.run.config.get("tags", ()) if not tag.startswith("seq:step")]:
        metadata["tags"] = tags
    if metadata:
        payload["metadata"] = metadata
    _describe(scope.run, "tasks", "task", scope.step.checkpoint.step + 1, payload, later)


def finished(scope: TaskScope, record: TaskRecord, cached: bool, later: bool) -> None:
    if not _hidden(scope):
        if "updates" in scope.run.modes:
            scope.run.emit("updates", _update(scope.run.view, record, cached), later)
        if not cached:
            _result(scope, record.writes, None, (), later)


def stopped(scope: TaskScope, error: BaseException, later: bool) -> None:
    run = scope.run
    if isinstance(error, GraphInterrupt) and (asked := tuple(error.args[0])):
        holds = scope.step.branches is None  # a branch's question takes its answer at once
        run.emit("updates", {INTERRUPT: asked}, later, holds)
        shown = state.read(run.plan, run.view, scope.step.values)
        shown = {**(shown if isinstance(shown, dict) else {}), INTERRUPT: asked}
        run.emit("values", shown, later, holds)
        _result(scope, (), None, asked, later)
    elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
        _result(scope, (), error, (), later)


def _update(view: View, record: TaskRecord, cached: bool) -> dict[str, Any]:
    writes = [(key, value) for key, value in record.writes if key in view.keys or key == RETURN]
    parts: list[Any]
    if view.bare or (writes and writes[-1][0] == RETURN):
        parts = [value for _, value in writes]
    elif len(dict(writes)) < len(writes):
        parts = [{key: value} for key, value in writes]
    else:
        parts = [dict(writes)] if writes else []
    update = {record.name: parts if len(parts) > 1 else next(iter(parts), None)}
    return {**update, "__metadata__": {"cached": True}} if cached else update


def _result(
    scope: TaskScope,
    writes: Sequence[Write],
    error: BaseException | None,
    asked: Sequence[Interrupt[Any]],
    later: bool,
) -> None:
    if _hidden(scope) or not _describes_tasks(scope.run):
        return
    payload = {
        "id": scope.id,
        "name": scope.node.name,
        "error": error,
        "result": snapshots.by_key(writes, (*scope.run.plan.state.keys, RETURN)),
        "interrupts": [_plain(one) for one in asked],
    }
    _describe(scope.run, "tasks", "task_result", scope.step.checkpoint.step + 1, payload, later)


def _describe(run: Run, mode: str, kind: str, step: int, payload: Any, later: bool) -> None:
    pause = bool(payload.get("interrupts")) and run.step.branches is None
    run.emit(mode, payload, later, pause)
    if "debug" in run.modes:
        at = datetime.fromtimestamp(now(), UTC).isoformat()
        described = {"step": step, "timestamp": at, "type": kind, "payload": payload}
        run.emit("debug", described, later, pause)


def _describes_tasks(run: Run) -> bool:
    return "tasks" in run.modes or "debug" in run.modes


def _hidden(scope: TaskScope) -> bool:
    return scope.node.hidden or TAG_HIDDEN in scope.run.config.get("tags", ())


def _plain(asked: Interrupt[Any]) -> dict[str, Any]:
    return {"value": asked.value, "id": asked.id, "response_schema": asked.response_schema}
