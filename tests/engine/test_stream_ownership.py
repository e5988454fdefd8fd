"""Who may take a thread over from a stream that waits at a `yield`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from langgraph.checkpoint.memory import InMemorySaver as ForeignSaver

from perdure.agents import Agent
from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import InvalidUpdateError, StaleRunError, ThreadBusyError, UnknownInterruptError
from perdure.testing import ScriptedModel
from perdure.types import Command, interrupt
from tests.support.graphs import THREAD, Log, beside, chain, say

REFUSED = {
    "another user": (PermissionError, lambda g: g.invoke({"log": []}, THREAD, user_id="bob")),
    "a stale click": (
        UnknownInterruptError,
        lambda g: g.invoke(Command(resume={"0" * 32: 1}), THREAD),
    ),
    "bad input": (InvalidUpdateError, lambda g: g.invoke(5, THREAD)),
    "a bad edit": (InvalidUpdateError, lambda g: g.update_state(THREAD, {}, as_node="nobody")),
}


def two_steps(saver):
    return chain(Log, a=say("a"), b=say("b")).compile(saver)


def elsewhere(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("refusal", REFUSED)
def test_a_refused_call_of_the_reader_leaves_its_stream_alone(refusal, foreign, durability):
    graph, (error, call) = (
        two_steps(ForeignSaver() if foreign else InMemorySaver()),
        REFUSED[refusal],
    )
    stream = graph.stream({"log": []}, THREAD, user_id="ann", durability=durability)
    next(stream)
    with pytest.raises(error):
        call(graph)
    assert list(stream) == [{"b": {"log": ["b"]}}]
    assert graph.get_state(THREAD).values == {"log": ["a", "b"]}


def test_only_the_reading_thread_takes_a_stream_over(saver):
    graph = two_steps(saver)
    stream = graph.stream({"log": []}, THREAD)
    next(stream)
    with pytest.raises(ThreadBusyError):
        elsewhere(lambda: graph.invoke(None, THREAD))
    assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}
    with pytest.raises(StaleRunError):
        next(stream)


def test_another_request_on_the_same_pool_thread_is_no_reader():
    graph = two_steps(InMemorySaver())
    stream = graph.stream({"log": []}, THREAD)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: copy_context().run(next, stream)).result()
        with pytest.raises(ThreadBusyError):
            pool.submit(lambda: copy_context().run(graph.invoke, None, THREAD)).result()
    stream.close()
    assert elsewhere(lambda: graph.invoke(None, THREAD)) == {"log": ["a", "b"]}


@pytest.mark.anyio
async def test_another_task_takes_over_only_a_stream_that_was_dropped(saver):
    graph = two_steps(saver)
    stream = graph.astream({"log": []}, THREAD)
    await anext(stream)
    with pytest.raises(ThreadBusyError):
        await asyncio.create_task(graph.ainvoke(None, THREAD))
    del stream
    assert await asyncio.create_task(graph.ainvoke(None, THREAD)) == {"log": ["a", "b"]}


@pytest.mark.anyio
@pytest.mark.parametrize(
    "call",
    [
        lambda agent: agent.run("Hi", session_id="s", user_id="bob"),
        lambda agent: agent.resume("s", {"0" * 32: True}, user_id="alice"),
        lambda agent: agent.run("Hello?", session_id="s", user_id="alice"),
    ],
)
async def test_a_session_is_busy_while_its_reader_forwards_an_event(tmp_path, call):
    def look_up() -> str:
        """Look the order up."""
        return "Shipped."

    model = ScriptedModel([{"name": "look_up", "args": {}}, "It has shipped."])
    with Agent("Help.", model=model, tools=[look_up], db=tmp_path / "app.db") as agent:
        async for event in agent.stream("My order?", session_id="s", user_id="alice"):
            if event.kind == "tool_call":
                with pytest.raises((ThreadBusyError, PermissionError)):
                    await asyncio.create_task(call(agent))
    assert event.payload["result"].output == "It has shipped."


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", ["updates", "values", "tasks"])
def test_the_thread_is_free_when_a_pause_is_yielded(saver, mode, nested):
    asked = threading.Event()

    def ask(_):
        try:
            return {"log": [interrupt("?")]}
        finally:
            asked.set()

    def slow(_):
        asked.wait()
        threading.Event().wait(0.05)

    graph = beside(Log, ask=chain(Log, inner=ask).compile() if nested else ask, slow=slow)
    graph, answered = graph.compile(saver), None
    for _, chunk in graph.stream({"log": []}, THREAD, stream_mode=mode, subgraphs=True):
        if not answered and (chunk.get("__interrupt__") or chunk.get("interrupts")):
            answered = elsewhere(lambda: graph.invoke(Command(resume="yes"), THREAD))
    assert answered == {"log": ["yes"]}
