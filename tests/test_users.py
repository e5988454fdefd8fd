"""Who owns a thread, and who may answer."""

import pytest
from langchain_core.messages import AIMessage

from perdure.graph import MessagesState
from perdure.prebuilt import ToolNode, ToolRuntime
from perdure.testing import FakeClock
from perdure.types import Command, interrupt
from tests.graphs import THREAD, Log, beside, chain, say


def whoami(_, runtime):
    return {"log": [runtime.user_id]}


def approval(*allowed):
    return lambda _: {"log": [interrupt("refund?", allowed=allowed or None)]}


def test_the_user_reaches_nodes_subgraphs_and_tools(saver):
    def who(runtime: ToolRuntime) -> str:
        """Say who is asking."""
        return runtime.user_id

    inner = chain(Log, inner=whoami).compile()
    graph = beside(Log, outer=whoami, sub=inner).compile(saver)
    assert graph.invoke({}, THREAD, user_id="alice") == {"log": ["alice", "alice"]}
    call = AIMessage("", tool_calls=[{"name": "who", "args": {}, "id": "1"}])
    tools = chain(MessagesState, tools=ToolNode([who])).compile()
    assert tools.invoke({"messages": [call]}, user_id="bo")["messages"][-1].content == "bo"


@pytest.mark.parametrize(
    "input",
    [{}, None, Command(resume="yes"), Command(update={"log": [1]}), Command(resume={"0" * 32: 1})],
)
def test_another_user_is_refused_and_changes_nothing(saver, input):
    graph = chain(Log, ask=approval()).compile(saver)
    (asked,) = graph.invoke({}, THREAD, user_id="alice")["__interrupt__"]
    before = list(graph.get_state_history(THREAD))
    with pytest.raises(PermissionError, match="'bob'") as refused:
        list(graph.stream(input, THREAD, user_id="bob"))
    assert asked.id not in str(refused.value) and "alice" not in str(refused.value)
    assert list(graph.get_state_history(THREAD)) == before


def test_the_operator_runs_as_the_owner_and_edits_keep_the_owner(saver):
    graph = chain(Log, a=whoami).compile(saver)
    graph.update_state(THREAD, {"log": ["seeded"]}, as_node="a")
    graph.invoke({}, THREAD, user_id="alice")
    graph.update_state(THREAD, {"log": []})
    assert graph.invoke({}, THREAD) == {"log": ["seeded", "alice", "alice"]}
    with pytest.raises(PermissionError):
        graph.invoke({}, THREAD, user_id="bob")


def test_only_the_allowed_answer_and_the_answer_is_on_record(saver):
    graph = chain(Log, ask=approval("bob"), after=whoami).compile(saver)
    with FakeClock() as clock:
        (asked,) = graph.invoke({}, THREAD, user_id="alice")["__interrupt__"]
        for user in ("alice", "carol", None):
            with pytest.raises(PermissionError):
                graph.invoke(Command(resume="yes"), THREAD, user_id=user)
        clock.advance(hours=1)
        assert graph.invoke(Command(resume="ok"), THREAD, user_id="bob") == {"log": ["ok", "alice"]}
    at = pytest.approx(clock.now().timestamp(), abs=1e-3)
    assert graph.get_answers(THREAD) == [(asked.id, "refund?", "ok", "bob", at, "resume")]


def test_an_approver_may_answer_their_question_and_do_nothing_else(saver):
    graph = beside(Log, theirs=approval("bob"), other=approval()).compile(saver)
    graph.invoke({}, THREAD, user_id="alice")
    state = graph.get_state(THREAD)
    ids = {task.name: task.interrupts[0].id for task in state.tasks}
    for input, config in [
        (Command(resume={ids["other"]: "yes"}), THREAD),
        (Command(resume=dict.fromkeys(ids.values(), "yes")), THREAD),
        (Command(resume="yes", update={"log": ["forged"]}), THREAD),
        (Command(resume="yes", goto="other"), THREAD),
        (Command(resume="yes"), state.config),
    ]:
        with pytest.raises(PermissionError):
            graph.invoke(input, config, user_id="bob")
    assert graph.invoke(Command(resume="yes"), THREAD, user_id="bob")["log"] == ["yes"]
    assert graph.get_state(THREAD).next == ("other",)


@pytest.mark.parametrize("way", ["breakpoint", "edit", "fork"])
def test_an_answer_that_comes_early_does_not_get_round_allowed(saver, way):
    graph = chain(Log, a=say("a"), ask=approval("bob"))
    graph = graph.compile(saver, interrupt_before=["ask"] if way == "breakpoint" else [])
    graph.invoke({}, THREAD, user_id="alice")
    config = list(graph.get_state_history(THREAD))[1].config if way == "fork" else THREAD
    if way == "edit":
        graph.update_state(THREAD, {"log": []})
    result = graph.invoke(Command(resume="yes"), config, user_id="alice")
    assert result["log"] == ["a"]


def test_a_replaced_answer_stays_on_record_and_a_refused_one_does_not(saver):
    graph = chain(Log, ask=lambda _: {"log": [1 / interrupt("?", response_schema=int)]})
    graph = graph.compile(saver)
    graph.invoke({}, THREAD)
    for answer, error in [("x", ValueError), (0, ZeroDivisionError)]:
        with pytest.raises(error):
            graph.invoke(Command(resume=answer), THREAD)
    graph.invoke(Command(resume=2), THREAD)
    assert [one.answer for one in graph.get_answers(THREAD)] == [0, 2]


@pytest.mark.parametrize("user", ["", 7, "x" * 513])
def test_a_user_id_is_text(user):
    with pytest.raises(ValueError, match="user_id"):
        chain(Log, a=whoami).compile().invoke({}, user_id=user)
