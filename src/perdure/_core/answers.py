"""Matches a `Command(resume=...)` to the questions that are waiting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from perdure._model.errors import UnknownInterruptError
from perdure._model.ids import is_interrupt_id
from perdure._model.records import Question, TaskRecord


def match(resume: Any, pending: Sequence[Question], thread_id: str | None) -> dict[str, Any]:
    """The answers in `resume` by interrupt id. Empty for a bare answer that no question awaits."""
    ids = sorted({question.interrupt.id for question in pending})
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
    if len(ids) > 1:
        raise UnknownInterruptError(
            "When there are multiple pending interrupts, you must specify the interrupt id when "
            f"resuming. Thread {thread_id!r} is waiting for {', '.join(ids)}. "
            "Pass Command(resume={id: answer, ...}).",
            reason="ambiguous",
            pending_ids=ids,
        )
    return dict.fromkeys(ids, resume)


def is_map(resume: Any, pending: Sequence[Question]) -> bool:
    """Whether `resume` gives answers by id, and is not itself an answer."""
    if not isinstance(resume, dict) or not resume:
        return False
    return any(q.interrupt.id in resume for q in pending) or all(map(is_interrupt_id, resume))


def accept(record: TaskRecord, answers: Mapping[str, Any]) -> TaskRecord | None:
    """`record` with the answers to its own questions, or None if it asked none of them."""
    mine = {id: answers[id] for q in record.pending() if (id := q.interrupt.id) in answers}
    if not mine:
        return None
    return replace(record, answers={**(record.answers or {}), **mine}, error=None)
