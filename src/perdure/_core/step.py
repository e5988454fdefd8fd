"""One superstep: the tasks that start from a checkpoint, and what their results add up to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from perdure._core import frontier as frontiers
from perdure._core import state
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
from perdure._plan.plan import Node, Plan


class Task:
    """One run of one node. `arg` is its input, unless that is the state."""

    __slots__ = ("arg", "index", "key", "node", "record", "send")

    def __init__(
        self, node: Node, arg: Any = MISSING, send: Send | None = None, index: int = 0
    ) -> None:
        self.node = node
        self.arg = arg
        self.send = send
        self.index = index
        self.key = node.name if send is None else send_key(node.name, index)
        self.record: TaskRecord | None = None

    @property
    def path(self) -> tuple[Any, ...]:
        return (PULL, self.node.name) if self.send is None else (PUSH, self.index, False)

    @property
    def done(self) -> bool:
        return self.record is not None and self.record.done


class Step:
    """`values` and `frontier` are the checkpoint's, amended by any Command given as input."""

    __slots__ = ("applied", "checkpoint", "frontier", "plan", "records", "tasks", "values")

    def __init__(
        self, plan: Plan, checkpoint: Checkpoint, records: dict[str, TaskRecord] | None = None
    ) -> None:
        self.plan = plan
        self.checkpoint = checkpoint
        self.records = records  # what earlier runs recorded; None if the step is new
        self.values = checkpoint.values
        self.frontier = checkpoint.frontier
        self.applied: Values | None = None
        if records and PATCH in records:
            self._amend(records[PATCH])
        # In the order in which their writes apply.
        tasks: list[Task] = []
        self.tasks, frontier = tasks, self.frontier
        for name in frontier.nodes:
            node = plan.nodes.get(name) or plan.node(name)
            tasks.append(Task(node, frontier.input if name == plan.entry else MISSING))
        if frontier.sends:
            tasks += (Task(plan.node(s.node), s.arg, s, n) for n, s in enumerate(frontier.sends))
        if checkpoint.former:
            for task in tasks:
                name = task.node.name
                task.key = checkpoint.former.get(name, name) + task.key[len(name) :]
        if records or checkpoint.carried:
            known = {**(checkpoint.carried or {}), **(records or {})}
            for task in tasks:
                task.record = known.get(task.key)

    def _amend(self, patch: TaskRecord) -> None:
        for write in patch.writes:
            self.values = state.preview(self.plan, self.values, [write])
        if patch.goto:
            self.frontier = frontiers.redirect(self.plan, self.frontier, patch.goto)

    def listed(self) -> list[Task]:
        """The tasks in the order in which users see them: Sends first."""
        pulled = len(self.frontier.nodes)
        return self.tasks[pulled:] + self.tasks[:pulled] if self.frontier.sends else self.tasks

    def seen_by(self, writes: Sequence[Write], final: bool) -> Values:
        """The values with one task's writes. `final` promises that no other write will follow."""
        if not final:
            return state.preview(self.plan, self.values, writes)
        self.applied = state.apply(self.plan, self.values, writes)
        return self.applied

    def finished_writes(self) -> list[Write]:
        """The writes of the nodes that have returned, whether or not the step can close."""
        return [write for task in self.tasks if task.record for write in task.record.writes]

    def close(self) -> tuple[Values, Frontier, list[Write]]:
        """The next checkpoint's values and frontier, and the writes. Every task must be done."""
        plan, old = self.plan, self.frontier
        writes: list[Write] = []
        fired: list[frontiers.Fired] = []
        for task in self.tasks:
            record = task.record
            assert record is not None
            writes += record.writes
            fired.append(fires(task.node, record))
        values = self.applied or state.apply(plan, self.values, writes)
        frontier = frontiers.after(plan, old, fired)
        if plan.channels and not frontier.nodes:
            state.finish(plan, values)
        return values, frontier, writes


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
