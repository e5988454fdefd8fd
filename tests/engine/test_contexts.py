"""What a call that goes on with a thread takes over from the one before."""

import asyncio
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver as ForeignSaver

from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import ContextWithheldError
from perdure.func import task
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode, ToolRuntime
from perdure.runtime import get_runtime
from perdure.types import Command, Send, interrupt
from tests.support.graphs import THREAD, Log, chain

DRY_RUN = {"dry_run": True, "api_key": "k"}


def carelessly():
    with suppress(Exception):
        return get_runtime().context


def in_a_subgraph():
    found = []
    chain(Log, look=lambda _, runtime: found.append(runtime.context)).compile().invoke({})
    return found[0]


READS = {
    "node": lambda: get_runtime().context,
    "except Exception": carelessly,
    "copy": lambda: get_runtime().override(store=None).context,
    "task": lambda: task(lambda: get_runtime().context and {"dry_run": True})().result(),
    "subgraph": in_a_subgraph,
}


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("read", READS)
def test_a_resume_stops_where_it_reads_a_context_that_was_withheld(read, foreign):
    sent = []

    def send(_):
        interrupt("Send?")
        sent.append("nothing" if (READS[read]() or {}).get("dry_run") else "mail")

    builder = StateGraph(Log).add_node(send, error_handler=lambda _: sent.append("handled"))
    graph = builder.add_edge(START, "send").compile(ForeignSaver() if foreign else InMemorySaver())
    graph.invoke({"log": []}, THREAD, context=DRY_RUN)
    for given in (Command(resume=True), None):
        with pytest.raises(ContextWithheldError, match=r"context=\.\.\."):
            graph.invoke(given, THREAD)
    graph.invoke(None, THREAD, context=DRY_RUN)
    assert sent == ["nothing"]


@pytest.mark.parametrize("reads", [False, True])
def test_a_tool_needs_the_context_only_if_it_reads_it(saver, reads):
    def send(runtime: ToolRuntime) -> str:
        """Send."""
        return str(interrupt("Send?") and reads and runtime.context)

    graph = chain(MessagesState, tools=ToolNode([send], handle_tool_errors=True)).compile(saver)
    call = AIMessage("", tool_calls=[{"name": "send", "args": {}, "id": "1"}])
    graph.invoke({"messages": [call]}, THREAD, context=DRY_RUN)
    if reads:
        with pytest.raises(ContextWithheldError):
            graph.invoke(Command(resume=True), THREAD)
    else:
        assert graph.invoke(Command(resume=True), THREAD)["messages"][-1].content == "False"


@pytest.mark.anyio
@pytest.mark.parametrize(("given", "peak"), [({}, 2), ({"max_concurrency": 5}, 5)])
async def test_max_concurrency_is_kept_unless_the_call_gives_another(saver, given, peak):
    live, seen = set(), []

    async def item(n):
        live.add(n)
        while len(live) < peak and len(seen) == 0:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.01)
        seen.append(len(live))
        live.discard(n)

    builder = chain(Log, first=lambda _: interrupt("?") and None, second=lambda _: None)
    builder.add_node(item).add_conditional_edges(
        "second", lambda _: [Send("item", n) for n in range(12)]
    )
    graph = builder.compile(saver, interrupt_after=["first"])
    await graph.ainvoke({"log": []}, {**THREAD, "max_concurrency": 2})
    await graph.ainvoke(Command(resume=1), THREAD)
    await graph.ainvoke(None, {**THREAD, **given})
    assert max(seen) == peak
