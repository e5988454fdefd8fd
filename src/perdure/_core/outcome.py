"""The record of a task that has paused or failed, and when its thread is next due."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from perdure._core import answers
from perdure._model.control import Interrupt
from perdure._model.records import (
    Ending,
    Failure,
    Question,
    Status,
    TaskRecord,
    Waiting,
    total_usage,
)

_STOPS_SHORT = ("budget", "limit")
_OUTLAST_FAILURE = ("answer", "sleep", "signal")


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
    if questions and all(question.kind in _STOPS_SHORT for question in questions):
        # It has not come to what it had asked before, whose deadlines must stand.
        questions += (
            question for question in record.pending() if question.kind not in _STOPS_SHORT
        )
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
    waiting = [
        q for q in record.questions if q.interrupt.id not in kept and q.kind in _OUTLAST_FAILURE
    ]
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


def asked_at(records: Sequence[TaskRecord | None], now: float) -> float | None:
    """Since when a paused step waits for a person. Without any question it is at a breakpoint."""
    pending = [question for record in records if record for question in record.pending()]
    times = (question.since or now for question in pending if question.is_personal)
    return min(times, default=None) if pending else now


def is_unfinished(status: Status, wake_at: float | None, asked_at: float | None) -> bool:
    """Whether new input would drop work that a person or a worker is yet to go on with."""
    return status in ("running", "crashed") or wake_at is not None or asked_at is not None


Lasting = Literal["work", "time", "end"]


def lasts_on(lasting: Lasting, ending: Ending, kinds: Collection[Waiting]) -> bool:
    """Whether a queued run goes on waiting, once its thread is left so with questions of `kinds`.

    It lasts through the "work" of children and limits, through all that only takes "time", or to
    the thread's "end".
    """
    if ending.asked_at is not None:
        return lasting == "end"
    if lasting == "work":
        return ending.wake_at is not None and any(kind in ("children", "limit") for kind in kinds)
    return ending.wake_at is not None
