"""Each tool call is a task of its own: its questions, its record, its recovery."""

import asyncio
import signal
import subprocess
import sys
import threading
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool

from perdure.channels import UntrackedValue
from perdure.graph import MessagesState
from perdure.prebuilt import ToolNode, ToolRuntime
from perdure.types import Command, RetryPolicy, interrupt
from tests.support.graphs import THREAD, Log, beside, chain


def calling(*calls, prefix="c"):
    made = [{"name": n, "args": a, "id": f"{prefix}{i}"} for i, (n, a) in enumerate(calls)]
    return {"messages": [AIMessage("", tool_calls=made)]}


def replies(output):
    return [m.content for m in output["messages"] if isinstance(m, ToolMessage)]


@pytest.fixture(params=["invoke", "ainvoke"])
def call(request):
    if request.param == "invoke":
        return lambda graph, input: graph.invoke(input, THREAD)
    return lambda graph, input: asyncio.run(graph.ainvoke(input, THREAD))


def test_parallel_calls_get_their_own_answers_and_finish_once(saver, call):
    booked = []

    def book(city: str):
        """Book a trip."""
        booked.append(f"{city}: {interrupt(city)}")
        return next(entry for entry in booked if entry.startswith(city))

    graph = chain(MessagesState, tools=ToolNode([book])).compile(saver)
    paused = call(graph, calling(*[("book", {"city": c}) for c in ("Oslo", "Rome", "Lima")]))
    ids = {asked.value: asked.id for asked in paused["__interrupt__"]}
    paused = call(graph, Command(resume={ids["Rome"]: "yes"}))
    assert [asked.value for asked in paused["__interrupt__"]] == ["Oslo", "Lima"]
    done = call(graph, Command(resume={ids["Lima"]: "later", ids["Oslo"]: "no"}))
    assert replies(done) == ["Oslo: no", "Rome: yes", "Lima: later"]
    assert sorted(booked) == sorted(replies(done))


@pytest.mark.anyio
async def test_identical_async_calls_are_separate_tasks(saver):
    async def ask():
        """Ask twice."""
        return interrupt("first") + interrupt("second")

    graph = chain(MessagesState, tools=ToolNode([ask])).compile(saver)
    output = await graph.ainvoke(calling(("ask", {}), ("ask", {})), THREAD)
    for answers in ("ab", "cd"):
        ids = [asked.id for asked in output["__interrupt__"]]
        output = await graph.ainvoke(Command(resume=dict(zip(ids, answers, strict=True))), THREAD)
    assert replies(output) == ["ac", "bd"]


