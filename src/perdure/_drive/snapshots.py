"""`get_state` and `get_state_history`: stored checkpoints as users see them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from perdure._core import state
from perdure._core.answers import in_order
from perdure._core.step import Step, Task, open_step
from perdure._model import namespaces
from perdure._model.constants import CONF
from perdure._model.errors import unknown_checkpoint
from perdure._model.ids import created_at, task_id
from perdure._model.ports import IO, Reader
from perdure._model.records import Answer, Checkpoint, Saved, Write, matches, public_metadata
from perdure._model.snapshots import PregelTask, StateSnapshot
from perdure._plan.plan import Plan

_PAGE = 200


class Place(NamedTuple):
    """A namespace of a thread, and the plan of the graph that writes it."""

    thread_id: str
    ns: str
    plan: Plan
    declared: bool = True  # False if that graph is unknown, and `plan` is the root's


def locate(root: Plan, thread_id: str, ns: str) -> Place:
    plan, graph = root, None
    for name in namespaces.node_names(ns) if ns else ():
        graph = plan.node(name).subgraph
        if graph is None:
            return Place(thread_id, ns, root, declared=False)
        plan = graph._plan
    lasts = graph is not None and graph.checkpointer is True
    return Place(thread_id, namespaces.without_ids(ns) if lasts else ns, plan)


def step_of(plan: Plan, saved: Saved) -> Step:
    if plan.renamed or plan.migrations:
        from perdure._core.upgrades import upgrade

        saved = upgrade(plan, saved)
    state.complete(plan, saved.checkpoint.values)
    return open_step(plan, saved.checkpoint, saved.records)


async def get_state(
    io: IO, reader: Reader, root: Plan, place: Place, id: str | None, subgraphs: bool
) -> StateSnapshot | None:
    saved = await reader.load(io, place.ns, id)
    if saved is None:
        if id is not None:
            raise unknown_checkpoint(place.thread_id, place.ns, id)
        return None
    shot = of_step(step_of(place.plan, saved), place.thread_id, live=id is None)
    if not subgraphs:
        return shot
    tasks = []
    for task in shot.tasks:
        if task.state is not None:
            inner = locate(root, place.thread_id, task.state[CONF]["checkpoint_ns"])
            found = await get_state(io, reader, root, inner, None, True)
            unstarted = {CONF: {"thread_id": place.thread_id, "checkpoint_ns": inner.ns}}
            task = task._replace(state=found or empty(unstarted))
        tasks.append(task)
    return shot._replace(tasks=tuple(tasks))


class History:
    """The checkpoints of one namespace, newest first, fetched a page at a time."""

    def __init__(
        self,
        reader: Reader,
        place: Place,
        only: str | None,
        wanted: Mapping[str, Any] | None,
        before: str | None,
        limit: int | None,
    ) -> None:
        self._reader, self._place, self._wanted = reader, place, wanted
        self._only, self._before, self._left = only, before, limit

    async def page(self, io: IO) -> Iterator[StateSnapshot] | None:
        place, left = self._place, self._left
        if left is not None and left <= 0:
            return None
        if self._only is not None:
            self._left = 0
            shot = await get_state(io, self._reader, place.plan, place, self._only, False)
            return iter([shot] if shot and matches(shot.metadata or {}, self._wanted) else [])
        size = _PAGE if left is None or self._wanted else min(left, _PAGE)
        entries = await self._reader.page(io, place.ns, self._before, size)
        if not entries:
            return None
        self._before = entries[-1].id
        kept = [entry for entry in entries if matches(entry.metadata, self._wanted)][:left]
        self._left = 0 if len(entries) < size else left and left - len(kept)
        return (of_step(step_of(place.plan, e.read()), place.thread_id, live=False) for e in kept)


async def answers(io: IO, reader: Reader) -> list[Answer]:
    found: list[Answer] = []
    before = None
    while entries := await reader.page(io, "", before, _PAGE):
        before = entries[-1].id
        found += (a for e in entries for r in e.read().records.values() for a in r.receipts)
    return in_order(found)


def empty(config: dict[str, Any]) -> StateSnapshot:
    return StateSnapshot({}, (), config, None, None, None, (), ())


def of_step(step: Step, thread_id: str, live: bool, as_added: bool = True) -> StateSnapshot:
    """A `live` snapshot shows the thread as it is now, finished tasks of an open step included.

    Otherwise it is the record of one checkpoint. With `as_added`, nodes are listed in the order
    in which they were added to the graph, and not by name.
    """
    plan, checkpoint, values, conflict = step.plan, step.checkpoint, step.values, None
    if live and step.finished_writes():
        try:
            values = step.so_far()
        except Exception as error:
            conflict = repr(error)
    listed = step.listed()
    if step.branches is not None and not live:  # the others ran in the next step
        listed = [task for task in listed if task.record or not step.branches.depth_of(task)]
    if as_added and len(step.frontier.nodes) > 1 and step.branches is None:
        order = {name: n for n, name in enumerate(plan.nodes)}
        listed = sorted(listed, key=lambda t: -1 if t.send else order.get(t.node.name, len(order)))
    tasks = tuple(_task(step, task, thread_id, live, conflict) for task in listed)
    # A step that cannot close, or has yet to, must not pass for a finished thread.
    over = [t for t in listed if t.done and (live or t.key in (checkpoint.carried or ()))]
    is_over = set(over).__contains__
    waiting = [task for task in listed if not is_over(task)]
    return StateSnapshot(
        values=state.read(plan, plan.state, values),
        next=tuple(task.node.name for task in waiting or listed),
        config=config_of(thread_id, checkpoint, checkpoint.id),
        metadata=public_metadata(checkpoint),
        created_at=checkpoint.created_at or created_at(checkpoint.id),
        parent_config=config_of(thread_id, checkpoint, p) if (p := checkpoint.parent) else None,
        tasks=tasks,
        interrupts=tuple(asked for task in tasks for asked in task.interrupts),
    )


def config_of(thread_id: str, checkpoint: Checkpoint, id: str) -> dict[str, Any]:
    located = {"thread_id": thread_id, "checkpoint_ns": checkpoint.ns, "checkpoint_id": id}
    if parents := checkpoint.lineage.parents:
        return {CONF: {**located, "checkpoint_map": {**parents, checkpoint.ns: id}}}
    return {CONF: located}


def _task(step: Step, task: Task, thread_id: str, live: bool, conflict: str | None) -> PregelTask:
    name, record, view = task.node.name, task.record, step.plan.state
    id = task_id(step.checkpoint.id, task.key)
    inner = None
    if task.node.subgraph is not None:
        ns = namespaces.join(step.checkpoint.ns, f"{task.key.partition(':')[0]}:{id}")
        inner = {CONF: {"thread_id": thread_id, "checkpoint_ns": ns}}
    if record is None:
        return PregelTask(id, name, task.path, state=inner)
    result: Any = None
    if record.done or record.unrouted:
        result = by_key(record.writes, view.keys)
        result = result.get(view.keys[0]) if view.bare else result
    error = record.error.summary if record.error else conflict if record.writes else None
    questions = record.pending() if live else record.questions
    asked = tuple(question.interrupt for question in questions)
    return PregelTask(id, name, task.path, error, asked, inner, result)


def by_key(writes: Iterable[Write], keys: Container[str]) -> dict[str, Any]:
    grouped: dict[str, Sequence[Any]] = {}
    for key, value in writes:
        if key in keys:
            grouped[key] = [*grouped.get(key, ()), value]
    return {key: v[0] if len(v) == 1 else {"$writes": v} for key, v in grouped.items()}
