"""`graph.start`, its handle, and the stored events."""

import asyncio
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import pytest

from perdure._storage.queue.settling import settle
from perdure.agents import Agent, Workflow
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.config import get_stream_writer
from perdure.durable import sleep, wait_for
from perdure.errors import (
    EmptyInputError,
    GraphDrained,
    ThreadBusyError,
    UnstorableValueError,
)
from perdure.func import entrypoint
from perdure.graph import START, StateGraph
from perdure.testing import FakeClock, ScriptedModel
from perdure.threads import Threads, UnknownThreadError
from perdure.types import Command, RetryPolicy, interrupt
from perdure.worker import Worker
from tests.support.graphs import Log, chain, say
from tests.threads.conftest import BUILDER, at
from tests.worker.test_worker import Died, dies_once


def work(graph, **options):
    return Worker(graph, **options).run_once()


def test_a_run_is_committed_at_once_and_any_worker_does_it(jobs, db):
    graph, threads = jobs
    handle = graph.start({"log": [1]}, {"configurable": {"shop": "eu"}}, user_id="ann")
    view = threads.get(handle.thread_id)
    assert (handle.status(), view.status, view.user_id) == ("queued", "queued", "ann")
    with pytest.raises(TimeoutError, match="is queued"):
        handle.result(timeout=0.01)
    with connect(db) as other, Worker(BUILDER.compile(other, name="jobs")):
        assert handle.result(60) == {"log": [1, "eu"]}
    assert (handle.status(), threads.get(handle.thread_id).status) == ("done", "done")
    assert not handle.cancel()


def test_every_method_has_an_async_form(jobs):
    graph, threads = jobs

    async def main():
        handle, doomed = await graph.astart({}), await graph.astart({})
        assert await doomed.acancel() and await doomed.astatus() == "cancelled"
        async with Worker(graph):
            modes = [event.mode async for event in handle.aevents()]
            assert modes == [event.mode async for event in threads.aevents(handle.thread_id)]
            return modes, await handle.aresult(60)

    assert asyncio.run(main()) == (["updates", "end"], {"log": ["done"]})


def test_a_key_gives_one_run_for_each_user(jobs):
    graph, threads = jobs
    handles, gate = [], threading.Barrier(4)

    def start():
        gate.wait()
        handles.append(graph.start({"log": [1]}, key="order 7", user_id="ann"))

    for one in (racers := [threading.Thread(target=start) for _ in range(4)]):
        one.start()
    for one in racers:
        one.join()
    assert work(graph) == 1
    handles.append(graph.start({"log": [2]}, at("elsewhere"), key="order 7", user_id="ann"))
    assert len({(one.run_id, one.thread_id) for one in handles}) == 1 == len(threads.list())
    assert handles[-1].result(0) == {"log": [1, "done"]}
    assert graph.start({}, key="order 7", user_id="bob").run_id != handles[0].run_id


def test_a_node_that_runs_again_starts_its_runs_once(jobs, stored):
    graph, threads = jobs
    tries = []

    def starts(_):
        tries.append([graph.start({}).run_id for _ in range(2)])
        if len(tries) == 1:
            raise ConnectionError

    policy = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(Log).add_node(starts, retry_policy=policy).add_edge(START, "starts")
    builder.compile(stored).invoke({}, at("t"), user_id="ann")
    assert tries[0] == tries[1] and len(threads.list(graph="jobs", user_id="ann")) == 2


def test_the_result_waits_through_a_delay_a_timer_and_a_signal(jobs):
    graph, threads = jobs
    with FakeClock() as clock:
        handle = graph.start({"naps": 600, "waits": True}, delay=timedelta(hours=1))
        assert (work(graph), handle.status()) == (0, "queued")
        for seconds in (3601, 601):
            clock.advance(seconds)
            assert (work(graph), handle.status()) == (1, "paused")
            with pytest.raises(TimeoutError):
                handle.result(0)
        threads.signal(handle.thread_id, "go", "paid")
        work(graph)
        assert handle.result(0)["log"] == ["paid", "done"]


