import asyncio
import operator
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest

from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import START, MessagesState, StateGraph
from perdure.pregel.remote import RemoteException, RemoteGraph
from perdure.types import Command


class State(TypedDict, total=False):
    log: list
    do: dict
    seen: Annotated[list, operator.add]


@pytest.fixture
def config():
    return {"configurable": {"thread_id": str(uuid4())}}


@pytest.fixture
def remote(server):
    return RemoteGraph("steps", url=server.url)


def around(remote, state=State):
    builder = StateGraph(state).add_node("far", remote).add_edge(START, "far")
    return builder.compile(InMemorySaver())


def test_it_has_the_methods_of_a_compiled_graph(remote, config):
    [asked] = remote.invoke({"do": {"ask": ["Sure?"]}}, config)["__interrupt__"]
    assert remote.get_state(config).interrupts == (asked,)
    assert list(remote.stream(Command(resume="y"), config)) == [{"act": {"log": ["y"]}}]
    edited = remote.update_state(config, {"log": ["edit"]}, "act")
    history = list(remote.get_state_history(config))
    assert (len(history), history[0].config) == (5, edited)
    assert remote.get_state(history[1].config).values["log"] == ["first", "y"]
    assert "first --> act" in remote.get_graph().draw_mermaid()
    with pytest.raises(RemoteException, match="no luck"):
        remote.invoke({"do": {"fail": "no luck"}})


@pytest.mark.parametrize("style", ["sync", "async"])
def test_as_a_node_it_passes_questions_up_and_answers_down(remote, config, style):
    graph, loop = around(remote), asyncio.Runner()

    def call(input):
        if style == "sync":
            return graph.invoke(input, config)
        return loop.run(graph.ainvoke(input, config))

    with loop:
        assert call({"log": ["in"], "do": {"ask": ["A?", "B?"]}})["__interrupt__"][0].value == "A?"
        assert call(Command(resume="a"))["__interrupt__"][0].value == "B?"
        assert call(Command(resume="b"))["log"] == ["in", "first", "a", "b"]


def test_a_node_that_was_cut_off_joins_its_run_and_starts_no_other(remote, config, client, gate):
    graph = around(remote)

    async def cut_off():
        given = {"log": ["in"], "do": {"gate": gate.path}}
        task = asyncio.create_task(graph.ainvoke(given, config))
        await asyncio.to_thread(gate.reached)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cut_off())
    gate.open()
    assert graph.invoke(None, config)["log"] == ["in", "first", "act"]
    assert len(client.runs.list(config["configurable"]["thread_id"])) == 1


def test_its_tokens_reach_a_stream_that_asks_for_subgraphs(client, config):
    graph = around(RemoteGraph("chat", sync_client=client), MessagesState)
    chunks = list(graph.stream({"messages": "hi"}, config, stream_mode="messages", subgraphs=True))
    tokens = [message.content for ns, (message, _) in chunks if ns and ns[0].startswith("far:")]
    assert len(tokens) > 1
    assert "".join(tokens) == graph.get_state(config).values["messages"][-1].content
