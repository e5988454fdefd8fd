"""One step in full: its tasks, its state and what it changed; and two steps side by side."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from perdure._drive.imported import IMPORTED
from perdure._io.sync import SYNC, drive
from perdure._model import namespaces
from perdure._model.constants import MISSING
from perdure._model.errors import UnknownCheckpointError
from perdure._model.ids import task_id
from perdure._model.records import PATCH, Saved, TaskKey, TaskRecord
from perdure._threads import inspection
from perdure._threads.changes import changes_in
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.server.failures import ErrorMask
from perdure.server.studio import costs
from perdure.server.studio.timeline import OPEN, Timeline

MAX_CHANGES = 500

_AT_A_GLANCE = 5  # tasks
_URGENCY = {"error": 0, "paused": 1}

# Each of a thousand Sends may hold the whole state.
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxdict, _SHORT.maxstring = 2, 6, 80


def step(timeline: Timeline, wanted: str | None, mask: ErrorMask) -> Data:
    name = timeline.resolve(wanted)
    saved = load(timeline, name)
    checkpoint, is_open = saved.checkpoint, name.endswith(OPEN)
    has_parent = not is_open and checkpoint.parent in timeline.links
    before = load(timeline, checkpoint.parent or "") if has_parent else None
    # Under durability="exit", the parent may be many steps back.
    follows = before is not None and before.checkpoint.step + 1 == checkpoint.step
    origin = saved if is_open else before if follows and checkpoint.source == "loop" else None
    tasks = _failures_first(_tasks(timeline, origin, is_open) if origin else ())
    row = timeline.row(name, timeline.summaries([timeline.links[checkpoint.id]]))
    values, given = _values(saved), checkpoint.frontier.input
    earlier = values if is_open else _values(before) if before else {}
    unmerged = [
        [task["name"], task["result"]]
        for task in (tasks if is_open else ())
        if task["status"] == "done" and task["kind"] == "task" and task["result"] is not None
    ]
    return {
        **row,
        "checkpoint_id": to_data(checkpoint.id),
        "newest": checkpoint.id == next(reversed(timeline.links)),
        "next": to_data([node for _, node in inspection.tasks_due(saved)]),
        "input": None if given is MISSING else to_data(given),
        "values": values,
        "unmerged": unmerged,
        **_diff(earlier, values),
        "tasks": [_told(task, mask) for task in tasks],
        "callers": to_data([[ns, id + OPEN] for ns, id in checkpoint.lineage.parents.items()]),
        "metadata": to_data(dict(checkpoint.metadata or {})),
    }


def merged(step: Data, values: Any) -> Data:
    """An open step, with the state that its finished tasks have made."""
    shown = to_data(values)
    return {**step, "values": shown, "unmerged": [], **_diff(step["values"], shown)}


def compare(timeline: Timeline, first: str, second: str) -> Data:
    """What differs between two steps' states, and the steps since their branches parted."""
    names = [timeline.resolve(name) for name in (first, second)]
    saved = [load(timeline, name) for name in names]
    lines = [timeline.ancestry(one.checkpoint.id) for one in saved]
    shared = sum(a == b for a, b in zip(*lines, strict=False))
    sides = []
    for name, line in zip(names, lines, strict=True):
        summaries = timeline.summaries(own := line[shared:])
        rows = [timeline.row(link.id, summaries) for link in own[-MAX_CHANGES:]]
        sides.append({"steps": len(own), "rows": rows, "usage": timeline.usage(summaries, name)})
    parted = lines[0][shared - 1 : shared]
    return {
        "parted": timeline.row(parted[0].id, timeline.summaries(parted)) if parted else None,
        "sides": sides,
        **_diff(*map(_values, saved)),
    }


def load(timeline: Timeline, name: str) -> Saved:
    reader, id = timeline.log.reader(timeline.thread_id, None), name.removesuffix(OPEN)
    if (saved := drive(reader.load(SYNC, timeline.ns, id))) is None:
        raise UnknownCheckpointError(f"Step {id} of {timeline.thread_id!r} has just been pruned.")
    return saved


def _values(saved: Saved) -> Any:
    return inspection.values_of(saved.checkpoint.values)