@pytest.mark.parametrize("retried", [False, True])
def test_a_finished_call_outlasts_the_error_of_its_sibling(saver, call, retried):
    ran = []

    def step(name: str):
        """Fail the first time if flaky."""
        ran.append(name)
        if name == "flaky" and ran.count(name) == 1:
            raise ConnectionError
        return name

    builder = chain(MessagesState, tools=ToolNode([step]))
    if retried:
        builder.set_node_defaults(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph, input = (
        builder.compile(saver),
        calling(*[("step", {"name": n}) for n in ("flaky", "ok")]),
    )
    if not retried:
        with pytest.raises(ConnectionError):
            call(graph, input)
    assert replies(call(graph, input if retried else None)) == ["flaky", "ok"]
    assert sorted(ran) == ["flaky", "flaky", "ok"]


@pytest.mark.anyio
async def test_a_sync_call_that_outlives_a_cancelled_run_is_recorded(saver):
    begun, failed, ran = threading.Event(), threading.Event(), []

    def refund():
        """Finish after the other node has failed."""
        begun.set()
        failed.wait(20)
        ran.append("refund")
        return "refunded"

    async def other(_):
        if not failed.is_set():
            await asyncio.to_thread(begun.wait, 20)
            asyncio.get_running_loop().call_later(0.05, failed.set)
            raise ConnectionError

    graph = beside(MessagesState, tools=ToolNode([refund]), other=other).compile(saver)
    with pytest.raises(ConnectionError):
        await graph.ainvoke(calling(("refund", {})), THREAD)
    await asyncio.to_thread(failed.wait, 20)
    assert (replies(await graph.ainvoke(None, THREAD)), ran) == (["refunded"], ["refund"])


def test_calls_run_side_by_side(call):
    meeting = threading.Barrier(3, timeout=20)

    def meet():
        """Wait for the others."""
        return meeting.wait()

    graph = chain(MessagesState, tools=ToolNode([meet])).compile()
    assert sorted(replies(call(graph, calling(*[("meet", {})] * 3)))) == ["0", "1", "2"]


def test_a_recorded_result_serves_the_same_arguments_only(saver):
    ran, attempts = [], iter([("old", 1), ("new", 3)])

    def double(n: int):
        """Double a number."""
        ran.append(n)
        return 2 * n

    def improvise(_):
        prefix, n = next(attempts)
        asked = calling(("double", {"n": 5}), ("double", {"n": n}), prefix=prefix)
        results = ToolNode([double]).invoke(asked)["messages"]
        interrupt("go on?")
        return {"log": [(m.tool_call_id, m.content) for m in results]}

    graph = chain(Log, improvise=improvise).compile(saver)
    graph.invoke({"log": []}, THREAD)
    assert graph.invoke(Command(resume=True), THREAD)["log"] == [("new0", "10"), ("new1", "6")]
    assert sorted(ran) == [1, 3, 5]


def test_a_command_is_recorded_without_its_untracked_keys(saver):
    class State(MessagesState):
        lock: Annotated[object, UntrackedValue]
        note: str

    @tool
    def connect(runtime: ToolRuntime):
        """Write a value that cannot be stored."""
        reply = ToolMessage("connected", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [reply], "lock": lock, "note": "kept"})

    def ask():
        """Pause."""
        return interrupt("?")

    lock = threading.Lock()
    graph = chain(State, tools=ToolNode([connect, ask])).compile(saver)
    assert graph.invoke(calling(("connect", {})), THREAD)["lock"] is lock
    graph.invoke(calling(("connect", {}), ("ask", {}), prefix="d"), THREAD)
    done = graph.invoke(Command(resume="fine"), THREAD)
    assert (replies(done), done["note"]) == (["connected", "connected", "fine"], "kept")


def test_subgraphs_in_parallel_calls_pause_apart(saver, call):
    inner = chain(Log, ask=lambda state: {"log": [interrupt(state["log"][0])]}).compile()

    def delegate(topic: str):
        """Ask a subgraph."""
        return " ".join(inner.invoke({"log": [topic]})["log"])

    graph = chain(MessagesState, tools=ToolNode([delegate], handle_tool_errors=True)).compile(saver)
    paused = call(graph, calling(*[("delegate", {"topic": topic}) for topic in "ab"]))
    answers = {asked.id: asked.value.upper() for asked in paused["__interrupt__"]}
    assert replies(call(graph, Command(resume=answers))) == ["a A", "b B"]


KILLED = """
import os, signal, sys
from langchain_core.messages import AIMessage
from perdure.checkpoint import connect
from perdure.graph import MessagesState, StateGraph
from perdure.prebuilt import ToolNode

def work(name: str):
    "Do some work."
    print(name, flush=True)
    if name == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    return name.upper()

builder = StateGraph(MessagesState).add_node(ToolNode([work])).set_entry_point("tools")
calls = [{"name": "work", "args": {"name": name}, "id": name} for name in "abc"]
input = {"messages": [AIMessage("", tool_calls=calls)]} if sys.argv[1] else None
config = {"configurable": {"thread_id": "t"}, "max_concurrency": 1}
done = builder.compile(connect("t.db")).invoke(input, config)
print(*[message.content for message in done["messages"][1:]])
"""


def test_a_finished_call_is_not_repeated_after_kill_9(tmp_path):
    def run(fatal):
        command = [sys.executable, "-c", KILLED, fatal]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout.split()

    assert run("b") == (-signal.SIGKILL, ["a", "b"])
    assert run("") == (0, ["b", "c", "A", "B", "C"])
