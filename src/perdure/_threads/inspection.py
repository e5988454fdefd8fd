"""Stored threads as JSON data, read without the graph's code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from perdure._drive.imported import IMPORTED
from perdure._io.sync import SYNC, drive
from perdure._model import ids
from perdure._model.constants import END, MISSING, PREVIOUS, RETURN, ROOT
from perdure._model.control import Interrupt
from perdure._model.ports import Entry, Storable
from perdure._model.records import (
    LAST_DAY,
    PATCH,
    Failure,
    Question,
    Saved,
    TaskKey,
    TaskRecord,
    ThreadInfo,
    is_branch_key,
    task_keys,
)
from perdure._storage.log import RowLog
from perdure._threads.data import to_data
from perdure._threads.listing import status_of

Data = dict[str, Any]

_PAGE = 100


def summary(log: RowLog, info: ThreadInfo) -> Data:
    return {
        "thread_id": to_data(info.thread_id),
        "status": status_of(log, info),
        "graph": to_data(info.graph),
        "created_at": moment(info.created_at),
        "updated_at": moment(info.updated_at),
        "error": failure(info.error),
    }


def failure(error: Failure | None) -> Data | None:
    return error and to_data({"summary": error.summary, "traceback": error.traceback})


def question(asked: Interrupt[Any]) -> Data:
    fields = {"id": asked.id, "value": asked.value, "response_schema": asked.response_schema}
    return to_data(fields)  # type: ignore[no-any-return]


def newest(log: RowLog, thread_id: str) -> Saved | None:
    return drive(log.reader(thread_id, None).load(SYNC, ""))


def detail(log: RowLog, info: ThreadInfo, saved: Saved | None) -> Data:
    """The thread as it is now. Without the reducers, `values` lacks the writes of an open step."""
    found = {**summary(log, info), "context_withheld": info.context_withheld}
    if saved is None:
        nothing: Data = {"values": {}, "next": [], "tasks": [], "interrupts": []}
        return {**found, "checkpoint_id": None, "step": None, **nothing}
    tasks = _tasks(saved, live=True)
    return {
        **found,
        "checkpoint_id": saved.checkpoint.id,
        "step": saved.checkpoint.step,
        "values": values_of(saved.checkpoint.values),
        "next": to_data(next_nodes(saved)),
        "tasks": tasks,
        "interrupts": [asked for task in tasks if task["top"] for asked in task["interrupts"]],
    }


def entries(
    log: RowLog,
    thread_id: str,
    ns: str = "",
    before: str | None = None,
    graph: Storable | None = None,
) -> Iterator[Entry]:
    """The checkpoints of all branches, newest first, read a page at a time."""
    reader = log.reader(thread_id, graph)
    while page := drive(reader.page(SYNC, ns, before, _PAGE)):
        before = page[-1].id
        yield from page


def history(log: RowLog, thread_id: str, with_values: bool = True) -> Iterator[Data]:
    """Each of `entries`, with the tasks that started from it."""
    for entry in entries(log, thread_id):
        saved = entry.read()
        checkpoint, given = saved.checkpoint, saved.checkpoint.frontier.input
        yield {
            "checkpoint_id": checkpoint.id,
            "parent_checkpoint_id": checkpoint.parent,
            "step": checkpoint.step,
            "source": checkpoint.source,
            "created_at": checkpoint.created_at or ids.created_at(checkpoint.id),
            "metadata": to_data(entry.metadata),
            "input": None if given is MISSING else to_data(given),
            **({"values": values_of(checkpoint.values)} if with_values else {}),
            "next": to_data([node for _, node in tasks_due(saved)]),
            "tasks": _tasks(saved, live=False),
        }


def as_datetime(seconds: float) -> datetime:
    """A sleep may name any time at all."""
    return datetime.fromtimestamp(min(max(seconds, 0), LAST_DAY), UTC)


def moment(seconds: float) -> str:
    return as_datetime(seconds).isoformat(timespec="microseconds")


def values_of(stored: dict[str, Any]) -> Any:
    """An entrypoint's result, and a state that has no fields, are stored under reserved keys."""
    for key in (ROOT, END):
        if key in stored:
            return to_data(stored[key])
    return to_data(stored)


def records_of(saved: Saved) -> dict[str, TaskRecord]:
    return {**(saved.checkpoint.carried or {}), **saved.records}


def tasks_due(saved: Saved) -> list[tuple[str, str]]:
    """The (key, node) of the step's tasks, those that a `Command` given as input added too."""
    frontier = saved.checkpoint.frontier
    if patch := saved.records.get(PATCH):
        nodes = sorted({*frontier.nodes, *(t for t in patch.goto if isinstance(t, str))})
        sends = [*frontier.sends, *(t for t in patch.goto if not isinstance(t, str))]
        frontier = frontier._replace(nodes=tuple(nodes), sends=sends)
    beyond = [(key, TaskKey.of(key).node) for key in saved.records if is_branch_key(key)]
    if not beyond:
        return task_keys(frontier)
    # In an eager step, a node of the frontier may have waited, and then run under another key.
    later = {node for _, node in beyond}
    first = [one for one in task_keys(frontier) if one[0] in saved.records or one[0] not in later]
    return [*first, *beyond]


def next_nodes(saved: Saved) -> list[str]:
    """A step that has yet to close must not pass for a finished thread, so it keeps them all."""
    records, due = records_of(saved), tasks_due(saved)
    waiting = [node for key, node in due if key not in records or not records[key].done]
    return waiting or [node for _, node in due]


def pending(saved: Saved | None) -> list[Question]:
    """Each once: tasks that ran into one budget share its question."""
    records = node_records(saved) if saved else ()
    return list({q.interrupt.id: q for record in records for q in record.pending()}.values())


def node_records(saved: Saved) -> list[TaskRecord]:
    """Those of the step's nodes, which hold every question that was asked beneath them."""
    records = records_of(saved)
    return [records[key] for key, _ in tasks_due(saved) if key in records]


def _tasks(saved: Saved, live: bool) -> list[Data]:
    """The step's nodes, then the recorded calls that they made."""
    records = records_of(saved)
    nodes = [records.pop(key, TaskRecord(node)) for key, node in tasks_due(saved)]
    patch = records.pop(PATCH, None)
    records.pop(IMPORTED, None)
    given = [TaskRecord("Command", True, patch.writes)] if patch and patch.writes else []
    return [
        *(task_of(record, True, live) for record in (*given, *nodes)),
        *(task_of(record, False, live) for record in records.values()),
    ]


def task_of(record: TaskRecord, top: bool, live: bool) -> Data:
    waits = record.pending()
    status = "error" if record.error else "paused" if waits else "pending"
    return {
        "name": to_data(record.name),
        "top": top,
        "status": "done" if record.done else status,
        "result": to_data(result_of(record.writes)),
        "interrupts": [question(q.interrupt) for q in (waits if live else record.questions)],
        "answers": to_data(record.answers or {}),
        "error": failure(record.error),
    }


def result_of(writes: Iterable[tuple[str, Any]]) -> Any:
    """What a task returned: its update, or a list of updates if it wrote to a key twice."""
    writes = [write for write in writes if write[0] != PREVIOUS]
    update = dict(writes)
    for key in (RETURN, END, ROOT):
        if key in update:
            return update[key]
    return (update or None) if len(update) == len(writes) else [{k: v} for k, v in writes]
