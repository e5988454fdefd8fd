"""OpenTelemetry spans, seen through an in-process exporter and an OTLP receiver on loopback."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException, tool
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from perdure import tracing
from perdure._drive import bridge
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, wait_for
from perdure.func import entrypoint, task
from perdure.prebuilt import create_react_agent
from perdure.testing import ScriptedModel
from perdure.types import Command, RetryPolicy, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, beside, chain, say


class Spans:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.own = self.provider.get_tracer("application").start_as_current_span

    def all(self, name=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(name)]

    def one(self, name):
        (span,) = self.all(name)
        return span

    def path(self, span):
        above = [s for s in self.all() if span.parent and s.context.span_id == span.parent.span_id]
        return [*(self.path(above[0]) if above else ()), span.name]

    def text(self):
        return "".join(span.to_json() for span in self.all())


@pytest.fixture
def spans():
    recorded = Spans()
    tracing.enable(recorded.provider)
    yield recorded
    tracing.disable()


@pytest.fixture(params=["invoke", "ainvoke", "stream", "astream"])
def call(request):
    async def drain(stream):
        return [chunk async for chunk in stream]

    return {
        "invoke": lambda graph, *given: graph.invoke(*given),
        "ainvoke": lambda graph, *given: asyncio.run(graph.ainvoke(*given)),
        "stream": lambda graph, *given: list(graph.stream(*given, stream_mode="messages")),
        "astream": lambda g, *given: asyncio.run(drain(g.astream(*given, stream_mode="messages"))),
    }[request.param]


def refunder(spans):
    @tool
    def refund(order: str) -> str:
        """Refund an order."""
        with spans.own("bank"):
            return "sent to IBAN-7"

    asks = AIMessage(
        "",
        tool_calls=[{"name": "refund", "args": {"order": "ORDER-7"}, "id": "c1"}],
        usage_metadata={"input_tokens": 11, "output_tokens": 3, "total_tokens": 14},
        response_metadata={"finish_reason": "tool_calls"},
    )
    model = ScriptedModel([asks, "Refunded, Ada"])
    return create_react_agent(model, [refund], checkpointer=InMemorySaver(), name="desk")


ASK = {"messages": [("user", "I am Ada")]}


def test_an_agents_spans_nest_under_the_callers(spans, call):
    with spans.own("request"):
        call(refunder(spans), ASK, THREAD)
    run = ["request", "invoke_workflow desk"]
    assert spans.path(spans.one("bank")) == [*run, "node tools", "execute_tool refund", "bank"]
    assert [spans.path(s) for s in spans.all("chat")] == [[*run, "node agent", "chat scripted"]] * 2


def test_attributes_follow_the_conventions(spans):
    refunder(spans).invoke(ASK, THREAD)
    chat, called = spans.all("chat")[0], spans.one("execute_tool")
    assert chat.kind is SpanKind.CLIENT
    assert chat.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.conversation.id", "t"),
        ("gen_ai.request.model", "scripted"),
        ("gen_ai.response.model", "scripted"),
        ("gen_ai.response.finish_reasons", ("tool_calls",)),
        ("gen_ai.usage.input_tokens", 11),
        ("gen_ai.usage.output_tokens", 3),
    }
    assert called.attributes["gen_ai.tool.call.id"] == "c1"
    used = {key for span in spans.all() for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {v for v in vars(gen_ai_attributes).values() if isinstance(v, str)}
    operations = {span.attributes.get("gen_ai.operation.name") for span in spans.all()} - {None}
    assert operations <= {name.value for name in gen_ai_attributes.GenAiOperationNameValues}


def test_content_is_left_out_unless_asked_for(spans, call):
    call(refunder(spans), ASK, THREAD)
    assert [word for word in ("Ada", "ORDER-7", "IBAN-7") if word in spans.text()] == []
    tracing.enable(spans.provider, content=True)
    call(refunder(spans), ASK, THREAD)
    chat, called = spans.all("chat")[-1].attributes, spans.all("execute_tool")[-1].attributes
    request = {"type": "tool_call", "id": "c1", "name": "refund", "arguments": {"order": "ORDER-7"}}
    reply = {"type": "tool_call_response", "id": "c1", "response": "sent to IBAN-7"}
    assert json.loads(chat["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "I am Ada"}]},
        {"role": "assistant", "parts": [request]},
        {"role": "tool", "parts": [reply]},
    ]
    said = [{"type": "text", "content": "Refunded, Ada"}]
    assert json.loads(chat["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": said, "finish_reason": "stop"}
    ]
    assert json.loads(called["gen_ai.tool.call.arguments"]) == {"order": "ORDER-7"}
    assert json.loads(called["gen_ai.tool.call.result"]) == "sent to IBAN-7"


def test_parallel_nodes_subgraphs_and_routers_keep_their_own_spans(spans, call):
    def marks(name, result=None):
        def node(_):
            with spans.own(name):
                return result

        return node

    inner = chain(Log, deep=marks("in deep")).compile(name="inner")
    builder = beside(Log, a=marks("in a"), b=inner)
    builder.add_conditional_edges("a", marks("in router", "__end__"))
    call(builder.compile(name="g"), {})
    assert {span.name: spans.path(span)[1:-1] for span in spans.all("in ")} == {
        "in a": ["node a"],
        "in router": ["node a"],
        "in deep": ["node b", "invoke_workflow inner", "node deep"],
    }


def test_tasks_and_effects_trace_their_calls(spans):
    @effect
    def ask():
        return ScriptedModel("yes").invoke("?").content

    @task
    def work():
        return ask()

    @entrypoint(checkpointer=InMemorySaver())
    def main(_):
        return work().result()

    main.invoke(1, THREAD)
    assert spans.path(spans.one("chat"))[1:] == ["node main", "task work", "chat scripted"]


def test_a_tools_span_is_current_only_while_it_runs(spans):
    @tool
    async def look() -> str:
        """Look."""
        with spans.own("during"):
            return "seen"

    async def node(_):
        await look.ainvoke({})
        with spans.own("after"):
            pass

    asyncio.run(chain(Log, a=node).compile().ainvoke({}))
    assert spans.path(spans.one("during"))[1:] == ["node a", "execute_tool look", "during"]
    assert spans.path(spans.one("after"))[1:] == ["node a", "after"]


def test_a_pause_is_no_error_and_the_next_run_links_to_it(spans, saver):
    @tool
    def approve() -> str:
        """Ask."""
        return interrupt("ok?")

    graph = chain(Log, a=lambda _: {"log": [approve.invoke({})]}).compile(saver)
    (asked,) = graph.invoke({}, THREAD)["__interrupt__"]
    assert [span.attributes["perdure.status"] for span in spans.all()] == ["paused"] * 3
    graph.invoke(Command(resume="yes"), THREAD)
    first, second = spans.all("invoke_workflow")
    assert first.attributes["perdure.interrupt.ids"] == (asked.id,)
    assert {span.status.status_code for span in spans.all()} == {StatusCode.UNSET}
    assert not first.links
    (link,) = second.links
    assert link.context.span_id == first.context.span_id
    assert link.attributes == {"perdure.status": "paused"}


def test_each_of_a_workers_runs_links_to_the_one_before(spans):
    seen = []

    def waits(_, config):
        seen.append((config["configurable"]["region"], "trace" in config))
        return {"log": [wait_for("go")]}

    graph = chain(Log, a=waits, b=waits).compile(InMemorySaver())
    graph.invoke({}, {"configurable": {"thread_id": "t", "region": "eu"}})
    for _ in range(2):
        graph.signal(THREAD, "go", 1)
        Worker(graph).run_once()
    runs = spans.all("invoke_workflow")
    assert [[link.context.span_id for link in run.links] for run in runs] == [
        [],
        *([run.context.span_id] for run in runs[:2]),
    ]
    assert set(seen) == {("eu", False)}


@pytest.mark.parametrize("content", [False, True])
def test_each_failed_attempt_is_an_error_whose_text_is_content(spans, content):
    tracing.enable(spans.provider, content=content)
    builder = chain(Log)
    retry = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False, retry_on=KeyError)
    builder.add_node("a", lambda _: {}["card " + "4242"], retry_policy=retry)
    with pytest.raises(KeyError):
        builder.set_entry_point("a").compile().invoke({})
    assert [span.attributes["perdure.attempt"] for span in spans.all("node")] == [1, 2]
    assert {(s.status.status_code, s.attributes["error.type"]) for s in spans.all()} == {
        (StatusCode.ERROR, "KeyError")
    }
    assert ("card 4242" in spans.text()) is content


def test_failed_models_and_tools_are_errors(spans):
    @tool
    def broken() -> str:
        """Fail."""
        raise ToolException("no")

    broken.handle_tool_error = True
    model = ScriptedModel([{"name": "broken", "args": {}}, TimeoutError()])
    with pytest.raises(TimeoutError):
        create_react_agent(model, [broken]).invoke(ASK)
    assert spans.one("execute_tool").status.status_code is StatusCode.ERROR
    assert spans.all("chat")[1].attributes["error.type"] == "TimeoutError"


def test_a_cancelled_run_ends_all_its_spans(spans):
    async def main():
        began = asyncio.Event()

        @tool
        async def hang() -> str:
            """Wait."""
            began.set()
            await asyncio.Event().wait()

        agent = create_react_agent(ScriptedModel([{"name": "hang", "args": {}}]), [hang], name="g")
        running = asyncio.create_task(agent.ainvoke(ASK))
        await began.wait()
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(main())
    stopped = [span.name for span in spans.all() if span.attributes["perdure.status"] == "stopped"]
    assert stopped == ["execute_tool hang", "node tools", "invoke_workflow g"]


def test_a_stream_that_is_closed_early_ends_its_span(spans):
    stream = chain(Log, a=say("a"), b=say("b")).compile().stream({})
    next(stream)
    stream.close()
    assert spans.one("invoke_workflow").attributes["perdure.status"] == "stopped"


def test_callbacks_and_token_streams_work_as_without_tracing(spans):
    def heard():
        class Names(BaseCallbackHandler):
            def on_chain_start(self, *_, name=None, **given):
                names.append(name)

        names = []
        config = {**THREAD, "callbacks": [Names()]}
        chunks = refunder(spans).stream(ASK, config, stream_mode="messages")
        return [message.content for message, _ in chunks], names

    traced = heard()
    tracing.disable()
    assert traced == heard()
    assert "Refunded, " in traced[0]


def test_disabled_tracing_leaves_nothing_behind(spans):
    tracing.enable(spans.provider)
    tracing.disable()
    graph = chain(Log, a=say("a")).compile(saver := InMemorySaver(), name="named")
    graph.invoke({}, THREAD)
    assert spans.all() == []
    assert type(bridge.installed).__module__ == "perdure._langchain.bridge"
    assert saver._as_log().tables.thread("t").settings is None


# The command line, and OTLP

APP = """
import os, sys
from typing import TypedDict
from opentelemetry import trace
from perdure.graph import StateGraph

