"""`sleep` and `wait_for`: questions that time and signals answer."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from perdure._core.state import detached
from perdure._drive.carried_effects import ended_wait
from perdure._drive.journal import Journal
from perdure._drive.questions import (
    When,
    answer_to,
    commit_answer,
    deadline,
    is_over,
    on_event_loop,
    pause,
    pose,
    settle,
    stage_answer,
)
from perdure._drive.readers import running_task
from perdure._drive.scope import TaskScope, current_scope
from perdure._io.sync import SYNC, ThreadGroup, drive
from perdure._model.control import SLEPT
from perdure._model.ports import Writer
from perdure._model.records import NEVER, Answer, Question

_LOOP_PATIENCE = 0.25  # seconds for which an event loop may wait for a look at the signals
MAX_SIGNAL_NAME = 128


def sleep(duration: When, /) -> Any:
    """Pause for some seconds or a timedelta, or until a datetime, and hold no process meanwhile.

    A worker, or `invoke(None, config)`, then runs the node again from its top. Put what came
    before the sleep in an `@effect`. It returns nothing, and needs no `await`.
    """
    scope, _ = _durable_scope("sleep()")
    question = pose(scope, _sleeping, deadline("sleep()", duration), kind="sleep")
    if answer_to(scope, question) is None and ended_wait(scope, question) is None:
        if not is_over(question):
            pause(scope, question)
        settle(scope, question, None, "timer")
    return None if running_task() is None else SLEPT


def _sleeping(until: float) -> dict[str, Any]:
    return {"kind": "sleep", "until": datetime.fromtimestamp(max(until, 0), UTC).isoformat()}


def wait_for(name: str, timeout: When | None = None) -> Any:
    """The payload of the thread's next signal `name`. Pauses until there is one.

    Like `interrupt()`, it is called without `await`. Raises `TimeoutError` after `timeout`.
    """
    scope, journal = _durable_scope("wait_for()")
    until = None if timeout is None else deadline("timeout", timeout)
    shown = {"kind": "signal", "name": checked_name(name)}
    question = pose(scope, lambda _: shown, until, kind="signal", signal=name)
    answer = answer_to(scope, question)
    if answer is None and (ended := ended_wait(scope, question)) is not None:
        if not ended.writes:
            raise _too_late(name)
        return detached(ended.writes[0][1])
    answer = answer or _receive(scope, journal, question, name)
    if answer is None:
        if not is_over(question):
            pause(scope, question)
        answer = settle(scope, question, None, "timeout")
    if answer.source == "timeout":
        raise _too_late(name)
    return answer.answer


def _receive(scope: TaskScope, journal: Journal, question: Question, name: str) -> Answer | None:
    """Take the oldest signal of this name, if there is one. Parallel tasks take one each."""
    writer, hurried = journal.writer, journal.writer.background and on_event_loop(scope)
    with journal.receiving:
        found = writer.known_signal(name)
        if found is None and (question.until or NEVER) >= writer.no_signals_before:
            try:
                found = _look(writer, name, hurried)
            except TimeoutError:
                # The database is slow. The thread is due at once, and its next run reads ahead.
                journal.missed_a_look = True
                pause(scope, question)
        if found is None:
            return None
        answer = stage_answer(scope, question, found[1], "signal", signal=found[0])
    commit_answer(scope, answer)
    return answer


def _look(writer: Writer, name: str, hurried: bool) -> tuple[int, Any] | None:
    if not hurried:
        return drive(writer.signal(SYNC, name))
    look = ThreadGroup(1).submit(partial(writer.signal, SYNC), name)
    return cast("tuple[int, Any] | None", look.result(_LOOP_PATIENCE))


def _too_late(name: str) -> TimeoutError:
    return TimeoutError(f"No signal {name!r} came in time.")


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_SIGNAL_NAME:
        raise ValueError(
            f"A signal's name is text of 1 to {MAX_SIGNAL_NAME} characters, not {name!r:.100}."
        )
    return name


def _durable_scope(function: str) -> tuple[TaskScope, Journal]:
    scope = current_scope(function)
    journal = scope.run.root.journal
    if journal is None:
        raise RuntimeError(
            f"Node {scope.top.node.name!r} called {function}, but nothing would remember to wake "
            "it. Compile the graph with a checkpointer."
        )
    return scope, journal
