"""Takes each unfinished thread as far as a run would before its first node, and writes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from perdure._core import frontier, state, upgrades
from perdure._core.step import Step, Task
from perdure._drive.opening import coerce_context
from perdure._drive.snapshots import step_of
from perdure._io.sync import SYNC, drive
from perdure._model import namespaces
from perdure._model.constants import DEFAULT_RECURSION_LIMIT, MISSING, START
from perdure._model.errors import DamagedRecordError, GraphChangedError, StorageError
from perdure._model.ids import task_id
from perdure._model.managed import Progress
from perdure._model.records import Saved, Status, TaskKey, ThreadInfo
from perdure._plan.discovery import subgraphs_in
from perdure._plan.plan import Plan
from perdure._project.errors import UsageError
from perdure._project.graphs import Served
from perdure._storage import contexts
from perdure._storage.log import RowLog
from perdure._threads import diagnosis, inspection
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.cli.misfits import misfits, rejection
from perdure.cli.plans import NeedsSecrets, Plans
from perdure.cli.terminal import stderr

# "running" comes first and last, so that a thread that changes its status meanwhile is still seen.
_UNFINISHED: tuple[Status, ...] = ("running", "crashed", "paused", "stopped", "error", "running")


class Problem(NamedTuple):
    kind: str
    message: str
    subgraph: str = ""  # the nodes that lead to it


def survey(log: RowLog, served: Sequence[Served]) -> Data:
    plans = Plans(log, served)
    seen: set[str] = set()
    stuck, unseen, unmade, skipped = [], Counter[str](), Counter[str](), 0
    for info in (info for status in _UNFINISHED for info in log.threads(status)):
        if info.thread_id in seen:
            continue
        seen.add(info.thread_id)
        try:
            problems = _problems(log, info, plans)
        except NeedsSecrets as error:
            if not unmade[info.graph]:
                stderr().paragraph(f"Warning: {error}", "yellow")
            unmade[info.graph] += 1
            continue
        skipped += problems is None
        unseen.update({p.subgraph for p in problems or () if p.kind == "unseen"})
        if found := [p._asdict() for p in dict.fromkeys(problems or ()) if p.kind != "unseen"]:
            stuck.append({**inspection.summary(log, info), "problems": to_data(found)})
    if skipped and plans.unproven:  # the skipped threads may be the very ones to check
        raise next(iter(plans.unproven.values()))
    counts = {"checked": len(seen) - skipped - unmade.total(), "skipped": skipped}
    unchecked = {"unseen_subgraphs": dict(unseen), "unmade": dict(unmade)}
    return {**counts, "threads": stuck, **to_data(unchecked)}


def _problems(log: RowLog, info: ThreadInfo, plans: Plans) -> list[Problem] | None:
    """None if the thread is another graph's."""
    try:
        if plan := plans.of(info):
            return list(_Thread(log, info.thread_id, plan).problems())
        is_named = info.graph and not info.graph.startswith("#")
        if is_named or not (plan := _likeliest(log, info.thread_id, plans.own)):
            return None
        problems = list(_Thread(log, info.thread_id, plan).problems())
        if not info.graph:  # it was imported, so it waits for a caller and for no worker
            return problems
        message = (
            f"It was run by a graph without a name, known as {info.graph}, and this one "
            "differs from that. No worker would take it up until `perdure run` has "
            "continued it once. If it is another graph's, give that as a target too."
        )
        return [Problem("fingerprint", message), *problems]
    except UsageError as error:
        return [Problem("factory", str(error))]
    except StorageError as error:
        log.thread(info.thread_id)  # raises if the trouble is the database's
        return [Problem("unreadable", str(error))]


def _likeliest(log: RowLog, thread_id: str, plans: list[Plan]) -> Plan | None:
    """Any unnamed graph may have changed past recognition. A named one must share a node."""
    saved = inspection.newest(log, thread_id)
    if saved is None:
        return None
    known = saved.checkpoint
    nodes = {*known.writers, *known.frontier.nodes, *(send.node for send in known.frontier.sends)}

    def likeness(plan: Plan) -> tuple[int, int]:
        shared = (nodes - {START}) & {*plan.nodes, *plan.renamed}
        return len(shared), len(plan.writable & known.values.keys())

    candidates = [plan for plan in plans if not plan.name or likeness(plan)[0]]
    return max(candidates, key=likeness, default=None)


