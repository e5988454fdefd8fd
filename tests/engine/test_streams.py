import asyncio
import threading

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from perdure._drive.stream_buffers import CAPACITY
from perdure.constants import TAG_NOSTREAM
from perdure.errors import StaleRunError, ThreadBusyError
from perdure.graph import MessagesState
from perdure.graph.message import push_message
from perdure.testing import ScriptedModel
from perdure.types import interrupt
from tests.support.graphs import THREAD, Log, beside, chain, say


def test_the_shapes_of_chunks():
    graph = chain(Log, outer=chain(Log, a=say("a")).compile()).compile()
    update = {"outer": {"log": ["a"]}}
    assert list(graph.stream({})) == [update]
    assert list(graph.stream({}, stream_mode=["updates"])) == [("updates", update)]
    assert list(graph.stream({}, version="v2")) == [{"type": "updates", "ns": (), "data": update}]
    (ns, inner), outer = graph.stream({}, subgraphs=True)
    assert (ns[0].split(":")[0], inner, outer) == ("outer", {"a": {"log": ["a"]}}, ((), update))


def test_a_chunk_is_durable_when_it_is_seen_and_the_run_waits_for_its_reader(saver):
    ran = []
    graph = chain(Log, a=say("a"), b=lambda _: ran.append("b")).compile(saver)
    stream = graph.stream({}, THREAD)
    next(stream)
    assert (graph.get_state(THREAD).values, ran) == ({"log": ["a"]}, [])
    stream.close()
    graph.invoke(None, THREAD)
    assert ran == ["b"]


def test_a_fast_writer_waits_for_a_slow_reader():
    written = []

    def flood(_, writer):
        for n in range(5 * CAPACITY):
            writer(n)
            written.append(n)

    stream = chain(Log, flood=flood).compile().stream({}, stream_mode="custom")
    ahead = [len(written) - n for n in stream]
    assert len(ahead) == 5 * CAPACITY and max(ahead) <= CAPACITY + 1


def test_a_new_call_takes_over_from_a_suspended_stream(saver):
    graph = chain(Log, a=say("a"), b=say("b")).compile(saver)
    stream = graph.stream({}, THREAD)
    next(stream)
    assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}
    with pytest.raises(StaleRunError):
        next(stream)


def test_a_second_run_is_refused_while_a_node_runs(saver):
    def node(_):
        with pytest.raises(ThreadBusyError, match="'t'"):
            graph.invoke({}, THREAD)
        return {"log": ["once"]}

    graph = chain(Log, node=node).compile(saver)
    assert graph.invoke({}, THREAD) == {"log": ["once"]}


@pytest.mark.anyio
async def test_cancelling_keeps_finished_work_and_frees_the_thread(saver):
    runs, stuck = [], asyncio.Event()

    async def quick(_):
        runs.append("quick")

    async def slow(_):
        runs.append("slow")
        if not stuck.is_set():
            stuck.set()
            await asyncio.Event().wait()

    graph = beside(Log, quick=quick, slow=slow).compile(saver)
    run = asyncio.create_task(graph.ainvoke({}, THREAD))
    await stuck.wait()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    await graph.ainvoke(None, THREAD)
    assert runs == ["quick", "slow", "slow"]


def test_a_failure_lets_running_siblings_finish_and_keeps_them(saver):
    begun, failed, runs = threading.Event(), threading.Event(), []

    def sibling(_):
        begun.set()
        runs.append(failed.wait(60))

    def fail(_):
        if not failed.is_set():
            assert begun.wait(60)
            failed.set()
            raise ValueError

    graph = beside(Log, a=sibling, b=fail).compile(saver)
    with pytest.raises(ValueError):
        graph.invoke({}, THREAD)
    assert {"a": None, "__metadata__": {"cached": True}} in list(graph.stream(None, THREAD))
    assert runs == [True]


def talk(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def texts(chunks):
    return [message.content for message, _ in chunks]


@pytest.mark.anyio
async def test_tokens_of_a_sync_node_arrive_while_it_runs():
    heard = threading.Event()

    def node(state):
        reply = ScriptedModel(["one two"]).invoke("hi")
        assert heard.wait(60)
        return {"messages": [*state["messages"], reply, AIMessage("extra")]}

    graph = chain(MessagesState, node=node).compile()
    chunks = [heard.set() or c for c in graph.stream({"messages": ["hi"]}, stream_mode="messages")]
    assert texts(chunks) == ["one ", "two", "extra"]
    assert {about["langgraph_node"] for _, about in chunks} == {"node"}
    heard.clear()
    stream = graph.astream({"messages": ["hi"]}, stream_mode="messages")
    assert texts([heard.set() or c async for c in stream]) == ["one ", "two", "extra"]


@pytest.mark.parametrize(("subgraphs", "expected"), [(True, ["a ", "b"]), (False, ["a b"])])
def test_a_subgraphs_reply_is_heard_once(subgraphs, expected):
    inner = chain(MessagesState, talk=talk(ScriptedModel(["a b"]))).compile()
    graph = chain(MessagesState, inner=inner).compile()
    chunks = graph.stream({"messages": ["hi"]}, stream_mode="messages", subgraphs=subgraphs)
    assert texts(chunk[1] if subgraphs else chunk for chunk in chunks) == expected


def test_a_tagged_model_is_silent_and_a_pushed_message_is_heard():
    def node(_):
        ScriptedModel(["inner voice"], tags=[TAG_NOSTREAM]).invoke("hi")
        push_message(AIMessage("working", id="1"))

    graph = chain(MessagesState, node=node).compile()
    assert texts(graph.stream({"messages": []}, stream_mode="messages")) == ["working"]
    assert graph.invoke({"messages": []})["messages"] == [AIMessage("working", id="1")]


@pytest.mark.parametrize(
    ("x", "last"), [(1, ["tool-finished"]), (0, ["tool-error"]), (None, [])], ids=str
)
def test_the_tools_mode_reports_an_end_or_an_error_but_no_pause(saver, x, last):
    @tool
    def invert(x: int | None) -> float:
        """One over x."""
        return 1 / (interrupt("x?") if x is None else x)

    def node(_):
        try:
            invert.invoke({"x": x})
        except ZeroDivisionError:
            return

    events = chain(Log, node=node).compile(saver).stream({}, THREAD, stream_mode="tools")
    assert [event["event"] for event in events] == ["tool-started", *last]
