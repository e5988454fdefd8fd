"""Converts one LangGraph thread, checkpoint by checkpoint, through the writer that runs use."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from datetime import datetime
from typing import Any, NamedTuple

from perdure._drive.imported import IMPORTED
from perdure._drive.snapshots import locate
from perdure._io.sync import SYNC, drive
from perdure._model import namespaces
from perdure._model.channels import DeltaChannel, reduced
from perdure._model.config import stored_metadata
from perdure._model.constants import CONF, INTERRUPT, MISSING, START
from perdure._model.records import NO_LINEAGE, Checkpoint, Ending, Lineage, TaskKey, TaskRecord
from perdure._plan.plan import Plan
from perdure._storage.interop.decoding import Snapshot
from perdure._storage.interop.tuples import is_position
from perdure._storage.writer import RowWriter
from perdure.compat.importer import positions, questions
from perdure.compat.importer.sources import Decode, Found, Source, Unconvertible, Write
from perdure.compat.importer.steps import Clues, Step, Task, node_in

_GIVE_TARGET = "Give the thread's graph as TARGET, and no other that has the same nodes"


class Graphs(NamedTuple):
    """The user's code, as far as it was given."""

    plans: Sequence[Plan] = ()
    tasks: Sequence[str] = ()  # the names of the @task functions


class _Open(NamedTuple):
    """A namespace's newest checkpoint so far. Its records wait for its subgraphs' questions."""

    found: Found
    ours: Checkpoint
    step: Step