class _Thread:
    def __init__(self, log: RowLog, thread_id: str, plan: Plan) -> None:
        self._log, self._id, self._plan = log, thread_id, plan
        self._reader = log.reader(thread_id, plan)

    @cached_property
    def _namespaces(self) -> list[str]:
        return self._log.tables.namespaces(self._id)

    def problems(self) -> Iterator[Problem]:
        yield from self._of_graph(self._plan, "", None, "")
        if row := self._log.tables.thread(self._id):
            context = self._thaw(row.context)
            yield from _misfits(context, "the context", "")
            try:
                coerce_context(self._plan.context_schema, context)
            except Exception as error:
                yield Problem("values", f"The context schema rejects it: {rejection(error)}")
        for signal in self._log.tables.signals(self._id, None, diagnosis.MAX_SIGNALS):
            yield from _misfits(self._thaw(signal.body), f"signal {signal.name!r}", "")

    def _thaw(self, blob: bytes | None) -> Any:
        return contexts.load(blob, self._reader.thawer, self._log.serde)

    def _load(self, ns: str, id: str | None = None) -> Saved | None:
        return drive(self._reader.load(SYNC, ns, id))

    def _of_graph(self, plan: Plan, ns: str, id: str | None, path: str) -> Iterator[Problem]:
        if (saved := self._load(ns, id)) is None:
            return
        kind = "newer_version"
        try:
            upgrades.check_not_newer(plan, saved.checkpoint, self._id)
            kind = "migration"
            step = step_of(plan, saved)
        except GraphChangedError as error:
            yield Problem(kind, str(error), path)
        except DamagedRecordError:
            raise
        except Exception as error:
            yield Problem("values", f"Its state cannot be restored: {rejection(error)}", path)
        else:
            yield from _of_step(step, path)
            yield from _of_approvals(step)
            for task in step.tasks:
                if not task.done and task.node.action is not None:
                    yield from self._of_calls(step, task, f"{path} > " * bool(path))

    def _of_calls(self, step: Step, task: Task, outer: str) -> Iterator[Problem]:
        """A node may call several graphs, and which of them wrote a namespace is not stored."""
        assert task.node.action is not None
        path, plans = outer + task.node.name, None
        for ns, id in self._calls(step, task):
            plans = plans or [graph._plan for graph in subgraphs_in(task.node.action.source, True)]
            verdicts = [list(self._of_graph(plan, ns, id, path)) for plan in plans]
            yield from min(verdicts, key=_gravity, default=[Problem("unseen", "", path)])

    def _calls(self, step: Step, task: Task) -> Iterator[tuple[str, str]]:
        """The checkpoints that the task's subgraph calls would go on from."""
        at, mark = step.checkpoint, task_id(step.checkpoint.id, task.key)
        shared = namespaces.without_ids(namespaces.join(at.ns, TaskKey.of(task.key).node))
        near = (n for n in self._namespaces if mark in n or (n.startswith(shared) and ":" not in n))
        forked = list((at.starts or {}).values())
        own, begun = tuple(f"{at.lineage.address}/{task.key}{end}" for end in "@|"), set()
        for ns, id in [*((ns, None) for ns in near), *forked]:
            if (saved := self._load(ns, id)) is None:
                continue
            parents, _, address, _ = saved.checkpoint.lineage
            is_child = len(parents) == len(at.lineage.parents) + 1 and address.startswith(own)
            if is_child and address not in begun and (id or parents.get(at.ns) == at.id):
                begun.add(address)
                yield ns, saved.checkpoint.id


def _gravity(problems: list[Problem]) -> tuple[bool, int]:
    return any(problem.kind == "missing_node" for problem in problems), len(problems)


def _of_step(step: Step, path: str) -> Iterator[Problem]:
    plan, records = step.plan, [task.record for task in step.tasks if task.record]
    missing = frontier.unknown_nodes(plan, step.frontier, [t for r in records for t in r.goto])
    for name in missing:
        advice = f"Restore it, or compile with renamed={{{name!r}: NEW_NAME}}."
        yield Problem("missing_node", f"It needs node {name!r}, which is gone. {advice}", path)
    for key, seen in step.frontier.joins.items():
        _, sources, end = key.split(":")
        if key not in plan.joins and end in plan.nodes and set(sources.split("+")) != set(seen):
            message = (
                f"Node {end!r} waits for {sources.replace('+', ', ')}, and that join has changed. "
                f"It would forget that it has seen {', '.join(seen)}."
            )
            yield Problem("changed_join", message, path)
    for what, value in _stored(step):
        yield from _misfits(value, what, path)
    try:
        if not missing:
            _read_state(step)
    except Exception as error:
        yield Problem("values", f"The schema rejects its state: {rejection(error)}", path)


def _of_approvals(step: Step) -> Iterator[Problem]:
    """A root task's record holds the questions of all agents under it."""
    for task in () if step.checkpoint.ns else step.tasks:
        for question in task.record.pending() if task.record else ():
            if question.address.endswith("#approval"):
                problem = _approvals(step.plan).problem_with(question.interrupt.value)
                if problem is None:
                    yield Problem("unseen", "", task.node.name)
                elif problem:
                    yield Problem("approval", problem)


@lru_cache(maxsize=64)
def _approvals(plan: Plan) -> Any:
    from perdure.agents.checking import Approvals  # which imports LangChain

    return Approvals(plan)


def _stored(step: Step) -> Iterator[tuple[str, Any]]:
    """What the graph's code would be given, by where it is."""
    keys = step.plan.writable
    yield from ((f"key {key!r}", value) for key, value in step.values.items() if key in keys)
    yield from ((f"key {key!r}", value) for key, value in step.finished_writes() if key in keys)
    for task in step.tasks:
        if not task.done and task.arg is not MISSING:
            yield f"the input of {task.node.name!r}", task.arg
        for target in task.record.goto if task.record else ():
            if not isinstance(target, str):
                yield f"the input of {target.node!r}", target.arg
        if task.record and not task.done:
            yield f"an answer to {task.node.name!r}", task.record.answers
    for key, record in (step.records or {}).items():
        if TaskKey.of(key).is_child:
            yield f"the result of {record.name!r}", [v for _, v in record.writes]


def _read_state(step: Step) -> None:
    """As the waiting nodes would, or those after them if every task has finished."""
    plan, values = step.plan, step.values
    waiting = [task.node for task in step.tasks if not task.done and task.arg is MISSING]
    if step.tasks and all(task.done for task in step.tasks):
        values, ahead, _ = step.close()
        waiting = [plan.nodes[name] for name in ahead.nodes]
    else:
        step.so_far()
    progress = Progress(at := step.checkpoint.step + 1, at + DEFAULT_RECURSION_LIMIT)
    for node in waiting:
        state.completed(node.view, state.read(plan, node.view, values), progress)


def _misfits(value: Any, what: str, path: str) -> Iterator[Problem]:
    return (Problem("values", f"In {what}, {why}", path) for why in misfits(value))
