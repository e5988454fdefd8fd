"""A thread and its open questions, as `Threads` shows them."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from perdure._core.status import ThreadStatus
from perdure._io.driver import now
from perdure._io.sync import SYNC, drive
from perdure._model.errors import DamagedRecordError
from perdure._model.records import Question, Saved, ThreadInfo, failure_of
from perdure._storage.catalog import Catalog
from perdure._storage.log import RowLog
from perdure._threads import inspection
from perdure._threads.inspection import as_datetime
from perdure._threads.listing import status_of


@dataclass(frozen=True)
class OpenQuestion:
    """A question that waits for a person. Objects in `value` are read as their plain fields."""

    thread_id: str
    id: str
    value: Any
    deadline: datetime | None
    approvers: tuple[str, ...] | None  # None if the thread's owner may answer
    response_schema: Any
    kind: Literal["answer", "unknown_outcome"]
    refusal: str | None  # why the last queued answer did not fit, if it did not


@dataclass(frozen=True)
class ThreadView:
    """A thread as `Threads` shows it: its status, owner, next nodes, questions and error."""

    thread_id: str
    status: ThreadStatus
    graph: str
    user_id: str | None  # its owner
    next: tuple[str, ...]
    questions: tuple[OpenQuestion, ...]
    error: str | None  # the exception's repr
    traceback: str | None = field(repr=False)
    metadata: dict[str, Any]
    checkpoint_id: str | None
    parent_id: str | None  # if it is a child, or holds a call that waits for approval
    created_at: datetime
    updated_at: datetime
    cursor: str = field(repr=False)  # for `Threads.list(after=...)`


def view_of(log: RowLog, info: ThreadInfo) -> ThreadView:
    """A damaged thread has that as its error, so that it does not cost the others their list."""
    failure, status, head = info.error, status_of(log, info), None
    try:
        checkpoint_id, metadata = position_of(log, info)
        head = None if info.status == "done" else inspection.newest(log, info.thread_id)
    except DamagedRecordError as damage:
        checkpoint_id, metadata, failure = None, {}, failure_of(damage)
    return ThreadView(
        thread_id=info.thread_id,
        status=status,
        graph=info.graph,
        user_id=info.owner,
        next=tuple(inspection.next_nodes(head)) if head else (),
        questions=shown(log, info, open_questions(log, info, head)),
        error=failure.summary if failure else None,
        traceback=failure.traceback if failure else None,
        metadata=metadata,
        checkpoint_id=head.checkpoint.id if head else checkpoint_id,
        parent_id=info.parent,
        created_at=as_datetime(info.created_at),
        updated_at=as_datetime(info.updated_at),
        cursor=f"{info.updated_at!r} {info.thread_id}",
    )


def position_of(log: RowLog, info: ThreadInfo) -> tuple[str | None, dict[str, Any]]:
    """Its newest checkpoint's id, and its metadata over its last call's. No state is read."""
    newest = drive(log.reader(info.thread_id, None).page(SYNC, "", None, 1))
    of_call = dict(newest[0].metadata) if newest else {}
    for key in ("source", "step", "parents"):
        of_call.pop(key, None)
    entry = log.tables.database and Catalog(log.rows).get(info.thread_id)
    return newest[0].id if newest else None, of_call | (entry.metadata if entry else {})


def open_questions(log: RowLog, info: ThreadInfo, head: Saved | None) -> list[Question]:
    """Those that have neither expired nor an answer in the queue."""
    runs = [] if info.queued_for is None else log.queue.unfinished(info.thread_id)
    taken = {id for run in runs for id in run.takes}
    asked = (one for one in inspection.pending(head) if one.kind == "answer")
    return [q for q in asked if q.interrupt.id not in taken and not (q.until and q.until <= now())]


def shown(log: RowLog, info: ThreadInfo, questions: list[Question]) -> tuple[OpenQuestion, ...]:
    refusals = _refusals(log, info) if questions else {}
    return tuple(_shown(info, one, refusals.get(one.interrupt.id)) for one in questions)


def _shown(info: ThreadInfo, question: Question, refusal: str | None) -> OpenQuestion:
    asked = question.interrupt
    return OpenQuestion(
        thread_id=info.thread_id,
        id=asked.id,
        value=asked.value,
        deadline=None if question.until is None else as_datetime(question.until),
        approvers=None if question.allowed is None else tuple(question.allowed),
        response_schema=asked.response_schema,
        kind="unknown_outcome" if question.about_effect else "answer",
        refusal=refusal,
    )


def _refusals(log: RowLog, info: ThreadInfo) -> dict[str, str | None]:
    """Why the answers of the thread's last failed run did not fit, by the ids of the questions."""
    for run in log.queue.of_thread(info.thread_id, "error", 1, 0) if info.uses_queue else ():
        (error,) = log.queue.parts(run.run_id, "error")
        if run.bound_to and error and error.get("refusal"):
            return dict.fromkeys(run.bound_to.split(), error["for_users"])
    return {}
