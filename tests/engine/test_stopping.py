"""A cancel or a drain starts no more work, and strands none."""

import asyncio
import threading
import time

import pytest

from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import wait_for
from perdure.errors import GraphDrained
from perdure.graph import START, StateGraph
from perdure.runtime import RunControl
from perdure.types import Send, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, beside, chain

ITEMS = 100


def fan_out(saver, item):
    builder = StateGraph(Log).add_node("gate", lambda _: wait_for("go")).add_node("item", item)
    builder.add_conditional_edges("gate", lambda _: [Send("item", n) for n in range(ITEMS)])
    return builder.add_edge(START, "gate").compile(saver, name="batch")


@pytest.mark.parametrize("how", ["cancel", "drain", "worker"])
@pytest.mark.parametrize("driver", ["sync", "async", "sync nodes in an async run"])
def test_sends_that_wait_for_a_turn_are_left_for_later(saver, how, driver):
    started, control = [], RunControl()

    def item(n):
        started.append(n)
        if len(started) == 1:
            {"cancel": lambda: graph.cancel(THREAD), "drain": control.request_drain}.get(
                how, worker.stop
            )()
        time.sleep(0.05 * (len(started) < 10))
        return {"log": [n]}

    async def awaited(n):
        return item(n)

    graph = fan_out(saver, awaited if driver == "async" else item)
    config = {**THREAD, "max_concurrency": None if "nodes" in driver and how != "worker" else 2}
    worker = Worker(graph)
    graph.invoke({"log": []}, config)
    graph.signal(THREAD, "go")
    if how == "worker":
        worker.run_until_stopped()
    else:
        with pytest.raises(GraphDrained):
            if driver == "sync":
                graph.invoke(None, THREAD, control=control)
            else:
                asyncio.run(graph.ainvoke(None, THREAD, control=control))
    assert len(started) < ITEMS / 2
    if how == "worker":
        Worker(graph).run_once()
    else:
        asyncio.run(graph.ainvoke(None, THREAD))
    assert graph.get_state(THREAD).values["log"] == sorted(started) == list(range(ITEMS))


def test_a_thread_that_a_worker_takes_up_as_it_stops_is_left_for_the_next(saver):
    graph = chain(Log, paid=lambda _: {"log": [wait_for("paid")]}).compile(saver, name="o")
    graph.invoke({"log": []}, THREAD)
    graph.signal(THREAD, "paid", 500)
    worker = Worker(graph, config=lambda _: worker.stop())
    worker.run_until_stopped()
    assert Worker(graph).run_once() == 1
    assert graph.get_state(THREAD).values == {"log": [500]}


def test_a_call_that_is_drained_before_it_takes_a_signal_leaves_that_to_a_worker(saver):
    graph = chain(Log, paid=lambda _: {"log": [wait_for("paid")]}).compile(saver, name="o")
    graph.invoke({"log": []}, THREAD)
    graph.signal(THREAD, "paid", 500)
    (control := RunControl()).request_drain()
    with pytest.raises(GraphDrained):
        graph.invoke(None, THREAD, control=control)
    assert Worker(graph).run_once() == 1
    assert graph.get_state(THREAD).values == {"log": [500]}


def test_work_beside_a_question_is_not_stranded_by_a_drain():
    def stop(_):
        wait_for("go")
        worker.stop()

    inner = chain(Log, stop=stop, rest=lambda _: {"log": ["rest"]}).compile()
    graph = beside(Log, ask=lambda _: interrupt("?"), inner=inner).compile(
        InMemorySaver(), name="o"
    )
    graph.invoke({"log": []}, THREAD)
    graph.signal(THREAD, "go")
    worker = Worker(graph)
    worker.run_until_stopped()
    Worker(graph).run_once()
    assert graph.get_state(THREAD).values == {"log": ["rest"]}


def test_a_breakpoint_beside_a_drain_is_shown_and_not_passed():
    reached = threading.Event()

    def drain(_, runtime):
        reached.wait()
        runtime.control.request_drain()

    gated = chain(Log, before=lambda _: reached.set(), pay=lambda _: {"log": ["paid"]})
    drained = chain(Log, drain=drain, rest=lambda _: None).compile()
    graph = beside(Log, gated=gated.compile(interrupt_before=["pay"]), drained=drained)
    graph = graph.compile(InMemorySaver())
    assert graph.invoke({"log": []}, THREAD) == {"log": []}
    assert graph.invoke(None, THREAD) == {"log": ["paid"]}
