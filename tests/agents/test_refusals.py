"""A refused call is explained in terms of sessions, and of methods that an agent has."""

import pytest

from perdure.agents import START, Workflow
from perdure.durable import wait_for
from perdure.errors import ThreadBusyError, UnknownInterruptError
from tests.agents.scripts import Bank, call, events_of, scripted


def test_a_resume_without_the_owners_id_says_to_pass_it(way):
    agent = scripted(call("pay", amount=5), "Over.", tools=[Bank().pay])
    way.run(agent, "Pay", session_id="s", user_id="ada")
    with pytest.raises(PermissionError, match=r"Session 's' .* no user_id. Pass its owner's"):
        way.resume(agent, "s", True)
    with pytest.raises(PermissionError, match=r"Session 's' .* user_id='eve'"):
        events_of(agent.stream("Hi", session_id="s", user_id="eve"))


def test_an_answer_that_fits_no_question_says_how_to_go_on():
    flow = Workflow("w").add_node("wait", lambda _: wait_for("go")).add_edge(START, "wait")
    flow.run_sync(session_id="s")
    with pytest.raises(UnknownInterruptError, match=r"resume\(\) without an answer"):
        flow.resume_sync("s", True)
    with pytest.raises(UnknownInterruptError, match=r"pending\(\) lists") as caught:
        flow.resume_sync("s", {"0" * 32: True})
    assert caught.value.reason == "not_pending"


def test_an_error_from_inside_the_run_is_not_blamed_on_its_session():
    inner = Workflow("inner").add_node("again", lambda _: inner.run_sync(session_id="busy"))
    inner.add_edge(START, "again")
    outer = Workflow("outer").add_node("call", lambda _: inner.run_sync(session_id="busy"))
    with pytest.raises(ThreadBusyError, match=r"Session 'busy' is busy.*another session_id"):
        outer.add_edge(START, "call").run_sync(session_id="free")