def test_the_result_comes_at_a_question_and_later_input_waits_for_the_answer(jobs):
    graph, threads = jobs
    first = graph.start({"asks": [{"value": "ok?"}]}, at("t"))
    second = graph.start({"asks": [], "log": ["second"]}, at("t"))
    work(graph)
    assert [one.value for one in first.result(0)["__interrupt__"]] == ["ok?"]
    assert (first.status(), second.status()) == ("paused", "queued")
    assert [one.value for one in threads.questions()] == ["ok?"]
    assert threads.get("t").status == "paused"
    answering = graph.start(Command(resume="yes"), at("t"))
    work(graph)
    assert answering.result(0)["log"] == ["yes", "done"]
    assert second.result(0)["log"] == ["yes", "done", "second", "done"]


@pytest.mark.parametrize("begin", ["start", "invoke"])
def test_a_run_behind_a_sleeping_job_never_discards_it(jobs, begin):
    graph, _ = jobs
    with FakeClock() as clock:
        getattr(graph, begin)({"naps": 60, "log": ["first"]}, at("t"))
        later = [graph.start({"naps": 0, "log": [n]}, at("t")) for n in (1, 2)]
        work(graph)
        assert [one.status() for one in later] == ["queued", "queued"]
        clock.advance(61)
        work(graph)
    assert later[1].result(0)["log"] == ["first", "done", 1, "done", 2, "done"]


def test_if_busy_can_refuse_or_replace(jobs):
    graph, _ = jobs
    first = graph.start({"waits": True}, at("t"))
    for _ in "queued", "paused":
        with pytest.raises(ThreadBusyError):
            graph.start({}, at("t"), if_busy="reject")
        work(graph)
    second = graph.start({"waits": False}, at("t"), if_busy="interrupt")
    work(graph)
    assert (first.status(), second.result(0)["log"]) == ("cancelled", ["done"])
    with pytest.raises(GraphDrained):
        first.result(0)


def test_the_result_raises_the_runs_error_and_a_retry_goes_on(jobs, tmp_path):
    graph, threads = jobs
    (outage := tmp_path / "outage").touch()
    handle = graph.start({"fails": str(outage)})
    work(graph)
    with pytest.raises(LookupError, match="no stock"):
        handle.result(0)
    assert (handle.status(), [e.data for e in handle.events()]) == ("error", [{"status": "error"}])
    outage.unlink()
    assert threads.retry(handle.thread_id) and work(graph) == 1
    assert threads.get(handle.thread_id).status == "done"


def test_a_worker_retries_errors_as_its_policy_says(jobs, tmp_path):
    graph, threads = jobs
    policy = RetryPolicy(initial_interval=60, max_attempts=3, jitter=False, retry_on=LookupError)
    for name in ("short", "long"):
        (tmp_path / name).touch()
    with FakeClock() as clock:
        short, long = (graph.start({"fails": str(tmp_path / name)}) for name in ("short", "long"))
        assert [work(graph, retry_errors=policy) for _ in range(2)] == [2, 0]
        (tmp_path / "short").unlink()
        counts = []
        for _ in range(3):
            clock.advance(121)
            counts.append(work(graph, retry_errors=policy))
    assert counts == [2, 1, 0] and short.result(0)["log"] == ["done"]
    assert (long.status(), threads.get(long.thread_id).status) == ("error", "error")


def test_a_thread_that_is_cancelled_before_its_retry_is_not_among_the_failed(jobs, tmp_path):
    graph, threads = jobs
    waits = graph.start({"fails": str(tmp_path)}).thread_id
    work(graph, retry_errors=RetryPolicy(initial_interval=60, retry_on=LookupError))
    with pytest.raises(LookupError):
        graph.invoke({"fails": str(tmp_path)}, at("retried"))
    assert threads.retry("retried") and threads.cancel("retried") and threads.cancel(waits)
    assert [one.status for one in threads.list()] == ["paused", "paused"] and work(graph) == 0


