"""Gives a trial's target what it waits for, since no person attends a trial."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from perdure._drive import questions
from perdure._drive.scope import TaskScope
from perdure._model.control import Interrupt
from perdure._model.errors import PerdureError
from perdure._model.records import Question


class UnansweredError(PerdureError):
    """The target has paused for something that its case does not have."""


def answer(scope: TaskScope, asked: Sequence[Interrupt[Any]], answers: Sequence[Any]) -> bool:
    """Record the answers in the trial's task. False if it must really wait, as for a limit."""
    if not asked:
        raise UnansweredError(
            "The target stopped at a breakpoint. Compile it without one, or ask with interrupt()."
        )
    waits = [scope.questions.asked[one.id] for one in asked]
    answerable = [question for question in waits if question.kind not in ("limit", "children")]
    for question in answerable:
        if question.kind == "sleep":
            questions.stage_answer(scope, question, None, "timer")
        else:
            source = "signal" if question.kind == "signal" else "resume"
            questions.stage_answer(scope, question, _next(scope, question, answers), source)
    return bool(answerable)


def _next(scope: TaskScope, question: Question, answers: Sequence[Any]) -> Any:
    shown, record = f"{question.interrupt.value!r:.300}", scope.task.record
    if question.kind == "budget":
        raise UnansweredError(f"The target's budget is spent: {shown}.")
    if question.about_effect:
        raise UnansweredError(f"Nobody can tell whether an effect took place: {shown}.")
    used = sum(one.source in ("resume", "signal") for one in record.receipts) if record else 0
    if used >= len(answers):
        raise UnansweredError(
            f'The target waits for answer {used + 1}, and the case has {used} under "answers". Add '
            f"one for {shown}."
        )
    return answers[used]
