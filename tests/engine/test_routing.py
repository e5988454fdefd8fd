"""Building a graph, and what runs next."""

import contextvars
import threading

import pytest

from perdure.errors import GraphRecursionError, InvalidUpdateError
from perdure.graph import END, START, StateGraph
from perdure.pregel import NodeBuilder, Pregel
from perdure.types import Command, Send
from tests.support.graphs import THREAD, Log, beside, chain, say


def uneven(**options):
    builder = beside(Log, a=say("a"), b=say("b")).add_node("b2", say("b2")).add_edge("b", "b2")
    return builder.add_node("end", say("end"), **options)


def test_separate_edges_are_no_join():
    graph = uneven().add_edge("a", "end").add_edge("b2", "end").compile()
    assert graph.invoke({})["log"] == ["a", "b", "b2", "end", "end"]


def test_a_join_and_a_deferred_node_run_once():
    joined = uneven().add_edge(["a", "b2"], "end")
    deferred = uneven(defer=True).add_edge("a", "end").add_edge("b2", "end")
    for builder in (joined, deferred):
        assert builder.compile().invoke({})["log"] == ["a", "b", "b2", "end"]


def test_a_half_filled_join_survives_into_the_next_run(saver):
    builder = chain(Log).add_node("a", say("a")).add_node("b", say("b")).add_node("end", say("end"))
    builder.add_conditional_edges(START, lambda s: s["log"][-1][0]).add_edge(["a", "b"], "end")
    graph = builder.compile(saver)
    graph.invoke({"log": ["a?"]}, THREAD)
    assert graph.invoke({"log": ["b?"]}, THREAD)["log"] == ["a?", "a", "b?", "b", "end"]


def test_goto_adds_to_edges_and_a_parent_command_leaves_its_subgraph():
    up = Command(graph=Command.PARENT, update={"log": ["up"]}, goto="chosen")
    inner = chain(Log, lost=say("lost"), leave=lambda _: up, never=pytest.fail).compile()
    graph = chain(Log, inner=inner, edge=say("edge")).add_node("chosen", say("chosen")).compile()
    assert graph.invoke({})["log"] == ["up", "chosen", "edge"]


def test_three_nodes_need_a_limit_of_four():
    graph = chain(Log, a=say(1), b=say(2), c=say(3)).compile()
    assert graph.invoke({}, {"recursion_limit": 4})["log"] == [1, 2, 3]
    with pytest.raises(GraphRecursionError, match="raise `recursion_limit`"):
        graph.invoke({}, {"recursion_limit": 3})


@pytest.mark.parametrize("target", ["finnish", Send("finnish", {})])
def test_an_unknown_target_is_an_error_that_suggests_the_nearest(target):
    builder = chain(Log, a=lambda _: Command(goto=target)).add_node("finish", say(1))
    with pytest.raises(InvalidUpdateError, match="Did you mean 'finish'"):
        builder.compile().invoke({})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.add_node("a", say(1)), "already present"),
        (lambda b: b.add_node("x|y", say(1)), "reserved character"),
        (lambda b: b.add_node(END, say(1)), "reserved"),
        (lambda b: b.add_edge("a", "aa").compile(), "Did you mean 'a'"),
        (lambda b: b.compile(interrupt_before=["z"]), "`z` not found"),
        (lambda b: StateGraph(Log).add_node("a", say(1)).compile(), "entrypoint"),
        (lambda b: b.compile().invoke({}, durability="always"), "Unknown durability"),
        (lambda b: b.compile().invoke({}, stream_mode="value"), "Did you mean 'values'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(chain(Log, a=say(1)))


@pytest.mark.parametrize("by_hand", [NodeBuilder, lambda: Pregel(nodes={}, channels={})])
def test_building_by_hand_is_refused(by_hand):
    with pytest.raises(NotImplementedError, match="StateGraph"):
        by_hand()


def test_tasks_run_side_by_side_up_to_the_limit():
    pair, inside, most = threading.Barrier(2, timeout=10), [], []

    def node(_):
        inside.append(1)
        most.append(len(inside))
        pair.wait()
        inside.pop()

    beside(Log, **dict.fromkeys("abcdef", node)).compile().invoke({}, {"max_concurrency": 2})
    assert max(most) == 2


@pytest.mark.anyio
async def test_context_variables_reach_nodes_and_do_not_leak():
    variable = contextvars.ContextVar("variable")

    def node(_):
        before = variable.get()
        variable.set("changed")
        return {"log": [before]}

    async def anode(state):
        return node(state)

    variable.set("caller")
    assert chain(Log, a=node, b=node).compile().invoke({})["log"] == ["caller"] * 2
    result = await chain(Log, a=anode, b=node, c=anode).compile().ainvoke({})
    assert [*result["log"], variable.get()] == ["caller"] * 4


def test_one_node_can_be_tried_alone():
    graph = chain(Log, a=lambda s, runtime: [*s["log"], runtime.context], b=pytest.fail).compile()
    assert list(graph.nodes) == [START, "a", "b"]
    assert graph.nodes["a"].invoke({"log": [1]}, context=2) == [1, 2]
