"""Runs a few graphs under one real tracer, and prints the path of every span as JSON."""

import asyncio
import json
import operator
import os
import sys
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


def attach(tracer, provider, processor):
    """Returns the callbacks that the tracer wants to be given."""
    if tracer == "langfuse":
        from langfuse import Langfuse
        from langfuse.langchain import CallbackHandler

        keys = {"public_key": "pk", "secret_key": "sk", "base_url": "http://127.0.0.1:9"}
        Langfuse(**keys, tracer_provider=provider, span_exporter=InMemorySpanExporter())
        return [CallbackHandler()]
    if tracer == "mlflow":
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")
        import mlflow

        mlflow.set_tracking_uri("./mlruns")
        mlflow.set_experiment("traced")
        mlflow.langchain.autolog()
        with mlflow.start_span():  # which makes its own provider
            mlflow.tracing.provider.provider.get().add_span_processor(processor)
    elif tracer == "openinference":
        from openinference.instrumentation.langchain import LangChainInstrumentor

        LangChainInstrumentor().instrument(tracer_provider=provider)
    else:
        from opentelemetry.instrumentation.langchain import LangchainInstrumentor

        LangchainInstrumentor().instrument(tracer_provider=provider)
    return None


class State(TypedDict):
    log: Annotated[list, operator.add]


class Model(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def branching():
    def spread(_):
        return [Send("inner", {"log": []}), "jump"]

    def first(_):
        return RunnableLambda(lambda _: {"log": ["a"]}, name="helper").invoke(1)

    inner = StateGraph(State).add_node("deep", lambda _: None).add_edge(START, "deep")
    builder = StateGraph(State).add_node(first).add_edge(START, "first")
    builder.add_node("inner", inner.compile(name="nested")).add_conditional_edges("first", spread)
    builder.add_node("jump", lambda _: Command(goto="last")).add_node("last", lambda _: None)
    return builder.compile(), [{"log": []}]


def pausing():
    builder = StateGraph(State).add_node("ask", lambda _: {"log": [interrupt("Sure?")]})
    graph = builder.add_edge(START, "ask").compile(InMemorySaver())
    return graph, [{"log": []}, Command(resume="yes")]


def agent():
    def weather(city: str):
        """Tell the weather."""
        return "Sunny."

    call = AIMessage("", tool_calls=[{"name": "weather", "args": {"city": "Oslo"}, "id": "1"}])
    model = Model(responses=[call, AIMessage("It is sunny.")])
    return create_agent(model, [weather]), [{"messages": [("user", "Weather?")]}]


def functional():
    @task
    def double(number):
        return 2 * number

    @entrypoint()
    def doubling(number):
        return double(number).result()

    return doubling, [1]


async def astream(graph, *arguments):
    return [chunk async for chunk in graph.astream(*arguments)]


WAYS = {
    "invoke": lambda graph, *arguments: graph.invoke(*arguments),
    "ainvoke": lambda graph, *arguments: asyncio.run(graph.ainvoke(*arguments)),
    "stream": lambda graph, *arguments: list(graph.stream(*arguments)),
    "astream": lambda graph, *arguments: asyncio.run(astream(graph, *arguments)),
}


def paths(spans):
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        parent = span.parent and by_id.get(span.parent.span_id)
        return f"{path(parent)} > {span.name}" if parent else span.name

    return sorted(path(span) + ("" if span.status.is_ok else " (error)") for span in spans)


if __name__ == "__main__":
    exporter, provider, trees = InMemorySpanExporter(), TracerProvider(), {}
    provider.add_span_processor(processor := SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    callbacks = attach(sys.argv[1], provider, processor)
    config = {"callbacks": callbacks, "configurable": {"thread_id": "t"}}
    for make in (branching, pausing, agent, functional):
        for way, call in WAYS.items():
            graph, inputs = make()
            exporter.clear()
            for given in inputs:
                call(graph, given, config)
            trees[f"{make.__name__} {way}"] = paths(exporter.get_finished_spans())
    print(json.dumps(trees))
