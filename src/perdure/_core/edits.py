"""`update_state`: a step in which a person's values stand in for the results of nodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from perdure._core import frontier as frontiers
from perdure._core import state
from perdure._core.state import Values
from perdure._core.step import Step, Task, fires
from perdure._model.constants import MISSING
from perdure._model.errors import InvalidUpdateError, nearest
from perdure._model.records import Frontier, TaskRecord, Write, leftover_key, send_key
from perdure._plan.plan import Node, Plan


class Edited(NamedTuple):
    values: Values
    frontier: Frontier
    carried: dict[str, TaskRecord]  # finished tasks that the new step would otherwise repeat


def acting_node(plan: Plan, as_node: str | None, writers: Sequence[str]) -> Node:
    if as_node is None:
        if len(writers) > 1:
            raise InvalidUpdateError(
                f"Ambiguous update, specify as_node: {', '.join(writers)} ran together last."
            )
        as_node = writers[0] if writers else plan.entry
    if as_node not in plan.nodes:
        raise InvalidUpdateError(f"Node {as_node} does not exist. {nearest(as_node, plan.nodes)}")
    return plan.nodes[as_node]


def settle(step: Step, acting: Collection[str]) -> tuple[Values, list[Task]]:
    """The values with the work that `step` has finished, and the tasks that did it.

    Tasks apply one by one, so that an edit can repair a write conflict. Writes that their
    reducer refuses are dropped if the edit acts as their node.
    """
    values, finished = step.values, []
    for task in step.tasks:
        if task.record is None or not (task.done or task.record.unrouted):
            continue
        try:
            values = state.preview(step.plan, values, task.record.writes)
        except Exception as error:
            if task.node.name in acting:
                continue
            error.add_note(f"To discard this write, pass as_node={task.node.name!r}.")
            raise
        finished.append(task)
    return values, finished


def edit(
    step: Step,
    values: Values,
    finished: Sequence[Task],
    acts: Sequence[tuple[Node, TaskRecord]],
) -> Edited:
    """Apply `acts` after `settle`. Unfinished tasks are dropped unless they are triggered again."""
    plan, old = step.plan, step.frontier
    writes: list[Write] = [write for _, record in acts for write in record.writes]
    fired = [fires(node, record) for node, record in acts]
    # No task of the step is run, so what joins and deferred nodes have collected stays.
    waiting = old._replace(deferred=tuple(name for name in old.deferred if name in plan.nodes))
    frontier = _keep_released(plan, old, frontiers.advance(plan, waiting, fired), fired)
    carried: dict[str, TaskRecord] = {}
    over = []
    for task in finished:
        assert task.record is not None
        if key := _successor_key(task, frontier, carried):
            carried[key] = replace(task.record, writes=(), questions=(), usage=None)
        elif task.done:
            over.append(fires(task.node, task.record))
    if over:
        frontier = _keep_released(plan, old, frontiers.advance(plan, waiting, fired + over), fired)
    return Edited(state.apply(plan, values, writes), frontier, carried)


def clear(step: Step, values: Values, finished: Sequence[Task]) -> Edited:
    """End the step after `settle`, dropping the tasks that have not finished."""
    plan = step.plan
    fired = [fires(task.node, task.record) for task in finished if task.record and task.done]
    frontier = frontiers.advance(plan, frontiers.spent(plan, step.frontier), fired)
    return Edited(state.apply(plan, values, ()), frontier, {})


def restarted(dropped: Sequence[Task], new: Step) -> list[Task]:
    """The unfinished tasks that an edit triggers again."""
    again = {task.key for task in new.tasks if task.record is None}
    return [task for task in dropped if task.key in again]


def kept_work(
    old: Step, tasks: Sequence[Task], nested: Sequence[TaskRecord]
) -> dict[str, TaskRecord]:
    """What restarted tasks have done to the world, and waited for. `nested` is their subgraphs'.

    They start afresh, but find their effects, the signals that they took, and their deadlines.
    """
    kept: dict[str, TaskRecord] = {}
    calls = {key: call for key, call in (old.records or {}).items() if call.effect or call.origin}
    for task in tasks:
        record = task.record or TaskRecord(task.node.name)
        id_checkpoint = record.id_checkpoint or old.checkpoint.id
        own = {key: call for key, call in calls.items() if key.startswith(f"{task.key}|")}
        unsaved = [call for key, call in calls.items() if key not in own]
        own |= _leftovers(old, task, [*unsaved, *nested])
        effects = {
            key: replace(call, id_checkpoint=id_checkpoint, adopted_by=None, usage=None)
            for key, call in own.items()
        }
        waits = [question for question in record.pending() if question.until or question.signal]
        receipts = [receipt for receipt in record.receipts if receipt.source != "resume"]
        if effects or waits or receipts:
            answers = {receipt.interrupt_id: receipt.answer for receipt in receipts}
            afresh = TaskRecord(record.name, questions=waits, answers=answers, receipts=receipts)
            kept |= {**effects, task.key: replace(afresh, id_checkpoint=id_checkpoint)}
    return kept


def _leftovers(step: Step, task: Task, calls: Sequence[TaskRecord]) -> dict[str, TaskRecord]:
    """Those of `calls` that the subgraphs under `task` made, each in its last state."""
    under = tuple(f"{step.checkpoint.lineage.address}/{task.key}{mark}" for mark in "@|")
    return {
        leftover_key(task.key, call.origin.id): replace(call, usage=None)
        for call in calls
        if call.origin is not None and call.origin.address.startswith(under)
    }


def _keep_released(
    plan: Plan, old: Frontier, new: Frontier, fired: Sequence[frontiers.Fired]
) -> Frontier:
    """A deferred node that was about to run still is, unless the edit triggered it afresh."""
    afresh = frontiers.advance(plan, Frontier(), fired).deferred
    released = {name for name in old.nodes if plan.node(name).defer and name not in afresh}
    return new._replace(nodes=tuple(sorted({*new.nodes, *released})))


def _successor_key(task: Task, frontier: Frontier, taken: Collection[str]) -> str | None:
    """The key of the task in `frontier` that would do the same work as `task`."""
    if task.send is None:
        return task.node.name if task.node.name in frontier.nodes and task.arg is MISSING else None
    for index, send in enumerate(frontier.sends):
        key = send_key(send.node, index)
        if key not in taken and _same(send, task.send):
            return key
    return None


def _same(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except Exception:  # arrays do not compare to a bool
        return repr(one) == repr(other)
