"""The tasks of an eager step, which grow in number as they finish.

They follow from the step's frontier and its records alone, in whatever order those came:

- A `Send` starts a task at once. An edge's target starts when nothing unfinished can reach it.
  Nodes that wait only for each other, in a loop, start together.
- A `Send`'s task sees what its sender saw and wrote. Any other sees each task that can reach it.
- A task's path extends the greatest path among those that it sees. Writes apply in path order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from perdure._core import frontier as frontiers
from perdure._core import state
from perdure._core.state import Values
from perdure._model.constants import MISSING
from perdure._model.control import Send, overwritten
from perdure._model.errors import InvalidUpdateError
from perdure._model.ids import digest
from perdure._model.records import Frontier, Target, TaskRecord, Write, branch_key
from perdure._plan.plan import Plan

if TYPE_CHECKING:
    from perdure._core.step import Task

_BY_EDGE = -1  # in a path, where a Send has its index
_by_path = attrgetter("path")


@dataclass(slots=True, eq=False)
class _Place:
    """Where a task stands among the others. Sets of tasks are the bits of an int."""

    task: Task
    path: tuple[tuple[str, int], ...]
    bit: int
    seen: int = 0
    depth: int = 0  # the length of the longest chain of tasks before it
    last: _Place | None = None  # of those that it sees
    values: Values | None = None  # that it sees and, once `has_written`, with its writes
    has_written: bool = False


@dataclass(slots=True)
class _Finished:
    """Some finished tasks, with all that they have seen."""

    tasks: int = 0
    depth: int = -1
    last: _Place | None = None

    def add(self, other: _Finished) -> _Finished:
        self.tasks, self.depth = self.tasks | other.tasks, max(self.depth, other.depth)
        self.last = max(filter(None, (self.last, other.last)), key=_by_path, default=None)
        return self


class Branches:
    """`tasks` are the frontier's at first, and this keeps the list up to date."""

    def __init__(
        self,
        plan: Plan,
        values: Values,
        frontier: Frontier,
        tasks: list[Task],
        records: Mapping[str, TaskRecord],
        new_task: Callable[..., Task],
    ) -> None:
        assert plan.reach is not None
        self._plan, self._reach, self._values = plan, plan.reach, values
        self._tasks, self._records, self._new_task = tasks, records, new_task
        self._places: dict[Task, _Place] = {}
        self._in_order: list[_Place] = []  # of their bits
        self._unfinished = Counter[str]()  # by node
        self._finished: dict[str, _Finished] = {}  # by node
        self._all = _Finished()
        left = frontiers.spent(plan, frontier)
        self._joins = {key: set(seen) for key, seen in left.joins.items()}
        self._first = {task.node.name: task for task in tasks if task.send is None}
        sent, tasks[:] = [task for task in tasks if task.send is not None], []
        held = {name for name in self._first if plan.node(name).defer}
        held = held if sent or len(held) < len(self._first) else set()
        self._deferred, self._triggered = {*left.deferred, *held}, self._first.keys() - held
        for task in sent:
            self._place(task, _Finished(), task.index)
        self._start_ready()
        for task in tasks:  # which grows meanwhile
            if task.done:
                self.advance(task)

    # Growing

    def advance(self, task: Task) -> list[Task]:
        """Note that `task` is done, and return the tasks that start because of that."""
        assert task.record is not None
        place, node, before = self._places[task], task.node, len(self._tasks)
        own = _Finished(place.seen | place.bit, place.depth, place)
        self._unfinished[node.name] -= 1
        self._finished.setdefault(node.name, _Finished()).add(own)
        self._all.add(own)
        for join in () if task.record.handled else node.joins:
            self._joins.setdefault(join.key, set()).add(node.name)
        edges = () if task.record.handled else node.edges
        for index, target in enumerate((*edges, *task.record.goto)):
            if isinstance(target, Send):
                self._start(target.node, own, index, target)
            else:
                (self._deferred if self._plan.node(target).defer else self._triggered).add(target)
        self._start_ready()
        return self._tasks[before:]

    def _start_ready(self) -> None:
        joins = (self._plan.joins[key] for key in self._joins)
        full = [join for join in joins if len(self._joins[join.key]) == len(join.sources)]
        joined = {join.target for join in full if not self._plan.nodes[join.target].defer}
        waiting = self._triggered | joined
        for name in [name for name in sorted(waiting) if self._is_ready(name, waiting)]:
            self._triggered.discard(name)
            for join in (join for join in full if join.target == name):
                del self._joins[join.key]
            seen = _Finished()
            for source, finished in self._finished.items():
                if self._reaches(source, name):
                    seen.add(finished)
            self._start(name, seen, _BY_EDGE)

    def _is_ready(self, name: str, waiting: set[str]) -> bool:
        if any(count and self._reaches(other, name) for other, count in self._unfinished.items()):
            return False
        return all(self._reaches(name, one) for one in waiting if self._reaches(one, name))

    def _reaches(self, source: str, target: str) -> bool:
        return target in self._reach.get(source, ())

    def _start(self, name: str, seen: _Finished, index: int, send: Send | None = None) -> None:
        if seen.last is None:
            self._place(self._first[name], seen, index)
            return
        node, tag = self._plan.node(name), digest(f"{seen.last.task.key} {index}")[:16]
        names = [old for old, new in self._plan.renamed.items() if new == node.name]
        known = (key for old in names if (key := branch_key(old, tag)) in self._records)
        key = next(known, branch_key(node.name, tag))
        arg = MISSING if send is None else send.arg
        task = self._new_task(node, key, arg, send, max(index, 0), self._records.get(key))
        self._place(task, seen, index)

    def _place(self, task: Task, seen: _Finished, index: int) -> None:
        path = (*(seen.last.path if seen.last else ()), (task.node.name, index))
        place = _Place(task, path, 1 << len(self._in_order), seen.tasks, seen.depth + 1, seen.last)
        self._places[task] = place
        self._in_order.append(place)
        self._tasks.append(task)
        self._unfinished[task.node.name] += 1

    # Where they stand

    @property
    def depth(self) -> int:
        """How many steps its longest finished chain has, beyond the first."""
        return max(self._all.depth, 0)

    def depth_of(self, task: Task) -> int:
        return self._places[task].depth

    def in_order(self) -> list[Task]:
        return [place.task for place in sorted(self._in_order, key=_by_path)]

    def have_met(self, tasks: Sequence[Task]) -> bool:
        """Whether these are all that is left and see all that is done, as a new step would."""
        is_all = len(tasks) == self._unfinished.total() and self._all.last is not None
        return is_all and all(self._places[task].seen == self._all.tasks for task in tasks)

    def follows(self, task: Task) -> set[str]:
        """The nodes that have just run before it."""
        last = self._places[task].last
        if last is None or task.send is not None:
            return {last.task.node.name} if last else set()
        leads = (one.task for one in self._members(self._places[task].seen))
        return {one.node.name for one in leads if _leads_to(one, task.node.name)}

    def last_nodes(self) -> tuple[str, ...]:
        """Of the finished tasks that no other finished task has seen."""
        seen = 0
        for place in self._members(self._all.tasks):
            seen |= place.seen
        return tuple(sorted({one.task.node.name for one in self._members(self._all.tasks & ~seen)}))

    def frontier(self) -> Frontier:
        """All that is yet to finish, for the next step."""
        left = [task for task in self.in_order() if not task.done]
        targets: list[Target] = [*self._triggered, *(task.send or task.node.name for task in left)]
        joins = {key: tuple(sorted(seen)) for key, seen in self._joins.items()}
        waiting = Frontier((), (), joins, tuple(sorted(self._deferred)))
        return frontiers.advance(self._plan, waiting, [(None, targets)])

    # The state

    def values_for(self, task: Task) -> Values:
        place = self._places[task]
        if (last := place.last) is None:
            place.values = self._values
        elif last.values is not None and place.seen == last.seen | last.bit:
            if not last.has_written:
                last.values, last.has_written = self._applied(last.values, [last], True), True
            place.values = last.values
            if last.last is not None:
                last.last.values = None  # or a long loop would keep each of its states
        else:
            place.values = self._applied(self._values, self._members(place.seen), True)
        return place.values

    def merged(self, strict: bool = True) -> Values:
        """With the writes of all that have returned. Unless `strict`, the last of two wins."""
        places = [place for place in self._in_order if place.task.record is not None]
        return self._applied(self._values, places, strict)

    def _members(self, tasks: int) -> list[_Place]:
        return [self._in_order[n] for n in _bits(tasks)]

    def _applied(self, values: Values, places: Sequence[_Place], strict: bool) -> Values:
        """A write that replaces a value must have seen the last that did."""
        plan, replaced = self._plan, dict[str, _Place]()
        batches: list[list[Write]] = [[]]  # in one, an Overwrite would hide the other writes
        plain: dict[str, Any] = {}
        for place in sorted(places, key=_by_path):
            for key, value in place.task.record.writes if place.task.record else ():
                if key in plan.reducers and overwritten(value) is MISSING:
                    batches[-1].append((key, value))
                    continue
                rival, replaced[key] = replaced.get(key), place
                is_guarded = strict and getattr(plan.channels.get(key), "guard", True)
                if rival is not None and is_guarded and not rival.bit & place.seen:
                    raise _conflict(key, rival.task, place.task)
                if key in plan.reducers:
                    batches += ([(key, value)], [])
                else:
                    plain[key] = value
        for writes in filter(None, (*batches, [*plain.items()])):
            values = state.preview(plan, values, writes)
        return values


def _leads_to(task: Task, name: str) -> bool:
    goto = task.record.goto if task.record else ()
    return name in (*task.node.edges, *goto, *(join.target for join in task.node.joins))


def _bits(number: int) -> Iterator[int]:
    digits, at = bin(number)[:1:-1], -1
    while (at := digits.find("1", at + 1)) >= 0:
        yield at


def _conflict(key: str, one: Task, other: Task) -> InvalidUpdateError:
    return InvalidUpdateError(
        f"At key {key!r}: nodes {one.node.name!r} and {other.node.name!r} both replace it, and "
        "neither comes after the other. Declare a reducer, as in Annotated[list, operator.add]."
    )


def check_declared(plan: Plan, source: str, goto: Sequence[Target]) -> None:
    """A node that is reached unannounced may have started already."""
    assert plan.reach is not None
    for name in (target if isinstance(target, str) else target.node for target in goto):
        if name not in plan.reach.get(source, ()):
            raise InvalidUpdateError(
                f"Node {source!r} of an eager graph goes to {name!r}, which it has not declared. "
                f"List it in add_node({source!r}, ..., destinations=[...]), or among its router's."
            )
