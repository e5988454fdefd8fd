"""A user whom a question names, in another user's session."""

import pytest

from perdure.agents import START, Team, Workflow
from perdure.errors import UnknownInterruptError, WithheldError
from perdure.testing import FakeClock
from perdure.types import interrupt
from tests.agents.scripts import call, events_of, scripted


def refund(reason: str = "") -> str:
    """Refund, if finance agrees twice."""
    for question in ("Refund?", "Sure?"):
        interrupt(question, allowed=["finance"], expires_in=60, default=False)
    return "Refunded the hospital bill."


def agent():
    return scripted(call("refund", reason="hospital"), "Get well after hospital.", tools=[refund])


def team():
    return Team.router({"clerk": agent()}, model=scripted({"route": "clerk"}).model.given)


def workflow(last=str.lower):
    flow = Workflow().add_node("refund", refund).add_node("last", last)
    return flow.add_edge(START, "refund").add_edge("refund", "last")


EACH = pytest.mark.parametrize("make", [agent, team, workflow])


def waiting(runner):
    runner.run_sync("I was in hospital.", session_id="s", user_id="alice")
    return runner


@EACH
def test_an_approver_sees_their_questions_and_nothing_else(make, way):
    runner = waiting(make())
    assert [one.value for one in runner.pending_sync("s", user_id="finance")] == ["Refund?"]
    with pytest.raises(PermissionError):
        runner.pending_sync("s", user_id="bob")
    first, last = (way.resume(runner, "s", True, user_id="finance") for _ in range(2))
    assert ([one.value for one in first.pending], first.interrupted) == (["Sure?"], True)
    assert (last.pending, last.interrupted, last.run_id) == ((), False, None)
    assert last.usage.model_calls == 0 and "hospital" not in str([vars(first), vars(last)])
    assert "hospital" in runner.resume_sync("s", user_id="alice").output


@EACH
@pytest.mark.parametrize("is_async", [False, True])
def test_an_approvers_stream_has_their_questions_and_nothing_else(make, is_async):
    runner, options = waiting(make()), {"session_id": "s", "answer": True, "user_id": "finance"}
    first, last = (
        events_of(runner.stream(**options)) if is_async else [*runner.stream_sync(**options)]
        for _ in range(2)
    )
    assert [event.kind for event in first] == ["started", "question", "completed"]
    assert [event.kind for event in last] == ["started", "completed"]


@EACH
def test_a_late_approver_hears_that_the_question_expired(make):
    with FakeClock() as clock:
        runner = waiting(make())
        (asked,) = runner.pending_sync("s", user_id="finance")
        clock.advance(61)
        runner.resume_sync("s", user_id="alice")
        with pytest.raises(UnknownInterruptError, match="has expired"):
            runner.resume_sync("s", {asked.id: True}, user_id="finance")


def test_an_approvers_stream_does_not_say_why_the_run_failed():
    flow, events = waiting(workflow(int)), []
    flow.resume_sync("s", True, user_id="finance")
    with pytest.raises(WithheldError):
        events.extend(flow.stream_sync(session_id="s", answer=True, user_id="finance"))
    assert events[-1].kind == "error" and "hospital" not in str(events)
