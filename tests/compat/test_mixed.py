"""Programs whose own imports were changed, while their libraries stay on the real LangGraph."""

import operator
from contextlib import suppress
from typing import Annotated, Literal, TypedDict

import langgraph.channels
import langgraph.checkpoint.memory
import langgraph.func
import langgraph.graph
import langgraph.managed
import langgraph.prebuilt
import langgraph.types as theirs
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolMessage

from perdure.agents import Agent
from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import MixedRuntimesError
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode
from perdure.testing import ScriptedModel
from perdure.types import Command, Send, interrupt
from tests.support.graphs import THREAD

refused = pytest.raises(MixedRuntimesError, match=r"perdure\.compat\.install\(\)")


class State(TypedDict):
    log: Annotated[list, operator.add]


def starting_with(node, builder=StateGraph, schema=State):
    built = builder(schema).add_node("first", node).add_edge(START, "first")
    return built.add_node("echo", lambda given: {"log": [given["log"][-1] * 2]})


def calling(name):
    return {"messages": [AIMessage("", tool_calls=[{"name": name, "args": {}, "id": "1"}])]}


@pytest.mark.parametrize(
    ("returned", "log"),
    [
        (theirs.Command(update={"log": ["a"]}, goto="echo"), ["in", "a", "aa"]),
        ([{"log": ["a"]}, theirs.Command(update=[("log", ["b"])])], ["in", "a", "b"]),
        (theirs.Command(goto=[theirs.Send("echo", {"log": ["s"]})]), ["in", "ss"]),
        (Command(goto=theirs.Send("echo", {"log": ["s"]})), ["in", "ss"]),
        ({"log": theirs.Overwrite(["only"])}, ["only"]),
        (theirs.Command(update={"log": theirs.Overwrite(["only"])}), ["only"]),
    ],
)
def test_their_values_steer_a_run_as_ours_do(returned, log):
    graph = starting_with(lambda _: returned).compile(InMemorySaver())
    assert graph.invoke({"log": ["in"]}, THREAD) == {"log": log}


def test_their_send_is_a_route_and_their_command_an_answer_and_an_edit():
    builder = starting_with(lambda _: {"log": [interrupt("Sure?")]})
    builder.add_conditional_edges("first", lambda _: [theirs.Send("echo", {"log": ["s"]})])
    graph = builder.compile(InMemorySaver())
    graph.invoke({"log": []}, THREAD)
    assert graph.invoke(theirs.Command(resume="yes"), THREAD) == {"log": ["yes", "ss"]}
    graph.update_state(THREAD, theirs.Command(update={"log": theirs.Overwrite(["x"])}), "echo")
    assert graph.get_state(THREAD).values == {"log": ["x"]}


def test_their_command_in_an_annotation_is_drawn():
    def first(_) -> theirs.Command[Literal["echo"]]: ...

    assert starting_with(first).nodes["first"].ends == ("echo",)


@pytest.mark.parametrize("inner", [StateGraph, langgraph.graph.StateGraph])
def test_their_command_reaches_the_parent_from_either_kind_of_subgraph(inner):
    up = theirs.Command(graph=theirs.Command.PARENT, update={"log": ["up"]}, goto="echo")
    graph = starting_with(starting_with(lambda _: up, inner).compile()).compile(InMemorySaver())
    assert graph.invoke({"log": []}, THREAD) == {"log": ["up", "upup"]}


def test_their_channels_and_managed_values_keep_their_meaning():
    class Marked(State):
        brief: Annotated[str, langgraph.channels.EphemeralValue]
        seen: Annotated[list, langgraph.channels.Topic(str, accumulate=True)]
        left: langgraph.managed.RemainingSteps

    def first(state):
        return {"log": [state["left"]], "brief": "gone", "seen": "b"}

    ours, control = (
        starting_with(first, builder, Marked)
        .add_edge("first", "echo")
        .compile()
        .invoke({"seen": "a"}, {"recursion_limit": 5})
        for builder in (StateGraph, langgraph.graph.StateGraph)
    )
    assert ours == control == {"log": [4, 8], "seen": ["a", "b"]}


