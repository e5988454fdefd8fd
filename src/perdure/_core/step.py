"""One superstep: the tasks that start from a checkpoint, and what their results add up to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from perdure._core import frontier as frontiers
from perdure._core import state
from perdure._core.branches import Branches
from perdure._core.state import Values
from perdure._model.constants import MISSING, PULL, PUSH
from perdure._model.control import Send
from perdure._model.records import (
    PATCH,
    Checkpoint,
    Frontier,
    Target,
    TaskRecord,
    Write,
    send_key,
)
from perdure._model.structs import Working
from perdure._plan.plan import Node, Plan


class Task(Working):
    """One run of one node. `arg` is its input, unless that is the state."""

    node: Node
    key: str
    arg: Any = MISSING
    send: Send | None = None
    index: int = 0
    record: TaskRecord | None = None

    @property
    def path(self) -> tuple[Any, ...]:
        return (PULL, self.node.name) if self.send is None else (PUSH, self.index, False)

    @property
    def done(self) -> bool:
        return self.record is not None and self.record.done


class Step(Working):
    """`values` and `frontier` are the checkpoint's, amended by any Command given as input."""

    plan: Plan
    checkpoint: Checkpoint
    values: Values
    frontier: Frontier
    tasks: list[Task]  # in the order in which their writes apply
    records: dict[str, TaskRecord] | None  # what earlier runs recorded; None if the step is new
    applied: Values | None = None
    stand_ins: state.StandIns | None = None
    branches: Branches | None = None  # if it is eager, and has several tasks

    @property
    def is_lone(self) -> bool:
        """Whether it has one task, and will have no other."""
        return len(self.tasks) == 1 and self.branches is None

    @property
    def passive(self) -> bool:
        """Whether none of the user's code runs in it."""
        return self.tasks[0].node.passive and len(self.tasks) == 1

    def listed(self) -> list[Task]:
        """The tasks in the order in which users see them: Sends first."""
        if self.branches is not None:
            return self.branches.in_order()
        pulled = len(self.frontier.nodes)
        return self.tasks[pulled:] + self.tasks[:pulled] if self.frontier.sends else self.tasks

    def seen_by(self, writes: Sequence[Write], final: bool) -> Values:
        """The values with one task's writes. `final` promises that no other write will follow."""
        if not final:
            if self.stand_ins is None and self.frontier.sends:
                self.stand_ins = {}
            return state.preview(self.plan, self.values, writes, self.stand_ins)
        self.applied = state.apply(self.plan, self.values, writes)
        return self.applied

    def finished_writes(self) -> list[Write]:
        """The writes of the nodes that have returned, whether or not the step can close."""
        return [write for task in self.tasks if task.record for write in task.record.writes]

    def so_far(self) -> Values:
        """The values with those writes."""
        if self.branches is not None:
            return self.branches.merged()
        return state.preview(self.plan, self.values, self.finished_writes())

    def as_seen_by(self, task: Task) -> Step:
        """In an eager step, each task has a state and a step number of its own."""
        if self.branches is None:
            return self
        at = replace(self.checkpoint, step=self.checkpoint.step + self.branches.depth_of(task))
        return replace(self, checkpoint=at, values=self.branches.values_for(task), stand_ins=None)

    def close(self) -> tuple[Values, Frontier, Sequence[Write]]:
        """The next checkpoint's values and frontier, and the writes. Every task must be done."""
        if self.branches is not None:
            return self.branches.merged(), self.branches.frontier(), self.finished_writes()
        plan, old, first = self.plan, self.frontier, self.tasks[0].record
        assert first is not None
        if len(self.tasks) == 1 and not (first.handled or old.joins or old.deferred):
            writes, frontier = first.writes, frontiers.after(plan, self.tasks[0].node, first.goto)
        else:
            writes = self.finished_writes()
            fired = [fires(task.node, task.record) for task in self.tasks if task.record]
            frontier = frontiers.advance(plan, frontiers.spent(plan, old), fired)
        values = self.applied or state.apply(plan, self.values, writes)
        if plan.channels and not frontier.nodes:
            state.finish(plan, values)
        return values, frontier, writes


def open_step(
    plan: Plan, checkpoint: Checkpoint, records: dict[str, TaskRecord] | None = None
) -> Step:
    values, frontier = checkpoint.values, checkpoint.frontier
    if records and PATCH in records:
        values, frontier = _amended(plan, values, frontier, records[PATCH])
    tasks = []
    for name in frontier.nodes:
        node = plan.nodes.get(name) or plan.node(name)
        tasks.append(Task(node, node.name, frontier.input if name == plan.entry else MISSING))
    if frontier.sends:
        tasks += _sent(plan, frontier.sends)
    if records or checkpoint.carried or checkpoint.former:
        _find_records(tasks, checkpoint, records or {})
    step = Step(plan, checkpoint, values, frontier, tasks, records)
    if plan.reach is not None and len(tasks) > 1:
        step.branches = Branches(plan, values, frontier, tasks, records or {}, Task)
    return step


def _amended(
    plan: Plan, values: Values, frontier: Frontier, patch: TaskRecord
) -> tuple[Values, Frontier]:
    for write in patch.writes:
        values = state.preview(plan, values, [write])
    return values, frontiers.redirect(plan, frontier, patch.goto) if patch.goto else frontier


def _sent(plan: Plan, sends: Sequence[Send]) -> Iterator[Task]:
    for index, send in enumerate(sends):
        node = plan.node(send.node)
        yield Task(node, send_key(node.name, index), send.arg, send, index)


def _find_records(
    tasks: list[Task], checkpoint: Checkpoint, records: dict[str, TaskRecord]
) -> None:
    known = {**(checkpoint.carried or {}), **records}
    for task in tasks:
        if checkpoint.former:
            name = task.node.name
            task.key = checkpoint.former.get(name, name) + task.key[len(name) :]
        task.record = known.get(task.key)


def fires(node: Node, record: TaskRecord) -> tuple[Node | None, Sequence[Target]]:
    """A node's own edges stay quiet when its error handler finished in its place."""
    return (None if record.handled else node), record.goto


def hits(breakpoints: Any, plan: Plan, frontier: Frontier) -> bool:
    """Whether any task of `frontier` is at one of `breakpoints`, a list of names or "*"."""
    if not breakpoints:
        return False
    names = {*frontier.nodes, *(send.node for send in frontier.sends)}
    if breakpoints == "*":
        return any(not plan.node(name).hidden for name in names)
    return not names.isdisjoint(breakpoints)
