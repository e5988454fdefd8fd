"""`update_state`: writes checkpoints as if nodes had run."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

from msgspec.structs import replace

from perdure._core import answers, edits, results, state
from perdure._core.step import Step, Task, open_step
from perdure._drive import checkpoints, opening, snapshots
from perdure._drive.attempt import route
from perdure._drive.journal import Journal
from perdure._drive.run import Run
from perdure._drive.scope import TaskScope
from perdure._drive.tasks import storable
from perdure._model.constants import END
from perdure._model.errors import InvalidUpdateError, unknown_checkpoint
from perdure._model.foreign import native
from perdure._model.ids import task_id
from perdure._model.ports import Log
from perdure._model.records import Checkpoint, Ending, Frontier, Saved, TaskKey, TaskRecord
from perdure._model.snapshots import StateUpdate
from perdure._plan.plan import Node, Plan

AS_INPUT, AS_COPY = "__input__", "__copy__"


async def update(
    run: Run, log: Log, root: Plan, id: str | None, supersteps: Sequence[Sequence[StateUpdate]]
) -> dict[str, Any]:
    """Apply all supersteps or none. Returns the config of the last new checkpoint."""
    edit = partial(_edit, id=id, supersteps=supersteps)
    journal = await run.claim(log, root, edit)
    try:
        await edit(run, journal)
        await journal.close(run.io, _ending(run, journal))
    except BaseException:
        await journal.close(run.io, None, again=True)
        raise
    return snapshots.config_of(journal.thread_id, run.step.checkpoint, run.step.checkpoint.id)


async def _edit(
    run: Run, journal: Journal, id: str | None, supersteps: Sequence[Sequence[StateUpdate]]
) -> None:
    run.adopt(user_id=journal.writer.thread.owner)
    saved = await journal.load(run.io, run.ns, id)
    if saved is None and id is not None:
        raise unknown_checkpoint(journal.thread_id, run.ns, id)
    rewound = id is not None and id != await journal.newest(run.io, run.ns)
    if saved is not None:
        run.lineage = saved.checkpoint.lineage
    for updates in supersteps:
        await _superstep(run, journal, saved, [StateUpdate(*u) for u in updates], rewound)
        saved, rewound = Saved(run.step.checkpoint, run.step.records or {}), False


def _ending(run: Run, journal: Journal) -> Ending:
    thread = journal.writer.thread
    if run.ns:
        return Ending(
            "done" if thread.status == "done" else "paused", None, thread.wake_at, thread.asked_at
        )
    wake_at = None
    if thread.wake_at is not None:  # not if it was cancelled
        wake_at = answers.waking_time(task.record for task in run.step.tasks)
    # At once, since a signal may have come. The worker runs nothing that is not due.
    if not run.step.tasks:
        return Ending("done")
    return Ending("paused", None, wake_at and 0.0, thread.asked_at)


async def _superstep(
    run: Run, journal: Journal, saved: Saved | None, updates: list[StateUpdate], rewound: bool
) -> None:
    updates = [update._replace(values=native(update.values)) for update in updates]
    values, as_node, _ = updates[0]
    clears = as_node == END and values is None
    if len(updates) > 1 and (clears or as_node in (AS_INPUT, AS_COPY)):
        raise InvalidUpdateError(f"An update as {as_node!r} must be alone in its superstep.")
    if len(updates) > 1 and any(update.as_node is None for update in updates):
        raise InvalidUpdateError("as_node is required when applying multiple updates.")
    if as_node == AS_INPUT:
        opening.begin(run, saved, values, rewound)
    elif as_node == AS_COPY:
        _copy(run, saved)
        if isinstance(values, list) and values:
            nested = [StateUpdate(*item[:2]) for item in values]
            await _act(run, journal, Saved(run.step.checkpoint, {}), nested, False)
    elif clears:
        step = _step(run, saved, ())
        step = step if rewound else opening.flattened(step)
        settled, finished = edits.settle(step, ())
        _follow(run, saved, edits.clear(step, settled, finished), rewound)
    else:
        await _act(run, journal, saved, updates, rewound)


def _step(run: Run, saved: Saved | None, given: Any) -> Step:
    if saved is not None:
        return opening.step_to_write_on(run, saved)
    blank = Checkpoint("", run.ns, None, -1, "input", state.seed(run.plan, given), Frontier())
    return open_step(run.plan, blank)


def _to_edit(step: Step, rewound: bool) -> Step:
    """The unfinished tasks of an eager step get new keys, and so would repeat their effects."""
    if step.branches is None:
        return step
    if rewound:
        return _as_superstep(open_step(step.plan, step.checkpoint))
    if (flat := opening.flattened(step)) is not step:
        begun = {TaskKey.of(key).top for key in step.records or () if TaskKey.of(key).is_child}
        for task in (t for t in step.tasks if not t.done and (t.key in begun or t.node.subgraph)):
            raise InvalidUpdateError(
                f"Node {task.node.name!r} is under way in an eager branch, and an edit would "
                "make it repeat its calls. Nothing was changed. Pass Command(update=...) to invoke."
            )
    return _as_superstep(flat)


def _as_superstep(step: Step) -> Step:
    """With a task for all of its frontier, even for a node that would wait for another."""
    plain = copy(step.plan)
    plain.reach = None
    return replace(open_step(plain, step.checkpoint, step.records), plan=step.plan)


def _follow(run: Run, saved: Saved | None, edited: edits.Edited, rewound: bool) -> None:
    checkpoint = checkpoints.draft(run, saved.checkpoint if saved else None, "update", *edited[:2])
    checkpoint.step, checkpoint.carried = max(checkpoint.step, 0), edited.carried
    checkpoints.branch(run, checkpoint, rewound)


def _copy(run: Run, saved: Saved | None) -> None:
    """A sibling of the checkpoint, from which its step can run afresh."""
    if saved is None:
        raise InvalidUpdateError("Cannot copy a non-existent checkpoint: the thread is empty.")
    step, old = opening.step_to_write_on(run, saved), saved.checkpoint
    copy = checkpoints.draft(run, old, "fork", step.values, step.frontier)
    copy.parent, copy.carried = old.parent, old.carried
    checkpoints.branch(run, copy, rewound=True)


async def _act(
    run: Run, journal: Journal, saved: Saved | None, updates: list[StateUpdate], rewound: bool
) -> None:
    plan, writers = run.plan, saved.checkpoint.writers if saved else ()
    nodes = [edits.acting_node(plan, update.as_node, writers) for update in updates]
    parsed = [results.interpret(plan, n, u.values) for n, u in zip(nodes, updates, strict=True)]
    step = _step(run, saved, {key for writes, _ in parsed for key, _ in writes})
    step = _to_edit(step, rewound)
    values = step.values
    finished: list[Task] = []
    if not rewound:  # an old checkpoint's results belong to the branch that it already has
        values, finished = edits.settle(step, [node.name for node in nodes])
    run.step = open_step(plan, replace(step.checkpoint, values=values))
    run.state.stop = step.checkpoint.step + run.limit + 2
    acts: list[tuple[Node, TaskRecord]] = []
    open_tasks = [task for task in step.listed() if not task.done]
    for node, (writes, goto), update in zip(nodes, parsed, updates, strict=True):
        writes = state.stamp(plan, writes)
        if node.routers:
            scope = TaskScope(run, run.step, Task(node, node.name), node, run.io, node.name)
            scope.attempt.outcome = (update.values, ())
            goto += await route(scope, writes)
        acts.append((node, TaskRecord(node.name, True, writes, goto)))
        task = _stood_in_for(step, open_tasks, node, update.task_id)
        if task is not None and saved is not None and not rewound:
            if update.as_node or update.task_id:  # or a node that loops on itself is only edited
                open_tasks.remove(task)
            prior = task.record or TaskRecord(node.name)
            record = replace(acts[-1][1], questions=prior.questions, receipts=prior.receipts)
            journal.record(step.checkpoint, task.key, storable(run, record))
    _follow(run, saved, edits.edit(step, values, finished, acts), rewound)
    if not rewound and (restarted := edits.restarted(open_tasks, run.step)):
        nested = await journal.writer.with_origin(run.io, step.checkpoint.id)
        kept = edits.kept_work(step, restarted, nested)
        run.step = open_step(plan, run.step.checkpoint, kept or None)
        for key, record in kept.items():
            journal.record(run.step.checkpoint, key, record)


def _stood_in_for(step: Step, tasks: list[Task], node: Node, id: str | None) -> Task | None:
    """The task whose result the update is, as history will show it."""
    for task in tasks:
        if task_id(step.checkpoint.id, task.key) == id if id else task.node.name == node.name:
            return task
    return None
