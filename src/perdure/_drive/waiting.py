"""`sleep` and `wait_for`: questions that time and signals answer."""

from __future__ import annotations

from collections.abc import Generator
from datetime import UTC, datetime
from typing import Any

from perdure._core.state import detached
from perdure._drive.journal import Journal
from perdure._drive.leftovers import ended_wait
from perdure._drive.questions import When, answer_to, deadline, is_over, pause, pose, settle
from perdure._drive.scope import Scope, current_scope
from perdure._drive.sync import SYNC, drive

MAX_SIGNAL_NAME = 128


class _Slept:
    """Harmless to await, so that the habit does not fail a thread after a week's sleep."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


def sleep(duration: When, /) -> _Slept:
    """Pause for some seconds or a timedelta, or until a datetime, and hold no process meanwhile.

    A worker, or `invoke(None, config)`, then runs the node again from its top. Put what came
    before the sleep in an `@effect`.
    """
    scope, _ = _durable_scope("sleep()")
    question = pose(scope, _sleeping, deadline("sleep()", duration), kind="sleep")
    if answer_to(scope, question) is None and ended_wait(scope, question) is None:
        if not is_over(question):
            pause(scope, question)
        settle(scope, question, None, "timer")
    return _Slept()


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
    if answer is None:
        with journal.receiving:  # parallel tasks take one signal each
            if found := drive(journal.writer.signal(SYNC, name)):
                answer = settle(scope, question, found[1], "signal", signal=found[0])
    if answer is None:
        if not is_over(question):
            pause(scope, question)
        answer = settle(scope, question, None, "timeout")
    if answer.source == "timeout":
        raise _too_late(name)
    return answer.answer


def _too_late(name: str) -> TimeoutError:
    return TimeoutError(f"No signal {name!r} came in time.")


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_SIGNAL_NAME:
        raise ValueError(
            f"A signal's name is text of 1 to {MAX_SIGNAL_NAME} characters, not {name!r:.100}."
        )
    return name


def _durable_scope(function: str) -> tuple[Scope, Journal]:
    scope = current_scope(function)
    journal = scope.run.root.journal
    if journal is None:
        raise RuntimeError(
            f"Node {scope.top.node.name!r} called {function}, but nothing would remember to wake "
            "it. Compile the graph with a checkpointer."
        )
    return scope, journal
