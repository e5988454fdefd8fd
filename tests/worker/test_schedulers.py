"""What every scheduler owes a worker. All of it holds for the embedded one and for Temporal."""

import asyncio
import threading
import time
from collections import Counter

import pytest

from benchmarks.processes import until
from perdure.checkpoint import connect
from perdure.durable import Limit, sleep, spawn, wait_for
from perdure.graph import START, StateGraph
from perdure.types import interrupt
from perdure.worker import EmbeddedScheduler, Worker
from perdure.worker.temporal import Temporal, TemporalScheduler
from tests.support import temporal
from tests.support.graphs import THREAD, Log, chain, say
from tests.worker.test_worker import crash, dies_once, info


@pytest.fixture
def saver(postgres_url):
    with connect(postgres_url) as opened:
        yield opened


@pytest.fixture(params=["embedded", "temporal"])
def worker(request):
    """Makes workers that share their work."""
    address = temporal.shared_server().address if request.param == "temporal" else None
    queue = temporal.new_queue()

    def make(graph, concurrency=8, **options):
        if address is None:
            scheduler = EmbeddedScheduler(concurrency, poll=0.05)
        else:
            scheduler = TemporalScheduler(Temporal(address, queue), concurrency, poll=0.05)
        return Worker(graph, scheduler=scheduler, **options)

    return make


def reaches(status, graph, *thread_ids):
    ids = thread_ids or "t"
    return until(lambda: all(info(graph, id).status == status for id in ids), every=0.05)


def waiting(graph, *thread_ids):
    """Threads that are due, and will go past `wait_for("go")`."""
    for id in thread_ids or "t":
        graph.invoke({}, {"thread_id": id})
        graph.signal({"thread_id": id}, "go")


def gate(_):
    wait_for("go")


def log_of(graph):
    return graph.get_state(THREAD).values["log"]


def test_a_crashed_run_is_finished_from_its_last_checkpoint(worker, saver):
    graph = chain(Log, a=say("a"), b=dies_once(saver, lambda *_: {"log": ["b"]})).compile(saver)
    crash(graph, {})
    with worker(graph):
        assert reaches("done", graph)
    assert log_of(graph) == ["a", "b"]


def test_timers_deadlines_and_signals_wake_a_thread_and_never_early(worker, saver):
    def naps(_):
        sleep(0.5)
        return {"log": [time.time()]}

    asks = lambda _: {"log": [interrupt("?", expires_in=0.1, default="nobody")]}  # noqa: E731
    graph = chain(Log, naps=naps, asks=asks, waits=lambda _: {"log": [wait_for("go")]})
    graph = graph.compile(saver)
    with worker(graph):
        began = time.time()
        graph.invoke({}, THREAD)
        assert until(lambda: graph.get_state(THREAD).next == ("waits",))
        graph.signal(THREAD, "go", "sent")
        assert reaches("done", graph)
    woke, *rest = log_of(graph)
    assert woke >= began + 0.5
    assert rest == ["nobody", "sent"]


def test_workers_run_each_thread_once_and_no_more_at_a_time_than_they_may(worker, saver):
    starts, inside, most = Counter(), set(), []

    async def work(_, config):
        starts[id := config["configurable"]["thread_id"]] += 1
        inside.add(id)
        most.append(len(inside))
        while max(most) < 4:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        inside.remove(id)

    graph, ids = chain(Log, gate=gate, work=work).compile(saver), [f"t{n}" for n in range(12)]
    waiting(graph, *ids)
    with worker(graph, concurrency=2), worker(graph, concurrency=2):
        assert reaches("done", graph, *ids)
    assert (starts, max(most)) == (Counter(ids), 4)


def test_any_text_is_a_thread_id(worker, saver):
    ids = ["a/b c", "é\n'\"", "nul\0", "x" * 200 + "1", "x" * 200 + "2"]
    graph = chain(Log, gate=gate).compile(saver)
    waiting(graph, *ids)
    with worker(graph):
        assert reaches("done", graph, *ids)


def test_failed_foreign_and_refused_threads_hold_up_no_others(worker, saver):
    failures = []

    def node(_, config):
        if config["configurable"]["thread_id"] == "fails":
            failures.append(1)
            raise ValueError

    builder = chain(Log, gate=gate, node=node)
    graph, foreign = builder.compile(saver, name="ours"), builder.compile(saver, name="theirs")
    waiting(foreign, "foreign")
    graph.invoke({}, {"thread_id": "secret", "api_key": "k"})
    graph.signal({"thread_id": "secret"}, "go")
    waiting(graph, "fails")
    with worker(graph, concurrency=1):
        assert reaches("error", graph, "fails")
        waiting(graph)
        assert reaches("done", graph)
    assert (failures, reaches("paused", graph, "foreign", "secret")) == ([1], True)


def test_a_thread_that_keeps_crashing_is_parked(worker, saver):
    graph = chain(Log, a=dies_once(saver, lambda *_: None)).compile(saver)
    crash(graph, {})
    with worker(graph, max_crashes=0):
        assert reaches("error", graph)
    assert "parked" in info(graph).error.summary


def test_a_drained_run_is_taken_up_by_the_next_worker(worker, saver):
    entered = threading.Event()

    def first(_, runtime):
        entered.set()
        until(lambda: runtime.drain_requested)
        return {"log": ["first"]}

    graph = chain(Log, gate=gate, first=first, second=say("second")).compile(saver)
    waiting(graph)
    with worker(graph):
        assert entered.wait(40)
    assert log_of(graph) == ["first"]
    with worker(graph):
        assert reaches("done", graph)
    assert log_of(graph) == ["first", "second"]


@pytest.mark.parametrize("ended_by", ["timeout", "cancel"])
def test_a_stuck_async_node_is_cancelled(worker, saver, ended_by):
    entered, left = threading.Event(), threading.Event()

    async def stuck(_):
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            left.set()

    graph = chain(Log, gate=gate, stuck=stuck).compile(saver)
    waiting(graph)
    with worker(graph, drain_timeout=0.01 if ended_by == "timeout" else 60):
        assert entered.wait(40)
        if ended_by == "cancel":
            assert graph.cancel(THREAD)
            assert left.wait(40)
    assert left.wait(40) and reaches("stopped", graph)
    assert info(graph).wake_at == (None if ended_by == "cancel" else 0)


def test_started_runs_children_and_limits(worker, saver):
    def double(state):
        sleep(0.05)
        return {"log": [state["log"][0] * 2]}

    child = StateGraph(Log).add_node(double, limit=Limit("schedulers", concurrency=2))
    child = child.add_edge(START, "double").compile(name="child")
    fan_out = lambda _: {"log": spawn(child, [{"log": [n]} for n in range(4)], concurrency=3)}  # noqa: E731
    graph = chain(Log, fan_out=fan_out).compile(saver, name="parent")
    with worker(graph):
        first, second = graph.start({}, THREAD, delay=0.1), graph.start({}, THREAD, delay=0.1)
        outputs = [{"log": [n, 2 * n]} for n in range(4)]
        assert (first.result(60)["log"], second.result(60)["log"]) == (outputs, outputs * 2)
    assert [event.mode for event in first.events()][-2:] == ["updates", "end"]