def _diff(before: Any, after: Any) -> Data:
    changes = changes_in([], before, after) if before is not after else iter(())
    return {"changes": list(islice(changes, MAX_CHANGES)), "more_changes": sum(1 for _ in changes)}


def _tasks(timeline: Timeline, saved: Saved, is_open: bool) -> Iterator[Data]:
    """Each node of the step, with the calls that it made."""
    records = inspection.records_of(saved)
    children: dict[str, list[Data]] = {}
    for key, record in records.items():
        if (parts := TaskKey.of(key)).is_child and key != IMPORTED:
            children.setdefault(parts.top, []).append(_task(record, is_open))
    if (patch := records.get(PATCH)) and patch.writes:
        yield _task(TaskRecord("Command", True, patch.writes), is_open)
    sends = [*saved.checkpoint.frontier.sends, *(patch.goto if patch else ())]
    sent = (_SHORT.repr(send.arg) for send in sends if not isinstance(send, str))
    for key, node in inspection.tasks_due(saved):  # which has the Sends first
        yield {
            **_task(records.get(key, TaskRecord(node)), is_open),
            **({} if is_open else {"status": "done"}),
            "name": to_data(node),
            "sent": to_data(next(sent, None)),
            "children": _failures_first(children.pop(key, [])),
            "subgraphs": to_data(_subgraphs(timeline, saved.checkpoint.id, key, node)),
        }
    for orphans in children.values():  # the effects of a subgraph that keeps no checkpoints
        yield from orphans


def _task(record: TaskRecord, is_open: bool) -> Data:
    retries, calls = record.usage or ((), ())
    task = inspection.task_of(record, True, live=is_open)
    if record.is_tool_call and (told := _error_in(task["result"])) is not None:
        task |= {"status": "error", "error": {"summary": told, "traceback": ""}, "told": True}
    return {
        **task,
        "kind": "effect" if record.effect else "tool" if record.is_tool_call else "task",
        "begun": record.effect[1] if record.effect else None,
        "handled": record.handled,
        "retries": to_data(list(retries)),
        "usage": costs.usage(calls),
        "answers": [
            to_data({**receipt._asdict(), "at": inspection.moment(receipt.at)})
            for receipt in record.receipts
        ],
        "sent": None,
        "children": [],
        "subgraphs": [],
    }


def _error_in(result: Any) -> str | None:
    """A tool that raised has finished, with an error for the model as its result."""
    messages = result if isinstance(result, list) else [result]
    failed = (one for one in messages if isinstance(one, dict) and "tool_call_id" in one)
    return next((str(one.get("content")) for one in failed if one.get("status") == "error"), None)


def _failures_first(tasks: Iterable[Data]) -> list[Data]:
    """Where there are too many to take in at a glance."""

    def urgency(task: Data) -> int:
        return min(_URGENCY.get(one["status"], 2) for one in (task, *task["children"]))

    return sorted(tasks, key=urgency) if len(tasks := list(tasks)) > _AT_A_GLANCE else tasks


def _told(task: Data, mask: ErrorMask) -> Data:
    return {
        **task,
        # What a model was told is in the conversation, for every reader to see.
        "error": task["error"] if task.get("told") else mask.failure(task["error"]),
        "retries": [mask.text(error) for error in task["retries"]],
        "children": [_told(child, mask) for child in task["children"]],
    }


def _subgraphs(timeline: Timeline, checkpoint: str, key: str, node: str) -> list[Data]:
    """The graphs that a task called itself: the namespace of each, and the step to open there."""
    task = task_id(checkpoint, key)
    ns = namespaces.join(timeline.ns, f"{node}:{task}")
    lasting = namespaces.without_ids(ns)
    under = [one for one in timeline.namespaces if one.startswith(ns) or one == lasting]
    depths = [len(namespaces.node_names(one)) for one in under]
    own = [one for one, depth in zip(under, depths, strict=True) if depth == min(depths)]
    found: list[Data] = [{"ns": one, "step": None} for one in own if one != lasting]
    if lasting in own:  # it has the turns of all calls
        steps = timeline.within(lasting, checkpoint).items()
        turn = [(id, one) for id, one in steps if one.callers.get(timeline.ns) == checkpoint]
        for id, one in ([p for p in turn if p[1].call.startswith(task)] or turn)[-1:]:
            found.append({"ns": lasting, "step": id + OPEN * bool(one.next)})
    return found
