"""Who owns a thread, and who may answer."""

import asyncio
import traceback
from contextlib import suppress
from typing import get_args

import pytest
from langchain_core.messages import AIMessage

from perdure.agents import Agent
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import spawn
from perdure.errors import UnknownInterruptError, WithheldError
from perdure.graph import MessagesState
from perdure.prebuilt import ToolNode, ToolRuntime
from perdure.testing import FakeClock, ScriptedModel
from perdure.threads import Threads
from perdure.types import Command, StreamMode, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, beside, chain, say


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
    Threads(saver).assign(THREAD["configurable"]["thread_id"], "alice")
    graph.invoke({}, THREAD, user_id="alice")
    graph.update_state(THREAD, {"log": []})
    assert graph.invoke({}, THREAD) == {"log": ["seeded", "alice", "alice"]}
    with pytest.raises(PermissionError):
        graph.invoke({}, THREAD, user_id="bob")


@pytest.mark.parametrize("input", [{}, None, Command(resume="yes"), Command(update={"log": [1]})])
@pytest.mark.parametrize("begun", ["paused", "done", "edited"])
def test_no_user_takes_a_thread_that_the_operator_began(input, begun):
    with connect(":memory:") as saver:
        graph = chain(Log, ask=approval() if begun == "paused" else say("a")).compile(saver)
        if begun == "edited":
            graph.update_state(THREAD, {"log": ["private"]}, as_node="ask")
        else:
            graph.invoke({"log": ["private"]}, THREAD)
        for call in (graph.invoke, graph.start):
            with pytest.raises(PermissionError, match=r"operator's.*Threads.assign"):
                call(input, THREAD, user_id="bob")
        assert [thread.user_id for thread in Threads(saver).list()] == [None]


def test_an_approver_is_a_guest_on_the_operators_thread(saver):
    graph = chain(Log, ask=approval("bob"), after=whoami).compile(saver)
    graph.invoke({"log": ["private"]}, THREAD)
    assert graph.invoke(Command(resume="ok"), THREAD, user_id="bob") == {}
    assert graph.get_state(THREAD).values == {"log": ["private", "ok", None]}


def test_an_assigned_thread_goes_on_as_its_owners_with_its_children():
    with connect(":memory:") as saver:
        child = chain(Log, ask=approval()).compile(name="child")
        parent = chain(Log, a=lambda _: {"log": spawn(child, [{}])}).compile(saver, name="parent")
        threads, worker = Threads(saver), Worker(parent, child)
        id = parent.start({}).thread_id
        worker.run_once()
        threads.assign(id, "alice")
        with pytest.raises(PermissionError, match="keeps its owner"):
            threads.assign(id, "bob")
        threads.answer(id, "yes", user_id="alice")
        worker.run_once()
        assert [thread.status for thread in threads.list(user_id="alice")] == ["done", "done"]


def test_an_agents_session_without_an_owner_is_open_only_to_calls_without_a_user():
    agent = Agent("Help.", model=ScriptedModel(["private", "again"]))
    agent.graph.invoke({"prompt": "Hi"}, {"configurable": {"thread_id": "s"}})
    with pytest.raises(PermissionError):
        agent.messages_sync("s", user_id="bob")
    with pytest.raises(PermissionError):
        agent.run_sync("Hi", session_id="s", user_id="bob")
    assert len(agent.run_sync("Hi", session_id="s").messages) == 4


def test_only_the_allowed_answer_and_the_answer_is_on_record(saver):
    graph = chain(Log, ask=approval("bob"), after=whoami).compile(saver)
    with FakeClock() as clock:
        (asked,) = graph.invoke({}, THREAD, user_id="alice")["__interrupt__"]
        for user in ("alice", "carol", None):
            with pytest.raises(PermissionError):
                graph.invoke(Command(resume="yes"), THREAD, user_id=user)
        clock.advance(hours=1)
        assert graph.invoke(Command(resume="ok"), THREAD, user_id="bob") == {}
    assert graph.get_state(THREAD).values == {"log": ["ok", "alice"]}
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
    assert graph.invoke(Command(resume="yes"), THREAD, user_id="bob") == {}
    assert graph.get_state(THREAD)[:2] == ({"log": ["yes"]}, ("other",))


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


def private(then=say("diagnosis"), **terms):  # noqa: B008
    """Asks bob, and goes on to what only the owner may see."""
    model = ScriptedModel(["diagnosis"])

    def ask(_):
        return {"log": [interrupt("refund?", allowed=["bob"], **terms)]}

    def talk(_, writer):
        writer("diagnosis")
        return {"log": [model.invoke("diagnosis?").text]}

    return chain(Log, ask=ask, sub=chain(Log, talk=talk).compile(), then=then)


