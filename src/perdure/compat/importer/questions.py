"""Gathers the questions and answers under a task of the root graph into that task's record.

LangGraph keeps them with the task that asked, and repeats the open one in each task above it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from perdure._drive.imported import UNPLACED
from perdure._model.control import Interrupt
from perdure._model.ids import digest
from perdure._model.records import Question, TaskRecord
from perdure.compat.importer.steps import Task


def gathered(root: Task, record: TaskRecord | None) -> tuple[TaskRecord | None, list[Question]]:
    """`record` with all that is asked and answered under `root`, and the place of each id."""
    answers: dict[str, Any] = {}
    asked: list[Question] = []
    places: list[Question] = []
    for task in _open_tasks(root):
        ids = {n: Interrupt(None, digest(f"{task.id}/{n}")) for n in range(len(task.answers))}
        if own := _own_question(task):
            ids[own[0]] = own[1]
            asked.append(Question(own[1], f"{task.address}#{own[0]}"))
        answers |= {ids[n].id: answer for n, answer in enumerate(task.answers)}
        places += [Question(Interrupt(None, one.id), f"{task.id}/{n}") for n, one in ids.items()]
    known = {question.interrupt.id for question in asked} | root.asked_inside
    known |= {one.id for task in _family(root) if task.done for one in task.interrupts}
    for one in root.interrupts:
        if one.id not in known:
            asked.append(Question(one, UNPLACED + one.id))
            places.append(Question(Interrupt(None, one.id), UNPLACED))
    if root.done or not (asked or answers or record):
        return record, []
    record = record or TaskRecord(root.name or "")
    waiting = [question for question in asked if question.interrupt.id not in answers]
    # An error beside an open question is an earlier attempt's.
    error = None if waiting and not record.handled else record.error
    return replace(record, questions=waiting or asked, answers=answers, error=error), places


def asked_in(task: Task) -> list[str]:
    """The ids that the tasks above `task` need not account for."""
    if task.done:
        return [one.id for one in task.interrupts]
    return [own[1].id] if (own := _own_question(task)) else []


def _family(top: Task) -> list[Task]:
    return [task for task in top.step.tasks.values() if task.top is top]


def _open_tasks(root: Task) -> Iterator[Task]:
    inner = (task for step in root.inner.values() for task in step.tasks.values())
    return (task for task in (*_family(root), *inner) if not _is_over(task))


def _is_over(task: Task) -> bool:
    outer = task.parent or task.step.caller
    return task.done or (outer is not None and _is_over(outer))


def _own_question(task: Task) -> tuple[int, Interrupt[Any]] | None:
    """The position of the last question that the task's own code paused at, and that question."""
    answered, ns = len(task.answers), task.their_ns
    for one in task.interrupts:
        if ns is None:  # a child without a name, and so without a subgraph
            children = (t for t in task.step.tasks.values() if t.parent is task)
            if all(one.id != theirs.id for child in children for theirs in child.interrupts):
                return answered, one
            continue
        # An id stands for the namespace and the position; in older releases, the namespace alone.
        texts = [ns, *(f"{ns}|{n}" for n in range(1, answered + 1))]
        ids = [xxh3_128_hexdigest(text.encode()) for text in texts]
        if one.id in ids:
            failed = task.record is not None and task.record.error is not None
            return (ids.index(one.id) if failed else answered), one
    return None
