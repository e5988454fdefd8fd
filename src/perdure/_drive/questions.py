"""`interrupt()`: asks a question, or returns the answer that it has been given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta
from functools import lru_cache
from math import isfinite
from typing import Any, NoReturn, TypeVar, overload

from perdure._core import access, answers
from perdure._core.resume import ANY_QUESTION
from perdure._core.state import detached
from perdure._drive import carried_effects, outside
from perdure._drive.imported import id_of_question
from perdure._drive.readers import running_task
from perdure._drive.scope import TaskScope, current_scope
from perdure._io.driver import now
from perdure._io.sync import SYNC, drive
from perdure._model.constants import MISSING
from perdure._model.control import Interrupt
from perdure._model.crossings import Crossing
from perdure._model.errors import GraphInterrupt, mark_invalid_resume
from perdure._model.ids import digest
from perdure._model.records import LAST_DAY, Answer, Question, TaskRecord

T = TypeVar("T")
When = float | timedelta | datetime


@overload
def interrupt(
    value: Any,
    *,
    response_schema: type[T],
    expires_in: When | None = None,
    default: Any = ...,
    allowed: Iterable[str] | None = None,
) -> T: ...
@overload
def interrupt(
    value: Any,
    *,
    response_schema: dict[str, Any] | None = None,
    expires_in: When | None = None,
    default: Any = ...,
    allowed: Iterable[str] | None = None,
) -> Any: ...
def interrupt(
    value: Any,
    *,
    response_schema: Any = None,
    expires_in: When | None = None,
    default: Any = MISSING,
    allowed: Iterable[str] | None = None,
) -> Any:
    """Pause the run with `value` as the question, and return the answer when it is resumed.

    The node runs again from its top on `Command(resume=answer)`, and answers match its calls by
    position. A type as `response_schema` validates and converts the answer; a dict is a JSON
    Schema that is only passed on to whoever answers.

    After `expires_in` seconds the answer is `default` or, without one, `TimeoutError` is raised.
    With `allowed`, only a call with one of those `user_id`s may answer.
    """
    scope = current_scope("interrupt()")
    if default is not MISSING and expires_in is None:
        raise TypeError("interrupt(default=...) needs expires_in, to say when it applies.")
    typed = response_schema is not None and not isinstance(response_schema, dict)
    schema = _adapter(response_schema).json_schema() if typed else response_schema
    until = None if expires_in is None else deadline("expires_in", expires_in)
    question = pose(scope, lambda _: value, until, schema=schema, allowed=_users(allowed))
    answer = answer_to(scope, question)
    if answer is None and is_over(question):
        given = (None, "timeout") if default is MISSING else (default, "default")
        answer = settle(scope, question, *given)
    if answer is None:
        pause(scope, question)
    if answer.source == "timeout":
        raise TimeoutError(f"Nobody answered {value!r:.200} before it expired.")
    if answer.source != "resume":
        return answer.answer
    scope.attempt.answered = question
    try:
        return _adapter(response_schema).validate_python(answer.answer) if typed else answer.answer
    except ValueError as error:
        refuse(scope, question, error)


@lru_cache(maxsize=256)
def _adapter(schema: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(schema)


def _users(allowed: Iterable[str] | None) -> list[str] | None:
    users = None if allowed is None else [allowed] if isinstance(allowed, str) else list(allowed)
    if users is not None and not (users and all(isinstance(user, str) for user in users)):
        raise ValueError(f"`allowed` must list one or more user ids as text, not {users!r:.200}.")
    return users


def deadline(what: str, when: When) -> float:
    """Seconds since 1970. A datetime without a zone is local time."""
    seconds = when.total_seconds() if isinstance(when, timedelta) else when
    if isinstance(seconds, datetime):
        if seconds.tzinfo is None and seconds.year in (MINYEAR, MAXYEAR):  # no local time has them
            seconds = seconds.replace(tzinfo=UTC)
        return min(seconds.timestamp(), LAST_DAY)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be seconds, a timedelta or a datetime, not {when!r:.100}.")
    if not isfinite(seconds) or now() + seconds > LAST_DAY:
        raise ValueError(f"{what} must end before the year 10000, and {when!r} does not.")
    return now() + max(seconds, 0)


def pose(
    scope: TaskScope,
    value: Callable[[Any], Any],
    until: float | None = None,
    schema: Any = None,
    position: int | str | None = None,
    **terms: Any,
) -> Question:
    """The scope's next question, with the deadline that it had when it was first asked.

    `value` makes what the caller is shown from that deadline.
    """
    position = scope.count("questions") if position is None else position
    address, since = f"{scope.address}#{position}", now()
    id = digest(f"{scope.original_id if 'kind' in terms else scope.id}/{position}")
    earlier = answers.asked_before(scope.root.task.record, id, address)
    if earlier is not None and (earlier.until is None) == (until is None):
        since, until = earlier.since or since, earlier.until
    shown = value(until)
    asked = Interrupt(shown, id_of_question(scope, position, shown) or id, response_schema=schema)
    question = Question(asked, address, since=since, until=until, **terms)
    scope.questions.asked[asked.id] = question
    return question


def is_over(question: Question) -> bool:
    return question.until is not None and question.until <= now()


def pause(scope: TaskScope, question: Question) -> NoReturn:
    scope.note_raised()
    paused = GraphInterrupt((question.interrupt,))
    if scope.run.setup.records:
        outside.OpenCall(scope, _crossing(question)).fail(paused)
    raise paused


def _crossing(question: Question) -> Crossing:
    shown = {"kind": "sleep"} if question.kind == "sleep" else question.interrupt.value
    return Crossing("question", question.kind, {"value": shown, "allowed": question.allowed})


def _noted(scope: TaskScope, question: Question, answer: Answer) -> Answer:
    if scope.run.setup.records:
        outside.OpenCall(scope, _crossing(question)).end([answer.answer, answer.by, answer.source])
    return answer


def refuse(scope: TaskScope, question: Question, error: Exception) -> NoReturn:
    """The answer does not fit, so the question stays open."""
    mark_invalid_resume(error)
    scope.attempt.answered = question
    scope.questions.refused.add(question.interrupt.id)
    raise error


def answer_to(scope: TaskScope, question: Question) -> Answer | None:
    """The recorded answer or, failing that, one that this run brought for the same position.

    The second kind arises when an edit or a fork has given the question a new id.
    """
    if (stand_in := outside.STAND_IN.get()) is None:
        return _answer_to(scope, question)

    async def ask() -> Answer | None:
        return _answer_to(scope, question)

    return drive(stand_in.cross(scope, SYNC, _crossing(question), ask))  # type: ignore[no-any-return]


def _answer_to(scope: TaskScope, question: Question) -> Answer | None:
    root, id = scope.root, question.interrupt.id
    run, offers, record = root.run, root.run.state.offers or {}, root.task.record
    offer = offers.pop(question.address, MISSING)
    if record is not None and record.answers and id in record.answers:
        receipt = next((one for one in reversed(record.receipts) if one.interrupt_id == id), None)
        given = Answer(id, question.interrupt.value, None, None, 0.0, "resume")
        answer = (receipt or given)._replace(answer=detached(record.answers[id]))
        return _noted(scope, question, answer)
    if not access.may_answer(question, run.options.caller_id, run.is_guest) or run.journal is None:
        return None
    if offer is MISSING and question.kind == "answer" and not is_over(question):
        offer = offers.pop(ANY_QUESTION, MISSING)
    return None if offer is MISSING else settle(scope, question, offer, "resume")


def settle(scope: TaskScope, question: Question, value: Any, source: Any) -> Answer:
    """Record an answer that arose while the task ran, before the task acts on it."""
    answer = stage_answer(scope, question, value, source)
    commit_answer(scope, answer)
    return answer


def stage_answer(
    scope: TaskScope, question: Question, value: Any, source: Any, signal: int | None = None
) -> Answer:
    question = question._replace(interrupt=detached(question.interrupt))
    root, asked = scope.root, question.interrupt
    by, journal = root.run.options.caller_id if source == "resume" else None, root.run.journal
    answer = Answer(asked.id, asked.value, detached(value), by, now(), source)
    if question.kind != "answer" and source != "resume":
        carried_effects.note_wait(scope, question, answer)

    def stage(record: TaskRecord) -> None:
        if journal is not None:
            journal.record(root.step.checkpoint, root.key, record, now=True, taken=signal)
        root.task.record = record

    with root.questions.lock:
        prior = root.task.record or TaskRecord(root.node.name)
        record = answers.accept(prior, [(question, answer)])
        try:
            stage(record)
        except BaseException:
            stage(record)  # an interrupt half way through would lose the signal, or use it twice
            raise
    return _noted(scope, question, answer._replace(answer=detached(value)))


def commit_answer(scope: TaskScope, answer: Answer) -> None:
    journal = scope.run.root.journal
    if journal is None:
        return
    if journal.writer.background and answer.source != "resume" and on_event_loop(scope):
        # Time and signals answer the same after a crash, and an effect first waits for this write.
        journal.commit_in_background()
    elif journal.writer.background or answer.source == "signal":
        drive(journal.commit(SYNC, now=True))


def on_event_loop(scope: TaskScope) -> bool:
    return scope.run.root.io.is_async and running_task() is not None