class State(TypedDict):
    sdk: bool

def first(state):
    return {"sdk": "opentelemetry.sdk.trace" in sys.modules}

def second(state):
    if os.environ.get("DIE"):
        trace.get_tracer_provider().force_flush()
        os._exit(9)
    with trace.get_tracer("app").start_as_current_span("own"):
        pass

graph = StateGraph(State).add_sequence([first, second]).set_entry_point("first").compile(name="g")
"""


@pytest.fixture
def received():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in batch.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def perdure(tmp_path, received):
    (tmp_path / "app.py").write_text(APP)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "PERDURE_"))}
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{received.server_port}"}

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "perdure", *arguments]
        environment = inherited | endpoint | {"NO_PROXY": "127.0.0.1"} | variables
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


RUN = ("run", "app.py:graph", "--input", "{}", "--json", "--thread", "t")


def test_a_run_that_another_process_recovers_links_to_the_crashed_one(perdure, received):
    assert perdure(*RUN, PERDURE_TRACING="on", DIE="1").returncode == 9
    assert perdure("worker", "app.py:graph", "--once", PERDURE_TRACING="on").returncode == 0
    first, own, second, run = received.spans
    assert [s.name for s in received.spans] == ["node first", "own", "node second", run.name]
    assert own.parent_span_id == second.span_id
    (link,) = run.links
    assert (link.trace_id, link.span_id) == (first.trace_id, first.parent_span_id)
    assert link.attributes[0].value.string_value == "crashed"


def test_commands_load_and_send_nothing_unless_asked(perdure, received):
    assert json.loads(perdure(*RUN).stdout)["values"] == {"sdk": False}
    assert received.spans == []
    refused = perdure(*RUN, PERDURE_TRACING="maybe")
    assert refused.returncode == 2
    assert "PERDURE_TRACING is on, content or off" in refused.stderr