class Converter:
    def __init__(self, source: Source, thread_id: str, decode: Decode, graphs: Graphs) -> None:
        self._source, self._thread_id, self._decode = source, thread_id, decode
        self._places = source.places(thread_id)
        self._known, self._newest = set(self._places), dict(self._places)
        if "" not in self._newest:
            raise Unconvertible("it has checkpoints of subgraphs only")
        head = self._load("", self._newest[""])
        self.plan = _plan_of(head, graphs.plans)
        joins = self.plan.joins if self.plan else ()
        self._clues = Clues(self._newest, graphs.tasks, joins)
        self._steps: dict[str, Step] = {}  # by checkpoint id
        self._open: dict[str, _Open] = {}  # by LangGraph's namespace
        self._entries = {"": positions.entry_of(head)}
        self._delta_keys: dict[str, set[str]] = {}  # by namespace
        self._head_records: dict[str, TaskRecord] = {}
        self.created_at, self.updated_at = _seconds(self._load(*self._places[0])), _seconds(head)
        ran = head.whole["versions_seen"].keys() - {INTERRUPT, "__input__"}
        self.label = self.plan.label if self.plan and ran <= self.plan.nodes.keys() else ""

    def _load(self, ns: str, id: str) -> Found:
        return self._source.load(self._thread_id, ns, id, self._decode)

    def write(self, writer: RowWriter) -> Ending:
        """Returns how the thread stands."""
        self._writer = writer
        for ns, id in self._places:
            found = self._load(ns, id)
            # LangGraph makes a checkpoint without a source only to hang writes on.
            if "source" in found.metadata and (placed := self._place(found)) is not None:
                self._add(found, *placed)
                writer.flush_now()
        head = self._steps[self._newest[""]]
        for one in list(self._open.values()):
            if one.step.strays and one.ours.lineage.parents.get("", one.ours.id) == head.id:
                raise Unconvertible(
                    "its open step has work that cannot be matched to a task, since the database "
                    f"stores no task paths. {_GIVE_TARGET}"
                )
            self._close(one, False)
        records = self._head_records.values()
        error = next((r.error for r in records if r.error and not r.done), None)
        return Ending("error" if error else "paused" if head.tasks else "done", error)

    def _add(self, found: Found, ns: str, lineage: Lineage, caller: Task | None) -> None:
        before = self._open.get(found.ns)
        follows = before is not None and before.found.id == found.parent
        closes = follows and found.metadata["source"] == "loop"
        if before is not None:
            self._close(before, closes)
        for inner in [one for one in self._open.values() if one.ours.lineage.parents]:
            if not found.ns and not inner.ours.lineage.call:
                self._close(inner, False)
                self._writer.forget(inner.ours)
        ours = Checkpoint(
            found.id,
            ns,
            found.parent if found.parent in self._steps else None,
            found.metadata["step"],
            found.metadata["source"],
            self._values(found, *self._inherited(found, ns, before if follows else None)),
            positions.frontier_of(found, self._entry(found)),
            positions.writers_of(found),
            lineage,
            stored_metadata({"metadata": found.metadata, CONF: {}}),
            created_at=found.whole["ts"],
        )
        self._writer.stage_checkpoint(ours, closes)
        if before is not None:
            self._writer.forget(before.ours)
        step = self._steps[found.id] = Step(found, ours, caller, self._clues)
        self._open[found.ns] = _Open(found, ours, step)
        if caller is not None:
            caller.root.inner[found.ns] = step
            for task in step.tasks.values():
                caller.root.asked_inside.update(questions.asked_in(task))
        self.updated_at = max(self.updated_at, _seconds(found))

    def _close(self, one: _Open, finished: bool) -> None:
        """Store the step's records. Unless it has `finished`, a run may yet go on with it."""
        step, records, places = one.step, one.step.records(), []
        for task in step.tasks.values() if not step.ns else ():
            if task.parent is None:
                record, own = questions.gathered(task, records.get(task.key))
                records |= {task.key: record} if record else {}
                places += own
        if not step.ns:
            self._head_records = {k: r for k, r in records.items() if not TaskKey.of(k).is_child}
        keys = [task.key for task in step.tasks.values() if task.parent and not task.top.done]
        if not finished and (places or keys):
            records[IMPORTED] = TaskRecord("imported", True, questions=places, goto=keys)
        for key, record in records.items():
            self._writer.stage_record(one.ours, key, self._writer.encode_record(one.ours, record))
        for task in step.tasks.values():  # all that is asked of it later is whether it is done
            if task.done and task.record is not None:
                task.record = TaskRecord("", True, questions=task.record.questions)
        del self._open[one.found.ns]

    # Where a checkpoint belongs

    def _place(self, found: Found) -> tuple[str, Lineage, Task | None] | None:
        """Our namespace, lineage and calling task. None if the caller's step has been deleted."""
        if not found.ns:
            return "", NO_LINEAGE, None
        *segments, last = found.ns.split("|")
        call = last if segments and last.isdigit() else ""
        segments += [] if call else [last]
        given = found.metadata.get("parents") or {}
        outer = [
            self._steps[id] for ns, id in given.items() if id in self._steps and ns != found.ns
        ]
        lasts = ":" not in segments[-1]
        caller = _lasting_caller(segments, outer) if lasts else _caller(segments, outer)
        if caller is None:
            return (found.ns, Lineage({"": given.get("", "")}, "?", "?"), None) if lasts else None
        step = caller.step
        parents = {**step.lineage.parents, step.ns: step.id}
        lineage = Lineage(
            parents, f"{caller.id}/{call}" if lasts else "", f"{caller.address}@{call}"
        )
        return found.ns if lasts else namespaces.join(caller.ns, call), lineage, caller

    def _entry(self, found: Found) -> str:
        if found.ns not in self._entries:
            newest = self._load(found.ns, self._newest[found.ns])
            self._entries[found.ns] = positions.entry_of(newest)
        if (known := self._entries[found.ns]) is not None:
            return known
        named = next(filter(None, (node_in(write.path) for write in found.writes)), None)
        plan = self._plan_at(found.ns)
        return named or (plan.entry if plan else START)

    def _plan_at(self, ns: str) -> Plan | None:
        return self.plan and locate(self.plan, "", ns).plan

    # Its values

    def _inherited(
        self, found: Found, ns: str, parent: _Open | None
    ) -> tuple[dict[str, Any], list[Write]]:
        """The parent's values and writes. The writer reads an old parent, to write on from it."""
        if parent is not None:
            return parent.ours.values, parent.found.writes
        if found.parent is None or (found.ns, found.parent) not in self._known:
            return {}, []
        self._writer.flush_now()
        saved = drive(self._writer.load(SYNC, ns, found.parent))
        return saved.checkpoint.values if saved else {}, self._load(found.ns, found.parent).writes

    def _values(self, found: Found, old: dict[str, Any], writes: list[Write]) -> dict[str, Any]:
        """A DeltaChannel's value is stored only now and then, and otherwise as its writes."""
        values = {key: value for key, value in found.channels.items() if not is_position(key)}
        keys = self._delta_keys.setdefault(found.ns, set())
        keys.update(found.metadata.get("counters_since_delta_snapshot") or ())
        for key, value in values.items():
            if type(value) is Snapshot:
                values[key] = value.value
                keys.add(key)
        if (plan := self._plan_at(found.ns)) is not None:
            keys.update(k for k, kind in plan.channels.items() if isinstance(kind, DeltaChannel))
        for key in sorted(keys.intersection(found.whole["channel_versions"]) - values.keys()):
            value = old.get(key, MISSING)
            for write in writes:
                if write.channel == key:
                    value = _reduced(plan, key, value, write.value)
            values |= {} if value is MISSING else {key: value}
        return values


