"""Several Commands for the parent graph, from one step of a subgraph."""

import asyncio
import operator
import time
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from perdure.channels import EphemeralValue, Topic
from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import InvalidUpdateError, ParentCommand
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode
from perdure.testing import crash_everywhere
from perdure.types import Command, Send, interrupt
from tests.support.graphs import THREAD, beside, chain, say


class Desk(TypedDict, total=False):
    log: Annotated[list, operator.add]
    owner: str


BOTH = {"log": ["a", "b", "at a", "at b"], "owner": "b"}


def up(name):
    return Command(graph=Command.PARENT, update={"log": [name], "owner": name}, goto=f"to_{name}")


def late(name):
    return lambda _: time.sleep(0.02) or up(name)


def around(inner):
    builder = chain(Desk, inner=inner.compile())
    return builder.add_node("to_a", say("at a")).add_node("to_b", say("at b"))


def from_nodes():
    return beside(Desk, a=late("a"), b=lambda _: up("b"))


def from_sends():
    builder = StateGraph(Desk).add_node("hand", lambda name: up(name))
    return builder.add_conditional_edges(START, lambda _: [Send("hand", "a"), Send("hand", "b")])


def from_a_list():
    return chain(Desk, both=lambda _: [up("a"), up("b")])


def calling(*tools):
    calls = [{"name": tool.__name__, "args": {}, "id": tool.__name__} for tool in tools]
    node = ToolNode(tools)
    return chain(Desk, tools=lambda _: node.invoke({"messages": [AIMessage("", tool_calls=calls)]}))


def from_tools():
    def first():
        """Hand over to a."""
        return late("a")(None)

    def second():
        """Hand over to b."""
        return up("b")

    return calling(first, second)


SOURCES = pytest.mark.parametrize("inner", [from_nodes, from_sends, from_a_list, from_tools])


@SOURCES
def test_all_updates_and_targets_arrive_in_task_order(inner):
    graph = around(inner()).compile()
    assert graph.invoke({}) == asyncio.run(graph.ainvoke({})) == BOTH


@SOURCES
def test_they_arrive_once_wherever_the_run_crashes(inner):
    assert crash_everywhere(lambda: around(inner()), {})


@SOURCES
def test_they_stop_at_the_graph_that_called_theirs(inner):
    graph = chain(Desk, middle=around(inner()).compile(), last=say("last")).compile()
    assert graph.invoke({}) == {"log": [*BOTH["log"], "last"], "owner": "b"}


@pytest.mark.parametrize("checkpointer", [None, True])
def test_they_wait_for_a_sibling_that_asks(saver, durability, checkpointer):
    ran = []
    inner = beside(
        Desk, a=lambda _: up(interrupt("Who?")), b=lambda _: ran.append(1) or [up("b"), up("b")]
    )
    builder = chain(Desk, inner=inner.compile(checkpointer))
    graph = builder.add_node("to_a", say("at a")).add_node("to_b", say("at b")).compile(saver)
    paused = graph.invoke({}, THREAD, durability=durability)
    assert ([one.value for one in paused["__interrupt__"]], paused["log"]) == (["Who?"], [])
    done = graph.invoke(Command(resume="a"), THREAD, durability=durability)
    assert (done, ran) == ({"log": ["a", "b", "b", "at a", "at b"], "owner": "b"}, [1])


def test_they_outlast_a_sibling_that_fails():
    faults = [OSError("down")]

    def flaky(_):
        time.sleep(0.02)
        if faults:
            raise faults.pop()
        return up("b")

    graph = around(beside(Desk, a=lambda _: up("a"), b=flaky)).compile(InMemorySaver())
    with pytest.raises(OSError, match="down"):
        graph.invoke({}, THREAD)
    assert graph.invoke(None, THREAD) == BOTH


def test_graphs_that_parallel_tools_call_all_reach_the_tools_graph():
    def first():
        """Ask a."""
        return chain(Desk, a=late("a")).compile().invoke({})

    def second():
        """Ask b, once a person agrees."""
        return chain(Desk, b=lambda _: up(interrupt("Who?"))).compile().invoke({})

    builder = calling(first, second).add_node("to_a", say("at a")).add_node("to_b", say("at b"))
    graph = builder.compile(InMemorySaver())
    assert graph.invoke({}, THREAD)["__interrupt__"][0].value == "Who?"
    assert graph.invoke(Command(resume="b"), THREAD) == BOTH


def test_an_update_may_have_any_form_and_each_kind_of_key_keeps_its_rule():
    class Wide(Desk):
        brief: Annotated[str, EphemeralValue]
        heard: Annotated[list, Topic(str)]

    class Change(BaseModel):
        log: list
        owner: str

    updates = [
        Change(log=["a"], owner="a"),
        [("log", ["b"]), ("brief", "b"), ("heard", "b")],
        None,
        {"brief": "c", "heard": "c"},
    ]
    inner = chain(Desk, all=lambda _: [Command(graph=Command.PARENT, update=u) for u in updates])
    assert chain(Wide, inner=inner.compile()).compile().invoke({}) == {
        "log": ["a", "b"],
        "owner": "a",
        "brief": "c",
        "heard": ["b", "c"],
    }


def test_commands_for_different_graphs_are_refused():
    def far(_):
        raise ParentCommand(Command(graph="middle", update={"log": ["far"]}))

    middle = around(beside(Desk, a=lambda _: up("a"), b=far))
    with pytest.raises(InvalidUpdateError, match="different graphs"):
        chain(Desk, middle=middle.compile()).compile().invoke({})


def test_tools_that_each_set_a_key_of_the_parent_all_count():
    class Outer(MessagesState):
        scanned: bool
        signed: bool

    def mark(key: str):
        """Mark a key."""
        return Command(graph=Command.PARENT, update={key: True})

    graph = chain(Outer, inner=chain(MessagesState, tools=ToolNode([mark])).compile()).compile()
    calls = [{"name": "mark", "args": {"key": key}, "id": key} for key in ("scanned", "signed")]
    state = graph.invoke({"messages": [AIMessage("", tool_calls=calls)]})
    assert (state["scanned"], state["signed"]) == (True, True)