def test_cancel_stops_a_run_that_is_queued_asleep_or_running(jobs, stored):
    graph, threads = jobs
    asleep = graph.start({"naps": 0.01})
    with FakeClock():
        work(graph)
    queued = graph.start({})
    assert asleep.cancel() and queued.cancel() and work(graph) == 0

    begun = threading.Event()

    async def hang(_):
        begun.set()
        await asyncio.Event().wait()

    hanging = chain(Log, hang=hang).compile(stored, name="hanging")
    with Worker(hanging):
        running = hanging.start({})
        assert begun.wait(60) and running.status() == "running" and running.cancel()
        with pytest.raises(GraphDrained):
            running.result(60)
    assert {one.status() for one in (asleep, queued, running)} == {"cancelled"}
    assert threads.list(status="queued") == threads.list(status="running") == []


@dataclass
class Shop:
    region: str


def test_a_worker_gets_the_context_and_types_as_they_were_given(stored):
    @entrypoint(checkpointer=stored, context_schema=Shop)
    def price(given: tuple, runtime):
        return {given, runtime.context.region, runtime.user_id}

    handle = price.start((1, b"2"), context=Shop("eu"), user_id="ann")
    work(price)
    assert handle.result(0) == {(1, b"2"), "eu", "ann"}


def test_the_result_outlasts_the_events_and_later_turns(jobs):
    graph, threads = jobs
    with FakeClock() as clock:
        handle = graph.start({"log": [1]}, at("t"))
        graph.start({"log": [2]}, at("t"))
        work(graph)
        clock.advance(601)
        graph.checkpointer._log.queue.forget_old()
    assert handle.result(0) == {"log": [1, "done"]}
    assert [event.mode for event in handle.events()] == ["gap"]
    assert [(event.id, event.mode) for event in threads.events("t")] == [(4, "gap")]


def test_a_reader_that_reconnects_anywhere_misses_and_repeats_nothing(stored, db):
    def count(_):
        for n in range(50):
            get_stream_writer()(n)

    graph = chain(Log, a=count, nap=lambda _: sleep(0.05) and None, b=count)
    graph = graph.compile(stored, name="counter")
    handle, seen = graph.start({}), []
    with connect(db) as other, Worker(graph, poll=0.02):
        while not seen or seen[-1].mode != "end":
            reader = Threads(other).events(handle.thread_id, after=seen[-1].id if seen else 0)
            seen += [event for _, event in zip(range(17), reader, strict=False)]
            reader.close()
    assert [event.id for event in seen] == list(range(1, len(seen) + 1))
    assert [event.data for event in seen if event.mode == "custom"] == [*range(50)] * 2
    assert list(handle.events(after=60)) == seen[60:]


@pytest.fixture
def late_events(monkeypatch):
    """Followers look several times between a run's last commit and that of its events."""

    def late(*arguments):
        time.sleep(0.3)
        return settle(*arguments)

    monkeypatch.setattr("perdure.worker.recording.settle", late)


@pytest.mark.parametrize("how", ["error", "cancelled"])
def test_a_thread_tells_how_a_woken_run_was_cut_short(stored, late_events, how):
    def cut_short(_):
        if how == "error":
            raise ValueError("no")
        Threads(stored).cancel("t")

    graph = chain(Log, wait=lambda _: wait_for("go"), cut=cut_short, last=lambda _: None)
    graph = graph.compile(stored, name="cut")
    graph.invoke({}, at("t"))
    graph.signal(at("t"), "go")
    with Worker(graph):
        assert list(Threads(stored).events("t"))[-1].data == {"status": how}


@pytest.mark.parametrize("left", ["asleep", "crashed"])
def test_a_thread_has_the_tokens_of_a_run_that_a_worker_takes_up(stored, late_events, left):
    model = ScriptedModel(["one two"])
    first = dies_once(stored, lambda *_: None) if left == "crashed" else lambda _: wait_for("go")
    graph = chain(Log, first=first, speak=lambda _: {"log": [model.invoke("hi").text]})
    graph = graph.compile(stored, name="speaker")
    try:
        graph.invoke({}, at("t"))
    except Died:
        pass
    else:
        graph.signal(at("t"), "go")
    with Worker(graph):
        events = list(Threads(stored).events("t"))
    assert "".join(e.data[0]["content"] for e in events if e.mode == "messages") == "one two"
    assert events[-1].data == {"status": "done"}
    assert not stored._log.rows.query("SELECT 1 FROM perdure_threads WHERE events_owed_since > 0")


