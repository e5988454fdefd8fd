"""`Limit`. Each saver stands for a process: it has a broker and connections of its own."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from itertools import count

import httpx
import pytest
from langchain_core.messages import AIMessage

from benchmarks.processes import until
from perdure._model import limits as declared
from perdure.agents import Agent
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import Budget, Limit, effect
from perdure.errors import GraphDrained, UnknownPriceError
from perdure.func import entrypoint, task
from perdure.graph import START, StateGraph
from perdure.testing import FakeClock, ScriptedModel, crash_everywhere
from perdure.threads import Threads
from perdure.types import RetryPolicy, Send, interrupt
from perdure.worker import Worker
from tests.support.graphs import Log
from tests.threads.conftest import at

IDS = map(str, count())


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(declared, "_declared", {})


class Door:
    """Notes when calls begin, and how many are inside at most."""

    def __init__(self):
        self.inside = self.most = 0
        self.begun, self._lock = [], threading.Lock()

    @contextmanager
    def passing(self):
        with self._lock:
            self.inside += 1
            self.most = max(self.most, self.inside)
            self.begun.append(time.time())
        try:
            yield
        finally:
            with self._lock:
                self.inside -= 1

    def call(self, *_):
        with self.passing():
            time.sleep(0.01)

    async def acall(self, *_):
        with self.passing():
            await asyncio.sleep(0.01)


def limited(saver, node, limit, times=1, **options):
    builder = StateGraph(Log).add_node("call", node, limit=limit, **options)
    builder.add_conditional_edges(START, lambda state: [Send("call", state)] * times)
    return builder.compile(saver, name="limited")


def run(graph, **options):
    return graph.invoke({"log": []}, at(next(IDS)), **options)


def pause_of(output):
    return next((one.value for one in output.get("__interrupt__", ())), None)


def test_processes_share_the_slots_and_the_window(stored, db):
    door, limit = Door(), Limit("api", concurrency=3, rate=10, per=0.2)
    with connect(db) as other, ThreadPoolExecutor() as pool:
        on_loop = limited(other, door.acall, limit, 20).ainvoke({"log": []}, at("async"))
        running = pool.submit(asyncio.run, on_loop)
        run(limited(stored, door.call, limit, 20))
        running.result()
    assert len(door.begun) == 40 and 1 < door.most <= 3
    assert min(late - early for early, late in zip(door.begun, door.begun[10:], strict=False)) > 0.2


@pytest.mark.parametrize("kind", [task, effect])
def test_tasks_and_effects_are_limited_and_in_memory_too(kind):
    door, saver = Door(), InMemorySaver()
    call = kind(limit=[Limit("a", concurrency=2), Limit("b", concurrency=9)])(door.acall)

    @entrypoint(checkpointer=saver)
    async def many(numbers):
        await asyncio.gather(*map(call, numbers))

    asyncio.run(many.ainvoke([*range(12)], at("t")))
    assert (len(door.begun), door.most) == (12, 2)


def test_a_nested_call_borrows_its_holders_slot_one_at_a_time(stored):
    door, limit = Door(), Limit("api", concurrency=1)
    inner = task(limit=limit)(door.call)

    def outer(_):
        for future in [inner(n) for n in range(3)]:
            future.result()

    run(limited(stored, outer, limit, 3))
    assert (len(door.begun), door.most) == (9, 1)


def test_a_pause_and_a_backoff_hold_no_slot(stored):
    limit, failed, passed = Limit("api", concurrency=1), threading.Event(), threading.Event()
    assert pause_of(run(limited(stored, lambda _: interrupt("?"), limit))) == "?"

    def flaky(_):
        if not passed.is_set():
            failed.set()
            raise ConnectionError

    policy = RetryPolicy(initial_interval=0.05, backoff_factor=1, max_attempts=1000, jitter=False)
    with ThreadPoolExecutor() as pool:
        retrying = pool.submit(run, limited(stored, flaky, limit, retry_policy=policy))
        assert failed.wait(60)
        run(limited(stored, lambda _: passed.set(), limit))
        retrying.result()


def test_a_long_wait_pauses_the_thread_until_the_window_has_slid(stored):
    graph = limited(stored, lambda _: {"log": [1]}, Limit("daily", rate=2, per=86400, by="user"))
    with FakeClock() as clock:
        began = clock.time_ns() / 1e9
        run(graph, user_id="ann")
        clock.advance(3600)
        run(graph, user_id="ann")
        handles = [graph.start({"log": []}, user_id="ann") for _ in range(2)]
        Worker(graph).run_once()
        [pause] = graph.get_state(at(handles[0].thread_id)).interrupts
        assert (pause.value["kind"], pause.value["name"]) == ("limit", "daily")
        until_then = datetime.fromisoformat(pause.value["until"]).timestamp()
        assert until_then == pytest.approx(began + 86400, abs=2)
        assert run(graph, user_id="bob") == {"log": [1]} and Threads(stored).questions() == []
        statuses = []
        for hours in (22, 1.01, 1):
            clock.advance(hours=hours)
            Worker(graph).run_once()
            statuses.append(sorted(one.status() for one in handles))
    assert statuses == [["paused", "paused"], ["done", "paused"], ["done", "done"]]


def test_a_tenant_comes_from_the_runtime(stored):
    limit = Limit("shop", rate=1, per=3600, by=lambda runtime: runtime.context["shop"])
    graph = limited(stored, lambda _: None, limit)
    pauses = [pause_of(run(graph, context={"shop": shop})) for shop in ("eu", "us", "eu")]
    assert [bool(one) for one in pauses] == [False, False, True]


def reply(tokens):
    usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
    return AIMessage("ok", usage_metadata=usage)


@pytest.mark.parametrize("amount", [{"tokens": 1500}, {"cost": 0.015}])
def test_an_agents_model_calls_are_held_to_tokens_and_cost(stored, amount):
    agent = Agent(
        model=ScriptedModel([reply(1000)] * 9),
        limit=Limit("tenant", per=86400, by="user", **amount),
        budget=Budget(prices={"scripted": (10, 10)}),
        db=stored,
    )
    results = [agent.run_sync("Hi", user_id=user) for user in ("ann", "ann", "ann", "bob")]
    assert [one.output for one in results] == ["ok", "ok", "", "ok"]
    assert results[2].pending[0].value["kind"] == "limit"


def test_cost_needs_a_price(stored):
    model = ScriptedModel([reply(5)])
    graph = limited(stored, lambda _: model.invoke("Hi") and None, Limit("c", cost=1, per=60))
    with pytest.raises(UnknownPriceError, match="scripted"):
        run(graph)


def test_a_429_holds_back_everyone_under_the_limit(stored, db):
    limit, request = Limit("api", concurrency=9), httpx.Request("GET", "http://127.0.0.1")

    def refused(_):
        httpx.Response(429, headers={"Retry-After": "120"}, request=request).raise_for_status()

    with pytest.raises(httpx.HTTPStatusError):
        run(limited(stored, refused, limit))
    with connect(db) as other:
        assert pause_of(run(limited(other, lambda _: None, limit)))["kind"] == "limit"
        assert not pause_of(run(limited(other, lambda _: None, Limit("other", concurrency=1))))


def test_the_newest_settings_of_a_name_win(stored, db, monkeypatch):
    old = limited(stored, lambda _: None, Limit("api", rate=100, per=3600))
    run(old)
    monkeypatch.setattr(declared, "_declared", {})
    with connect(db) as deployed:
        assert not pause_of(run(limited(deployed, lambda _: None, Limit("api", rate=2, per=3600))))
    assert pause_of(run(old))


def test_one_users_many_calls_delay_anothers_by_a_turn(stored):
    order, gate = [], threading.Event()

    async def call(_, runtime):
        order.append(runtime.user_id)
        await asyncio.to_thread(gate.wait, 60)

    limit, broker = Limit("api", concurrency=1), stored._log.limiter

    async def main():
        many, one = (limited(stored, call, limit, times) for times in (30, 1))
        crowd = asyncio.create_task(many.ainvoke({"log": []}, at("a"), user_id="ann"))
        await asyncio.to_thread(until, lambda: len(broker._tickets) == 30)
        single = asyncio.create_task(one.ainvoke({"log": []}, at("b"), user_id="bob"))
        await asyncio.to_thread(until, lambda: len(broker._tickets) == 31)
        gate.set()
        await asyncio.gather(crowd, single)

    asyncio.run(main())
    assert order.index("bob") <= 2


def test_a_run_that_waits_for_a_slot_can_be_cancelled(stored):
    gate, limit = threading.Event(), Limit("api", concurrency=1)
    graph, broker = limited(stored, lambda _: gate.wait(60) and None, limit), stored._log.limiter
    with ThreadPoolExecutor() as pool:
        holding = pool.submit(run, graph)
        assert until(lambda: broker._held)
        waiting = pool.submit(graph.invoke, {"log": []}, at("t"))
        assert until(lambda: len(broker._tickets) == 2) and graph.cancel(at("t"))
        assert isinstance(waiting.exception(60), GraphDrained)
        gate.set()
        holding.result()


def test_a_crash_anywhere_gives_the_slot_back_and_repeats_no_effect():
    sent = []
    send = effect(limit=Limit("mail", concurrency=1, rate=2, per=3600), on_unknown="ask")(
        lambda n: sent.append(n)
    )

    def make(saver):
        sent.clear()
        return limited(saver, lambda _: {"log": [send(n) for n in range(3)]}, None)

    assert crash_everywhere(make, {"log": []}, observe=lambda: list(sent)) > 20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs concurrency"),
        ({"cost": 5}, "needs `per`"),
        ({"rate": 0.5}, "whole number"),
        ({"concurrency": True}, "whole number"),
        ({"rate": 1, "per": 0}, "above 0"),
        ({"rate": 1, "by": "tenant"}, "by must be"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        Limit("api", **options)


def test_one_name_has_one_setting_and_a_limit_needs_a_saver():
    Limit("api", rate=5)
    with pytest.raises(ValueError, match="two settings"):
        Limit("api", rate=6)
    with pytest.raises(TypeError, match="Limit"):
        limited(None, print, "api")
    with pytest.raises(RuntimeError, match="checkpointer"):
        limited(None, print, Limit("api", rate=5)).invoke({"log": []})
