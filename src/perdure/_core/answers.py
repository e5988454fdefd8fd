"""Matches a `Command(resume=...)` to the questions that are waiting."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from perdure._core import access
from perdure._model.errors import UnknownInterruptError
from perdure._model.ids import is_interrupt_id
from perdure._model.records import NEVER, Answer, Question, TaskRecord

_INSTEAD = {
    "sleep": "It sleeps: a worker, or invoke(None, config), goes on once it is due.",
    "signal": "It waits for a signal: send that with graph.signal(config, name, payload).",
    "budget": "Its budget is spent: go on with invoke(None, config, budget=a_larger_one).",
    "children": "It waits for its children: a worker runs them, and then goes on with it.",
    "limit": "It waits for a limit: a worker, or invoke(None, config), goes on once it is due.",
}


def match(resume: Any, pending: Sequence[Question], thread_id: str | None) -> dict[str, Any]:
    """The answers in `resume` by interrupt id. Empty for a bare answer that no question awaits.

    A wait for time or a signal takes an answer only by its id, so that a second click on an
    approval cannot cut short the sleep that follows it.
    """
    ids = sorted({q.interrupt.id for q in pending if q.kind in ("answer", "sleep", "signal")})
    if is_map(resume, pending):
        if unknown := sorted(map(str, resume.keys() - set(ids))):
            raise UnknownInterruptError(
                f"Unknown or already-consumed interrupt: {', '.join(unknown)}. Thread "
                f"{thread_id!r} is waiting for {', '.join(ids) or 'no answer'}. Nothing was "
                "changed; get_state(config).interrupts lists what is pending.",
                reason="not_pending",
                interrupt_ids=unknown,
                pending_ids=ids,
            )
        return dict(resume)
    ids = sorted({question.interrupt.id for question in pending if question.kind == "answer"})
    if len(ids) > 1:
        raise UnknownInterruptError(
            "When there are multiple pending interrupts, you must specify the interrupt id when "
            f"resuming. Thread {thread_id!r} is waiting for {', '.join(ids)}. "
            "Pass Command(resume={id: answer, ...}).",
            reason="ambiguous",
            pending_ids=ids,
        )
    if pending and not ids:
        raise UnknownInterruptError(
            f"Thread {thread_id!r} has no question to answer, so nothing was changed. "
            + _INSTEAD[pending[0].kind],
            reason="not_pending",
        )
    return dict.fromkeys(ids, resume)


def open_to_guest(pending: Sequence[Question], user: str | None, resume: Any) -> list[Question]:
    """The questions that a guest may know of. Empty if `resume` aims at any other."""
    theirs = [question for question in pending if access.may_answer(question, user, is_guest=True)]
    strays = is_map(resume, pending) and resume.keys() - {q.interrupt.id for q in theirs}
    return [] if strays else theirs


def check_answerable(question: Question, user: str | None, now: float, thread_id: str) -> None:
    id = question.interrupt.id
    if not access.may_answer(question, user, is_guest=False):
        raise PermissionError(
            f"Interrupt {id} of thread {thread_id!r} may be answered only by "
            f"{', '.join(map(repr, question.allowed or ()))}, and this call has user_id={user!r}. "
            "Nothing was changed."
        )
    if question.kind == "answer" and question.until is not None and question.until <= now:
        raise UnknownInterruptError(
            f"Interrupt {id} of thread {thread_id!r} expired {now - question.until:.0f}s ago, so "
            "this answer was not taken. A worker, or invoke(None, config), goes on without it.",
            reason="expired",
            interrupt_ids=[id],
        )


def is_map(resume: Any, pending: Sequence[Question]) -> bool:
    """Whether `resume` gives answers by id, and is not itself an answer."""
    if not isinstance(resume, dict) or not resume:
        return False
    return any(q.interrupt.id in resume for q in pending) or all(map(is_interrupt_id, resume))


def accept(record: TaskRecord, given: Sequence[tuple[Question, Answer]]) -> TaskRecord:
    """`record` with these answers, whether or not it has their questions yet."""
    questions = {q.interrupt.id: q for q in (*record.questions, *(q for q, _ in given))}
    return replace(
        record,
        questions=list(questions.values()),
        answers={**(record.answers or {}), **{a.interrupt_id: a.answer for _, a in given}},
        receipts=[*record.receipts, *(answer for _, answer in given)],
        error=record.error if record.handled else None,
    )


def asked_before(record: TaskRecord | None, id: str, address: str) -> Question | None:
    """The question as it was first asked, perhaps under the id that it had before an edit."""
    if record is None:
        return None
    there = {q.interrupt.id: q for q in record.questions if q.address == address}
    if id in there:
        return there[id]
    # Each round of a subgraph's loop asks at the same address, once the last has its answer.
    is_next_round = not there.keys().isdisjoint(record.answers or ())
    return None if is_next_round else next(iter(there.values()), None)


def given_by_caller(record: TaskRecord) -> bool:
    """Whether any of its answers came from a resume, and not from time or a signal."""
    automatic = {receipt.interrupt_id for receipt in record.receipts if receipt.source != "resume"}
    return not automatic.issuperset(record.answers or ())


def has_replaced_one(record: TaskRecord | None) -> bool:
    """Whether a person has answered one of its questions anew, after the task failed."""
    ids = [receipt.interrupt_id for receipt in record.receipts] if record else []
    return len(set(ids)) < len(ids)


def in_order(receipts: Iterable[Answer]) -> list[Answer]:
    """A thread's answers, oldest first and each once. An edit copies those that no person gave."""
    once = {n if a.source == "resume" else a.interrupt_id: a for n, a in enumerate(receipts)}
    return sorted(once.values(), key=lambda answer: answer.at)


def unanswered(record: TaskRecord | None) -> list[Question]:
    """What a task waits for, if waiting is all that it has to do."""
    if record is None or (record.error and not record.handled):
        return []
    pending = record.pending()
    return pending if len(pending) == len(record.questions) else []


def waking_time(records: Iterable[TaskRecord | None]) -> float | None:
    """When one of these tasks can go on without a person."""
    times: list[float] = []
    for pending in (record.pending() for record in records if record):
        # A deadline that had passed when a limit stopped the task is not why the task waits.
        since = max((q.since or 0.0 for q in pending if q.kind == "limit"), default=-NEVER)
        waits = (q for q in pending if q.ends_by_itself)
        times += (
            q.until or NEVER for q in waits if q.kind == "limit" or (q.until or NEVER) > since
        )
    return min(times, default=None)