def test_another_user_can_neither_start_on_a_thread_nor_hear_it(jobs):
    graph, threads = jobs
    graph.start({"asks": [{"value": "ok?", "allowed": ["boss"]}]}, at("t"), user_id="ann")
    for _ in "queued", "paused":
        with pytest.raises(PermissionError):
            graph.start({}, at("t"), user_id="bob")
        with pytest.raises(UnknownThreadError):
            next(threads.events("t", user_id="bob"))
        work(graph)
    handle = graph.start(Command(resume="yes"), at("t"), user_id="boss")
    work(graph)
    assert handle.result(0) == {} and graph.get_state(at("t")).values["log"] == ["yes", "done"]
    with pytest.raises(PermissionError):
        next(handle.events())


def test_one_users_backlog_delays_another_by_a_turn_at_most(stored):
    order = []
    graph = chain(Log, note=lambda _, runtime: order.append(runtime.user_id))
    graph = graph.compile(stored, name="fair")
    for user in ["ann"] * 30 + ["bob", "cy"]:
        graph.start({}, user_id=user)
    work(graph, concurrency=1)
    assert {"bob", "cy"} < set(order[:3]) and len(order) == 32


def test_an_agent_starts_too(stored):
    agent = Agent(model=ScriptedModel(["Hello there.", "Again."]), db=stored, name="greeter")
    handles = [agent.start(text, session_id="s", user_id="ann") for text in ("Hi", "More")]
    work(agent)
    assert [one.result(0).output for one in handles] == ["Hello there.", "Again."]
    tokens = [e.data[0]["content"] for e in handles[0].events() if e.mode == "messages"]
    assert "".join(tokens) == "Hello there."


def test_a_workflow_starts_too(stored):
    flow = Workflow("sums", db=stored).add_node("double", lambda n: n * 2).add_edge(START, "double")
    flow.add_node("ask", lambda n: n if n < 10 else interrupt("So many?")).add_edge("double", "ask")
    small, large = flow.start(2, key="k"), asyncio.run(flow.astart(7, user_id="ann"))
    assert flow.start(2, key="k").run_id == small.run_id
    work(flow)
    assert (small.result(0).output, small.result(0).visited) == (4, ["double", "ask"])
    assert [one.value for one in large.result(0).pending] == ["So many?"]
    assert flow.resume_sync(large.thread_id, 9, user_id="ann").output == 9


def test_a_signal_with_a_key_counts_once(stored):
    graph = chain(Log, hear=lambda _: {"log": [wait_for("paid"), wait_for("paid")]})
    graph, threads = graph.compile(stored), Threads(stored)
    graph.invoke({}, at("t"))
    graph.signal(at("t"), "paid", 1, key="evt_1")
    work(graph)
    threads.signal("t", "paid", 2, key="evt_1")
    threads.signal("t", "paid", 3, key="evt_2")
    work(graph)
    assert graph.get_state(at("t")).values["log"] == [1, 3]


@pytest.mark.parametrize(
    ("input", "options", "error", "words"),
    [
        ({}, {"if_busy": "wait"}, ValueError, "if_busy"),
        ({}, {"delay": "soon"}, (TypeError, ValueError), "delay"),
        ({}, {"key": ""}, ValueError, "key"),
        ({}, {"config": {"callbacks": [print]}}, ValueError, "callbacks"),
        ({"log": [threading.Lock()]}, {}, UnstorableValueError, "request"),
        (None, {}, EmptyInputError, "nothing to continue"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_stored(
    tmp_path, input, options, error, words
):
    with connect(tmp_path / "db") as saver:
        with pytest.raises(error, match=words):
            BUILDER.compile(saver).start(input, **options)
        assert Threads(saver).list() == []


@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["none", "memory"])
def test_a_start_needs_a_database(saver):
    with pytest.raises(ValueError, match=r"connect\('app.db'\)"):
        chain(Log, a=say("a")).compile(saver).start({})
