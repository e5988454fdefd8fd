"""Graphs among LangChain's Runnables and callbacks."""

import subprocess
import sys
from importlib import import_module
from unittest.mock import MagicMock

import pytest
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import Runnable, RunnableLambda, RunnableParallel
from langchain_core.tracers.langchain import LangChainTracer
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langsmith import get_current_run_tree, tracing_context

from perdure.callbacks import GraphCallbackHandler
from perdure.func import task
from perdure.testing import ScriptedModel
from perdure.types import Command, TracePolicy, interrupt, omit_payload
from tests.support.graphs import THREAD, Log, Slot, chain, say


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


GRAPH = """
import sys
from perdure.graph import StateGraph
graph = StateGraph(dict).add_node("a", dict).set_entry_point("a").compile()
graph.invoke({})
"""


def test_a_plain_graph_loads_nothing_heavy():
    heavy = "{'langchain_core', 'pydantic', 'asyncio', 'sqlite3'} & sys.modules.keys()"
    assert python(f"{GRAPH}print({heavy})").stdout == "set()\n"


def test_a_graph_made_before_langchain_was_loaded_is_a_runnable():
    check = "from langchain_core.runnables import Runnable; print(isinstance(graph, Runnable))"
    assert python(GRAPH + check).stdout == "True\n"


@pytest.mark.anyio
async def test_a_graph_pipes_batches_and_takes_a_config():
    graph = chain(Log, a=lambda _, config: {"log": [config["configurable"].get("k")]}).compile()
    piped = (lambda n: {"log": [n]}) | graph.with_config(k="set") | RunnableLambda(str)
    assert isinstance(graph, Runnable)
    assert piped.invoke(1) == "{'log': [1, 'set']}"
    assert await graph.abatch([{}, {}], [{"k": 1}, {"k": 2}]) == [{"log": [1]}, {"log": [2]}]


def test_a_graph_under_a_runnable_keeps_our_recursion_limit():
    def count(state):
        return Command(update={"value": state["value"] + 1}, goto=["count"] * (state["value"] < 40))

    inner = chain(Slot, count=count).compile()
    graph = chain(Slot, a=RunnableLambda(lambda state: inner.invoke(state))).compile()
    assert graph.invoke({"value": 0}) == {"value": 41}


def tree(run):
    return (run.name, [tree(child) for child in run.child_runs]) if run.child_runs else run.name


def test_a_tracer_sees_graphs_nodes_routers_tasks_and_models():
    think = task(lambda: ScriptedModel(["hi"]).invoke("?"), name="think")
    inner = chain(Log, b=lambda _: think().result() and None).compile(name="inner")
    builder = chain(Log, a=inner).add_conditional_edges("a", lambda _: "__end__")
    collected = RunCollectorCallbackHandler()
    with get_usage_metadata_callback() as usage:
        builder.compile(name="outer").invoke({}, {"callbacks": [collected]})
    nested = ("inner", [("b", [("think", ["ScriptedModel"])])])
    assert tree(collected.traced_runs[0]) == ("outer", [("a", [nested, "condition"])])
    assert usage.usage_metadata["scripted"]["total_tokens"] > 0


def test_langsmith_nests_under_the_node_and_gets_no_secrets():
    client = MagicMock()
    tracer = LangChainTracer(client=client)
    graph = chain(Slot, a=lambda _: {"value": get_current_run_tree().name}).compile()
    config = {"callbacks": [tracer], "api_key": "hunter2", "plan": "gold"}
    assert graph.invoke({}, config) == {"value": "a"}
    sent = str(client.mock_calls)
    assert "gold" in sent and "hunter2" not in sent


def test_langsmith_is_heard_when_only_its_context_turns_it_on():
    graph = chain(Slot, a=lambda _: {"value": get_current_run_tree().name}).compile()
    with tracing_context(enabled=True, client=MagicMock()):
        assert graph.invoke({}) == {"value": "a"}


@pytest.mark.parametrize("hide", [omit_payload, lambda _: 1 / 0])
def test_a_trace_policy_hides_a_payload_even_if_it_fails(hide):
    policy = TracePolicy(process_inputs=hide, process_outputs=hide)
    graph = chain(Log).add_node("a", say("secret"), trace_policy=policy).set_entry_point("a")
    collected = RunCollectorCallbackHandler()
    result = graph.compile().invoke({"log": ["secret"]}, {"callbacks": [collected]})
    assert result == {"log": ["secret"] * 2}
    (node,) = collected.traced_runs[0].child_runs
    assert "secret" not in str((node.inputs, node.outputs))


def test_a_handler_hears_of_pauses_and_resumes(saver):
    heard = []

    class Handler(GraphCallbackHandler):
        def on_interrupt(self, event):
            heard.append((event.status, [one.value for one in event.interrupts]))

        def on_resume(self, event):
            heard.append("resume")

    graph = chain(Log, a=lambda _: interrupt("?")).compile(saver, interrupt_before=["a"])
    for input in ({}, None, Command(resume=None)):
        graph.invoke(input, {**THREAD, "callbacks": [Handler()]})
    assert heard == [("interrupt_before", []), "resume", ("pending", ["?"]), "resume"]


async def events_on(package):
    graphs, types = import_module(f"{package}.graph"), import_module(f"{package}.types")

    def route(_):
        return "ask"

    reply = (lambda _: "hi") | ScriptedModel(["a b"]) | StrOutputParser()
    builder = graphs.StateGraph(Slot).add_node("talk", RunnableParallel(value=reply))
    builder.add_node("ask", lambda _: types.interrupt("?")).set_entry_point("talk")
    builder.add_conditional_edges("talk", route)
    graph = builder.compile(import_module(f"{package}.checkpoint.memory").InMemorySaver())
    events = graph.astream_events({"value": 0}, {**THREAD, "tags": ["t"]}, version="v2")
    return [
        (
            e["event"],
            e["name"],
            e["tags"],
            e["metadata"].get("langgraph_node"),
            len(e["parent_ids"]),
        )
        async for e in events
    ]


@pytest.mark.anyio
async def test_events_are_those_of_langgraph():
    ours = await events_on("perdure")
    assert ours == await events_on("langgraph")
    assert sum(event == "on_parser_stream" for event, *_ in ours) == 2


def test_version_3_of_events_is_refused():
    with pytest.raises(NotImplementedError, match="version='v2'"):
        chain(Log, a=say(1)).compile().astream_events({}, version="v3")
