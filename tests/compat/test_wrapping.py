"""The places where tracers attach themselves. `make test-ecosystem` runs the real ones."""

import asyncio
from functools import wraps

import pytest
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, manager
from langchain_core.runnables import RunnableLambda

from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import START, StateGraph
from perdure.pregel import Pregel
from perdure.types import Command, interrupt
from tests.support.graphs import THREAD, Log


def single(node, **schemas):
    return StateGraph(Log, **schemas).add_node("n", node).add_edge(START, "n")


class Tracer(BaseCallbackHandler):
    def __init__(self):
        self.names, self.spans = {}, []

    def on_chain_start(self, *_, run_id, parent_run_id=None, name=None, **rest):
        self.names[run_id] = name
        self.spans.append((name, self.names.get(parent_run_id)))


@pytest.mark.parametrize("place", [(BaseCallbackManager, "__init__"), (manager, "_configure")])
def test_a_tracer_that_adds_itself_to_each_manager_sees_one_tree(monkeypatch, place):
    tracer, original = Tracer(), getattr(*place)

    @wraps(original)
    def patched(*args, **kwargs):
        made = original(*args, **kwargs)
        (made or args[0]).add_handler(tracer)
        return made

    monkeypatch.setattr(*place, patched)
    single(lambda _: RunnableLambda(dict, name="inner").invoke({})).compile().invoke({"log": []})
    assert tracer.spans == [("LangGraph", None), ("n", "LangGraph"), ("inner", "n")]


def test_without_a_tracer_no_manager_is_made():
    graph = single(lambda _, config: {"log": [config.get("callbacks")]}).compile()
    assert graph.invoke({"log": []}) == {"log": [None]}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "keywords", [{}, {"version": "v2"}, {"stream_mode": "updates"}, {"output_keys": "log"}]
)
def test_invoke_goes_through_a_wrapped_stream_to_the_same_result(monkeypatch, is_async, keywords):
    def conversation():
        graph = single(lambda _, runtime: {"log": [interrupt("Sure?"), runtime.user_id]})
        graph = graph.compile(InMemorySaver())
        call = (lambda *a, **k: asyncio.run(graph.ainvoke(*a, **k))) if is_async else graph.invoke
        paused = call({"log": ["in"]}, THREAD, user_id="ann", **keywords)
        (asked,) = graph.get_state(THREAD).interrupts
        done = call(Command(resume="yes"), THREAD, **keywords)
        return repr(paused).replace(asked.id, ""), done

    expected, wrapped, name = conversation(), [], "astream" if is_async else "stream"
    original = getattr(Pregel, name)
    monkeypatch.setattr(Pregel, name, lambda *a, **k: wrapped.append(1) or original(*a, **k))
    assert (conversation(), len(wrapped)) == (expected, 2)
