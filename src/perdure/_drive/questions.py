"""`interrupt()`: asks a question, or returns the answer that it has been given."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar, overload

from perdure._drive.scope import Scope, current_scope
from perdure._drive.sync import SYNC, drive
from perdure._model.constants import MISSING
from perdure._model.control import Interrupt
from perdure._model.errors import GraphInterrupt, mark_invalid_resume
from perdure._model.ids import digest
from perdure._model.records import Question, TaskRecord

T = TypeVar("T")

ANY_QUESTION = ""  # the address of an answer that came before its question


@overload
def interrupt(value: Any, *, response_schema: type[T]) -> T: ...
@overload
def interrupt(value: Any, *, response_schema: dict[str, Any] | None = None) -> Any: ...
def interrupt(value: Any, *, response_schema: Any = None) -> Any:
    """Pause the run with `value` as the question, and return the answer when it is resumed.

    The node runs again from its top on `Command(resume=answer)`, and answers match its calls by
    position. A type as `response_schema` validates and converts the answer; a dict is a JSON
    Schema that is only passed on to whoever answers.
    """
    scope = current_scope("interrupt()")
    position = scope.count("questions")
    typed = response_schema is not None and not isinstance(response_schema, dict)
    schema = _adapter(response_schema).json_schema() if typed else response_schema
    asked = Interrupt(value, digest(f"{scope.id}/{position}"), response_schema=schema)
    question = scope.ledger.asked[asked.id] = Question(asked, f"{scope.address}#{position}")
    answer = _answer(scope.root, question)
    if answer is MISSING:
        scope.note_raised()
        raise GraphInterrupt((asked,))
    scope.answered = question
    if not typed:
        return answer
    try:
        return _adapter(response_schema).validate_python(answer)
    except ValueError as error:
        mark_invalid_resume(error)
        scope.ledger.refused.add(asked.id)
        raise


@lru_cache(maxsize=256)
def _adapter(schema: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(schema)


def _answer(root: Scope, question: Question) -> Any:
    """The recorded answer or, failing that, one that this run brought for the same position.

    The second kind arises when an edit or a fork has given the question a new id.
    """
    id, offers, journal = question.interrupt.id, root.run.offers, root.run.journal
    with root.ledger.lock:
        record = root.task.record or TaskRecord(root.node.name)
        if record.answers and id in record.answers:
            if offers:
                offers.pop(question.address, None)
            return record.answers[id]
        if not offers or journal is None:
            return MISSING
        answer = offers.pop(question.address, MISSING)
        if answer is MISSING and (answer := offers.pop(ANY_QUESTION, MISSING)) is MISSING:
            return MISSING
        answers = {**(record.answers or {}), id: answer}
        root.task.record = replace(record, questions=[question], answers=answers)
        journal.record(root.step.checkpoint, root.key, root.task.record, now=True)
    if journal.writer.background:
        drive(journal.commit(SYNC, now=True))
    return answer