def test_a_channel_that_is_built_on_theirs_is_refused():
    class Own(langgraph.channels.LastValue): ...

    with refused:
        StateGraph(Annotated[int, Own])


def test_a_tool_with_their_marks_and_command_works_in_our_tool_node():
    def count(
        state: Annotated[dict, langgraph.prebuilt.InjectedState],
        given: langgraph.prebuilt.ToolRuntime,
    ):
        """Count the messages."""
        reply = ToolMessage(str(len(state["messages"])), tool_call_id=given.tool_call_id)
        return theirs.Command(update={"messages": [reply]})

    graph = starting_with(ToolNode([count]), schema=MessagesState).compile()
    assert graph.invoke(calling("count"))["messages"][-1].content == "1"


def ask():
    """Ask a person."""
    return theirs.interrupt("Sure?")


def careless(_):
    with suppress(Exception):
        ask()


def approving_agent():
    approval = HumanInTheLoopMiddleware({"ask": True})
    return create_agent(ScriptedModel([{"name": "ask", "args": {}}]), [ask], middleware=[approval])


def with_breakpoint():
    builder = starting_with(lambda _: None, langgraph.graph.StateGraph, MessagesState)
    return builder.compile(interrupt_before=["first"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda _: ask(),
        lambda: careless,
        lambda: ToolNode([ask], handle_tool_errors=True),
        lambda: lambda _: langgraph.func.task(careless)(1).result(),
        approving_agent,
        with_breakpoint,
    ],
)
def test_their_ways_to_pause_are_refused_even_if_the_error_is_caught(make):
    graph = starting_with(make(), schema=MessagesState).compile(InMemorySaver())
    with refused:
        graph.invoke(calling("ask"), THREAD)


def test_their_interrupt_in_an_agents_tool_is_not_told_to_the_model():
    with refused:
        Agent(model=ScriptedModel([{"name": "ask", "args": {}}, "Done."]), tools=[ask]).run_sync("")


def test_their_agent_runs_as_a_node_and_pauses_on_a_thread_of_its_own():
    inner = approving_agent()
    inner.checkpointer = langgraph.checkpoint.memory.InMemorySaver()

    def first(state):
        paused = inner.invoke(state, {"configurable": {"thread_id": "its own"}})
        return {"messages": [("ai", str(len(paused["__interrupt__"])))]}

    builder = StateGraph(MessagesState).add_edge(START, "first")
    builder.add_sequence([first, ("second", create_agent(ScriptedModel(["Done."])))])
    state = builder.compile(InMemorySaver()).invoke({"messages": [("user", "hi")]}, THREAD)
    assert [message.content for message in state["messages"]] == ["hi", "1", "Done."]


def test_their_graph_refuses_our_values_instead_of_dropping_them():
    def graph(node):
        return starting_with(node, langgraph.graph.StateGraph)

    with refused:
        graph(lambda _: None).compile().invoke(Command(resume="yes"))
    with refused:
        graph(lambda _: Command(update={"log": ["a"]})).compile().invoke({"log": []})
    routed = graph(lambda _: None).add_conditional_edges("first", lambda _: [Send("echo", {})])
    with refused:
        routed.compile().invoke({"log": []})


def test_our_graph_in_theirs_leaves_their_thread_alone_and_cannot_pause():
    def outer(node, saver=None):
        builder = starting_with(starting_with(node).compile(saver), langgraph.graph.StateGraph)
        return builder.compile(langgraph.checkpoint.memory.InMemorySaver())

    graph = outer(lambda _: {"log": ["ours"]})
    assert graph.invoke({"log": []}, THREAD) == {"log": ["ours"]}
    assert [shot.metadata["step"] for shot in graph.get_state_history(THREAD)] == [1, 0, -1]
    for inner in (outer(lambda _: interrupt("Sure?")), outer(lambda _: None, InMemorySaver())):
        with refused:
            inner.invoke({"log": []}, THREAD)