def _reduced(plan: Plan | None, key: str, value: Any, write: Any) -> Any:
    if plan is None or not (key in plan.channels or key in plan.reducers):
        raise Unconvertible(
            f"key {key!r} is a DeltaChannel, whose value only its reducer can work out. "
            + _GIVE_TARGET
        )
    try:
        if key in plan.reducers:
            start = plan.empties[key]() if value is MISSING and key in plan.empties else copy(value)
            return reduced(key, plan.reducers[key], start, [write])
        channel = plan.channels[key].from_checkpoint(copy(value))
        channel.update([write])
        return channel.checkpoint()
    except Exception as error:
        raise Unconvertible(f"the reducer of key {key!r} raised {error!r:.200}") from error


def _plan_of(head: Found, plans: Sequence[Plan]) -> Plan | None:
    """The graph that has most of the nodes that the thread knows, if exactly one does."""
    nodes = {*head.whole["versions_seen"], *(node_in(write.path) for write in head.writes)}
    nodes |= {key.removeprefix(positions.TRIGGER) for key in head.whole["channel_versions"]}
    nodes.discard(START)
    known = {id(plan): (len(nodes.intersection(plan.nodes)), plan) for plan in plans}
    most = max((count for count, _ in known.values()), default=0)
    best = [plan for count, plan in known.values() if count == most]
    return best[0] if len(best) == 1 else None


def _caller(segments: list[str], outer: list[Step]) -> Task | None:
    task = None
    for segment in segments:  # outermost first, since a child is found through its parent
        name, _, id = segment.partition(":")
        known = [t for step in outer for t in step.tasks.values() if id and t.theirs == id]
        found = (step.find(name, id) for step in outer if id)
        task = known[0] if known else next(filter(None, found), None)
    return task


def _lasting_caller(names: list[str], outer: list[Step]) -> Task | None:
    """The namespace has no ids, so the call is that of the first task with its name."""
    step = max(outer, key=lambda step: len(step.lineage.parents), default=None)
    if step is None:
        return None
    own = names[len(namespaces.node_names(step.their_ns)) if step.their_ns else 0 :]
    tasks = [
        task
        for task in step.tasks.values()
        if own and task.top.name == own[0] and task.key.count("|") == len(own) - 1
    ]
    return min(tasks, key=lambda task: task.done, default=None)


def _seconds(found: Found) -> float:
    return datetime.fromisoformat(found.whole["ts"]).timestamp()