def waiting(builder, saver=None):
    graph = builder.compile(saver or InMemorySaver())
    (asked,) = graph.invoke({"log": ["diagnosis"]}, THREAD, user_id="alice")["__interrupt__"]
    return graph, asked


def collected(chunks):
    async def collect():
        return [chunk async for chunk in chunks]

    return asyncio.run(collect())


YES, MODES = Command(resume="yes"), [*get_args(StreamMode)]
CALLS = {
    "invoke": lambda graph, **o: graph.invoke(YES, THREAD, **o),
    "ainvoke": lambda graph, **o: asyncio.run(graph.ainvoke(YES, THREAD, **o)),
    "v2": lambda graph, **o: graph.invoke(YES, THREAD, version="v2", **o),
    "one key": lambda graph, **o: graph.invoke(YES, THREAD, output_keys="log", **o),
    "batch": lambda graph, **o: graph.batch([YES], THREAD, **o),
    "stream": lambda graph, **o: [
        *graph.stream(YES, THREAD, stream_mode=MODES, subgraphs=True, **o)
    ],
    "astream": lambda graph, **o: collected(
        graph.astream(YES, THREAD, stream_mode=MODES, version="v2", **o)
    ),
    "events": lambda graph, **o: collected(graph.astream_events(YES, THREAD, **o)),
}
EVERY_CALL = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@EVERY_CALL
def test_an_approver_is_shown_their_next_question_and_nothing_else(call):
    builder = private().add_node("more", lambda _: interrupt("again?", allowed=["bob"]))
    builder.add_node("own", lambda _: interrupt("diagnosis?"))
    graph, _ = waiting(builder.add_edge("then", "more").add_edge("then", "own"))
    told = repr(call(graph, user_id="bob"))
    assert "again?" in told and "diagnosis" not in told and "alice" not in told
    assert graph.get_state(THREAD).next == ("more", "own")


@EVERY_CALL
@pytest.mark.parametrize("kind", [ValueError, PermissionError])
def test_an_approver_is_not_told_why_the_run_failed(call, kind, caplog):
    def fail(_):
        raise kind("diagnosis")

    graph, _ = waiting(private(fail))
    with pytest.raises(WithheldError, match="answer was taken") as raised:
        call(graph, user_id="bob")
    assert "diagnosis" not in "".join(traceback.format_exception(raised.value))
    assert "diagnosis" in caplog.text and "diagnosis" in graph.get_state(THREAD).tasks[0].error


def test_an_approver_hears_that_their_answer_does_not_fit():
    graph, _ = waiting(private(response_schema=int))
    with pytest.raises(ValueError, match="valid integer"):
        graph.invoke(YES, THREAD, user_id="bob")
    assert graph.invoke(Command(resume=1), THREAD, user_id="bob") == {}


@pytest.mark.parametrize("gone_on", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_a_late_approver_hears_that_the_question_expired(saver, by_id, gone_on):
    with FakeClock() as clock:
        graph, asked = waiting(private(expires_in=60, default="no"), saver)
        clock.advance(61)
        if gone_on:
            graph.invoke(None, THREAD)
        late = Command(resume={asked.id: "yes"}) if by_id else YES
        with pytest.raises(UnknownInterruptError, match="expired") as raised:
            graph.invoke(late, THREAD, user_id="bob")
        assert (raised.value.reason, raised.value.interrupt_ids) == ("expired", (asked.id,))
        with pytest.raises(PermissionError):
            graph.invoke(late, THREAD, user_id="carol")


def test_a_late_answer_does_not_go_to_the_question_that_followed():
    def review(_):
        with suppress(TimeoutError):
            interrupt("refund?", allowed=["bob"], expires_in=60)
        interrupt("escalated: refund?", allowed=["bob", "carol"])

    with FakeClock() as clock:
        graph, asked = waiting(chain(Log, review=review))
        clock.advance(61)
        graph.invoke(None, THREAD)
        with pytest.raises(UnknownInterruptError, match="expired"):
            graph.invoke(Command(resume={asked.id: True}), THREAD, user_id="bob")
    assert graph.get_state(THREAD).next == ("review",)


def test_a_second_click_hears_that_the_question_has_its_answer():
    graph, _ = waiting(private())
    graph.invoke(YES, THREAD, user_id="bob")
    with pytest.raises(UnknownInterruptError, match="has its answer"):
        graph.invoke(YES, THREAD, user_id="bob")
