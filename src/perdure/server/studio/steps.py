"""One step in full: its tasks, its state and what it changed; and two steps side by side."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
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

# Each of a thousand Sends may hold the whole state.
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxdict, _SHORT.maxstring = 2, 6, 80


def step(timeline: Timeline, wanted: str | None, mask: ErrorMask) -> Data:
    name = timeline.resolve(wanted)
    saved = _load(timeline, name)
    checkpoint, is_open = saved.checkpoint, name.endswith(OPEN)
    has_parent = not is_open and checkpoint.parent in timeline.links
    before = _load(timeline, checkpoint.parent or "") if has_parent else None
    # Under durability="exit", the parent may be many steps back.
    follows = before is not None and before.checkpoint.step + 1 == checkpoint.step
    origin = saved if is_open else before if follows and checkpoint.source == "loop" else None
    records = inspection.records_of(origin).values() if origin else ()
    usages = [record.usage for record in records if record.usage]
    tasks = _tasks(timeline, origin, is_open) if origin else ()
    values, given = _values(saved), checkpoint.frontier.input
    return {
        **timeline.row(name, timeline.summaries([timeline.links[checkpoint.id]])),
        "retries": sum(len(usage.retries) for usage in usages),
        "usage": costs.usage((call for one in usages for call in one.calls), timeline.prices),
        "checkpoint_id": to_data(checkpoint.id),
        "newest": checkpoint.id == next(reversed(timeline.links)),
        "next": to_data([node for _, node in inspection.tasks_due(saved)]),
        "input": None if given is MISSING else to_data(given),
        "values": values,
        **_diff(values if is_open else _values(before) if before else {}, values),
        "tasks": [_told(task, mask) for task in tasks],
        "callers": to_data([[ns, id + OPEN] for ns, id in checkpoint.lineage.parents.items()]),
        "metadata": to_data(dict(checkpoint.metadata or {})),
    }


def compare(timeline: Timeline, first: str, second: str) -> Data:
    """What differs between two steps' states, and the steps since their branches parted."""
    saved = [_load(timeline, timeline.resolve(name)) for name in (first, second)]
    lines = [timeline.ancestry(one.checkpoint.id) for one in saved]
    shared = sum(a == b for a, b in zip(*lines, strict=False))
    sides = []
    for line in lines:
        summaries = timeline.summaries(own := line[shared:])
        calls = (call for summary in summaries.values() for call in summary.calls)
        rows = [timeline.row(link.id, summaries) for link in own[-MAX_CHANGES:]]
        sides.append(
            {"steps": len(own), "rows": rows, "usage": costs.usage(calls, timeline.prices)}
        )
    parted = lines[0][shared - 1 : shared]
    return {
        "parted": timeline.row(parted[0].id, timeline.summaries(parted)) if parted else None,
        "sides": sides,
        **_diff(*map(_values, saved)),
    }


def _load(timeline: Timeline, name: str) -> Saved:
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
            children.setdefault(parts.top, []).append(_task(timeline, record, is_open))
    if (patch := records.get(PATCH)) and patch.writes:
        yield _task(timeline, TaskRecord("Command", True, patch.writes), is_open)
    sends = [*saved.checkpoint.frontier.sends, *(patch.goto if patch else ())]
    sent = (_SHORT.repr(send.arg) for send in sends if not isinstance(send, str))
    for key, node in inspection.tasks_due(saved):  # which has the Sends first
        ns = namespaces.join(timeline.ns, f"{node}:{task_id(saved.checkpoint.id, key)}")
        yield {
            **_task(timeline, records.get(key, TaskRecord(node)), is_open),
            **({} if is_open else {"status": "done"}),
            "name": to_data(node),
            "sent": to_data(next(sent, None)),
            "children": children.pop(key, []),
            "subgraphs": to_data(_subgraphs(timeline.namespaces, ns)),
        }
    for orphans in children.values():  # the effects of a subgraph that keeps no checkpoints
        yield from orphans


def _task(timeline: Timeline, record: TaskRecord, is_open: bool) -> Data:
    retries, calls = record.usage or ((), ())
    return {
        **inspection.task_of(record, True, live=is_open),
        "kind": "effect" if record.effect else "tool" if record.is_tool_call else "task",
        "begun": record.effect[1] if record.effect else None,
        "handled": record.handled,
        "retries": to_data(list(retries)),
        "usage": costs.usage(calls, timeline.prices),
        "answers": [
            to_data({**receipt._asdict(), "at": inspection.moment(receipt.at)})
            for receipt in record.receipts
        ],
        "sent": None,
        "children": [],
        "subgraphs": [],
    }


def _told(task: Data, mask: ErrorMask) -> Data:
    return {
        **task,
        "error": mask.failure(task["error"]),
        "retries": [mask.text(error) for error in task["retries"]],
        "children": [_told(child, mask) for child in task["children"]],
    }


def _subgraphs(known: list[str], ns: str) -> list[str]:
    """The namespaces of the graphs that the task at `ns` called itself."""
    under = [one for one in known if one.startswith(ns) or one == namespaces.without_ids(ns)]
    depths = [len(namespaces.node_names(one)) for one in under]
    return [one for one, depth in zip(under, depths, strict=True) if depth == min(depths)]
