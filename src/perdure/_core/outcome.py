"""The record of a task that has paused or failed, and when its thread is next due."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from perdure._core import answers
from perdure._model.control import Interrupt
from perdure._model.records import Failure, Question, Status, TaskRecord, total_usage


class OpenQuestions(Struct):
    """What has happened, in this run, to the questions under one task of the root graph."""

    lock: Any  # held while the task's record is replaced
    asked: dict[str, Question] = field(default_factory=dict)
    reopened: dict[str, Question] = field(default_factory=dict)  # answered, and the task failed
    refused: set[str] = field(default_factory=set)  # answered, but not as the schema demands
    breakpoints_shown: list[str] = field(default_factory=list)  # of subgraphs


def with_history(record: TaskRecord, prior: TaskRecord) -> TaskRecord:
    """A new attempt's record, with the questions, answers and effort of the earlier ones."""
    return replace(
        record,
        questions=prior.questions,
        answers=prior.answers,
        receipts=prior.receipts,
        usage=total_usage(prior.usage, record.usage),
    )


def paused(
    record: TaskRecord, asked: Sequence[Interrupt[object]], open: OpenQuestions, is_root: bool
) -> TaskRecord:
    questions = [open.asked.get(one.id) or Question(one, "?") for one in asked]
    if [question.kind for question in questions] == ["budget"]:
        # It was stopped short of what it had asked before, whose deadlines must stand.
        questions += (question for question in record.pending() if question.kind != "budget")
    breakpoints_shown = [*record.breakpoints_shown, *open.breakpoints_shown] if is_root else ()
    error = record.error if record.handled else None
    return replace(record, questions=questions, breakpoints_shown=breakpoints_shown, error=error)


def failed(
    record: TaskRecord, failure: Failure | None, open: OpenQuestions, is_root: bool
) -> TaskRecord:
    """`failure` is None if all that failed is an answer that did not fit its question."""
    error = record.error if record.handled or failure is None else failure
    if not is_root:
        return replace(record, error=error)
    kept = {id: given for id, given in (record.answers or {}).items() if id not in open.refused}
    waiting = [q for q in record.questions if q.interrupt.id not in kept and q.kind != "budget"]
    # An answer that came in time may be replaced at any time.
    reopened = [
        q if id in open.refused else q._replace(until=None) for id, q in open.reopened.items()
    ]
    questions = list({q.interrupt.id: q for q in (*waiting, *reopened)}.values())
    receipts = [one for one in record.receipts if one.interrupt_id not in open.refused]
    return replace(record, error=error, questions=questions, answers=kept, receipts=receipts)


def due_at(
    status: Status, unfinished: Sequence[TaskRecord | None], started_by_worker: bool
) -> float | None:
    """When a worker should go on with a thread that a run leaves with these tasks. 0 is now."""
    wake_at = answers.waking_time(unfinished)
    if status != "stopped":
        return wake_at if status == "paused" else None
    # One worker's unfinished run is the next one's. And a stopped run may not have looked at the
    # signals that woke it, so a worker must; that runs nothing which is not due.
    only_waits = wake_at is not None and all(map(answers.unanswered, unfinished))
    return 0.0 if started_by_worker or only_waits else None
