"""Matches the tasks of one of LangGraph's steps to ours.

Its writes name a task by an id, which is a hash of the task's place, and newer databases add the
task's path. A child task's name is stored nowhere, so our key for a child has none either.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from perdure._model import namespaces
from perdure._model.constants import INTERRUPT, PULL, PUSH, START, TASKS
from perdure._model.control import Interrupt
from perdure._model.ids import task_id
from perdure._model.records import (
    PATCH,
    Checkpoint,
    Failure,
    Question,
    TaskRecord,
    child_key,
    send_key,
)
from perdure._storage.interop.base import ERROR, RESUME
from perdure.compat.importer.positions import JOIN, TRIGGER
from perdure.compat.importer.sources import Found, Write

_NO_TASK = "00000000-0000-0000-0000-000000000000"  # it wrote what a Command gave as input
_NO_WRITES, _HANDLED = "__no_writes__", "__error_source_node__"
_NOT_OUTPUT = (ERROR, INTERRUPT, RESUME, _HANDLED)
_CHILD = re.compile(rf"~{PUSH}, (~.*), (\d{{10}}), 0000000001", re.DOTALL)
_HANDLER = f", node_error_handler, {0:010d}"
_SPARE_POSITIONS = 64  # of children that have stored nothing


@dataclass(eq=False)
class Task:
    step: Step
    key: str
    name: str | None
    path: str
    parent: Task | None = None
    theirs: str | None = None  # LangGraph's id
    record: TaskRecord | None = None
    answers: list[Any] = field(default_factory=list)  # to its own questions, in order
    # For a task of the root graph: the newest step of each subgraph that it has called, and the
    # ids of all that was asked in any.
    inner: dict[str, Step] = field(default_factory=dict)
    asked_inside: set[str] = field(default_factory=set)

    @property
    def id(self) -> str:
        return task_id(self.step.id, self.key)

    @property
    def top(self) -> Task:
        return self.parent.top if self.parent else self

    @property
    def root(self) -> Task:
        return self.step.caller.root if self.step.caller else self.top

    @property
    def address(self) -> str:
        return f"{self.step.lineage.address}/{self.key}"

    @property
    def ns(self) -> str:
        outer = self.parent.ns if self.parent else self.step.ns
        return namespaces.join(outer, f"{self.name}:{self.id}")

    @property
    def their_ns(self) -> str | None:
        outer = self.parent.their_ns if self.parent else self.step.their_ns
        known = outer is not None and self.name and self.theirs
        return namespaces.join(outer or "", f"{self.name}:{self.theirs}") if known else None

    @property
    def done(self) -> bool:
        return self.record is not None and self.record.done

    @property
    def interrupts(self) -> list[Interrupt[Any]]:
        return [question.interrupt for question in self.record.questions] if self.record else []


class Clues:
    """What is known of names, beside the writes."""

    def __init__(self, spaces: Iterable[str], tasks: Iterable[str], joins: Iterable[str]) -> None:
        named = (segment.partition(":") for ns in spaces for segment in ns.split("|"))
        self.names = {id: name for name, _, id in named if id}  # by LangGraph's task id
        self.tasks = set(tasks)
        self.joins = set(joins)


class Step:
    def __init__(self, found: Found, ours: Checkpoint, caller: Task | None, clues: Clues) -> None:
        self.id, self.ns, self.lineage = ours.id, ours.ns, ours.lineage
        self.their_ns, self.caller, self._number = found.ns, caller, str(ours.step + 1)
        self.tasks: dict[str, Task] = {}  # by path
        self._clues = clues
        writes: dict[str, list[Write]] = {}
        for write in found.writes:
            writes.setdefault(write.task, []).append(write)
        given = _record(PATCH, writes.pop(_NO_TASK, []))
        self.patch = given if given.writes or given.goto else None
        self._add_nodes(found, ours, writes)
        self._add_calls(writes)
        for task in self.tasks.values():
            if own := writes.pop(task.theirs or "", None):
                task.record = _record(task.name or "task", own)
                task.answers = next((w.value for w in own if w.channel == RESUME), [])
        self.strays = list(writes)  # the ids of tasks that have no place here

    def _hash(self, outer: str, name: str, *parts: str) -> str:
        text = "".join((namespaces.join(outer, name), self._number, name, *parts))
        d = xxh3_128_hexdigest(bytes.fromhex(self.id.replace("-", "")) + text.encode())
        return f"{d[:8]}-{d[8:12]}-{d[12:16]}-{d[16:20]}-{d[20:]}"

    def _add(self, key: str, name: str | None, path: str, parent: Task | None = None) -> Task:
        return self.tasks.setdefault(path, Task(self, key, name, path, parent))

    def _add_nodes(self, found: Found, ours: Checkpoint, writes: Mapping[str, Any]) -> None:
        goto = self.patch.goto if self.patch else ()
        sends = [*ours.frontier.sends, *(t for t in goto if not isinstance(t, str))]
        for n, send in enumerate(sends):
            task = self._add(send_key(send.node, n), send.node, f"~{PUSH}, {n:010d}, {0:010d}")
            task.theirs = self._hash(found.ns, send.node, PUSH, str(n))
        joins = {*self._clues.joins, *found.whole["channel_versions"]}
        for name in sorted({*ours.frontier.nodes, *(t for t in goto if isinstance(t, str))}):
            into = [key for key in joins if key.startswith(JOIN) and key.endswith(f":{name}")]
            is_entry = name in ours.frontier.nodes and TRIGGER + name not in joins and not into
            triggers = [START] if is_entry else sorted([TRIGGER + name, *into])
            task = self._add(name, name, f"~{PULL}, {name}")
            # The hash takes in all the joins that lead to the node, and some may be unknown.
            task.theirs = self._hash(found.ns, name, PULL, *triggers)
            if task.theirs not in writes:
                by_path = (id for id, own in writes.items() if own[0].path == task.path)
                task.theirs = next(by_path, task.theirs)

    def _add_calls(self, writes: Mapping[str, list[Write]]) -> None:
        for id, own in writes.items():
            if (task := self._at(own[0].path)) is not None and task.theirs is None:
                task.theirs, task.name = id, self._clues.names.get(id, task.name)
        named = {self._clues.names[id] for id in writes if id in self._clues.names}
        self.search(set(writes), self._clues.tasks | named)

    def _at(self, path: str) -> Task | None:
        if path in self.tasks:
            return self.tasks[path]
        if path.endswith(_HANDLER) and (failed := self._at(path.removesuffix(_HANDLER))):
            return self._add(f"{failed.key}|handler", None, path, failed)
        if (child := _CHILD.fullmatch(path)) and (parent := self._at(child[1])):
            return self._add(child_key(parent.key, int(child[2]), ""), None, path, parent)
        return None

    def search(self, ids: set[str], names: set[str]) -> None:
        """Look for `ids` among the children that tasks with these names would have."""
        wanted = ids - {task.theirs for task in self.tasks.values() if task.name}
        positions = range(len(ids) + len(self.tasks) + _SPARE_POSITIONS)
        queue = list(self.tasks.values()) if names else []
        for parent in queue:
            for name, n in ((name, n) for n in positions for name in names):
                if not wanted or (outer := parent.their_ns) is None:
                    break
                if (id := self._hash(outer, name, PUSH, parent.path, str(n))) in wanted:
                    child = self._at(f"~{PUSH}, {parent.path}, {n:010d}, {1:010d}")
                    assert child is not None
                    child.theirs, child.name = id, name
                    wanted.remove(id)
                    queue.append(child)

    def find(self, name: str, id: str) -> Task | None:
        """The task that a subgraph's namespace names. It may have stored nothing itself."""
        self.search({id}, {name})
        found = [task for task in self.tasks.values() if task.theirs == id]
        node = self.tasks.get(f"~{PULL}, {name}")
        if not found and node is not None and node.record is None:  # its joins were unknown
            node.theirs, found = id, [node]
        return next(iter(found), None)

    def records(self) -> dict[str, TaskRecord]:
        """By key. An unfinished child has none, and a handler's result is its node's."""
        records = {PATCH: self.patch} if self.patch else {}
        for task in self.tasks.values():
            record = task.record
            handler = self.tasks.get(task.path + _HANDLER)
            if record is not None and handler is not None and handler.record and handler.done:
                record = replace(handler.record, name=record.name, handled=True)
            if record and not task.path.endswith(_HANDLER) and (record.done or not task.parent):
                records[task.key] = record
        return records


def node_in(path: str) -> str | None:
    """The node that an edge started, if `path` is that of its task or of one of its children."""
    while child := _CHILD.fullmatch(path):
        path = child[1]
    return path.removeprefix(f"~{PULL}, ") if path.startswith(f"~{PULL}, ") else None


def _record(name: str, writes: list[Write]) -> TaskRecord:
    """LangGraph keeps a task's old question and error beside its result."""
    record = TaskRecord(name, done=any(write.channel not in _NOT_OUTPUT for write in writes))
    for _, _, channel, value in writes:
        if channel == INTERRUPT:
            asked = value if isinstance(value, list) else [value]
            record.questions = [Question(one, "?") for one in asked]
        elif channel == ERROR:
            record.error = None if record.done else Failure(str(value), "")
        elif channel == _HANDLED:
            record.handled = not record.done
    output = [write[2:] for write in writes if write.channel not in (*_NOT_OUTPUT, _NO_WRITES)]
    record.goto = [
        value if channel == TASKS else channel.removeprefix(TRIGGER)
        for channel, value in output
        if channel == TASKS or channel.startswith(TRIGGER)
    ]
    record.writes = [w for w in output if w[0] != TASKS and not w[0].startswith((TRIGGER, JOIN))]
    return record
