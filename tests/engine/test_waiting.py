"""Sleeps, signals and deadlines."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from perdure.checkpoint import connect
from perdure.durable import effect, sleep, wait_for
from perdure.errors import UnknownInterruptError, UnstorableValueError
from perdure.func import entrypoint
from perdure.testing import FakeClock
from perdure.types import Command, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, Slot, beside, chain

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def clock():
    with FakeClock(NOON) as fake:
        yield fake


def asked(result):
    return [one.value for one in result.get("__interrupt__", ())]


def napping(duration):
    def nap(_):
        sleep(duration)
        return {"log": ["awake"]}

    return nap


@pytest.mark.parametrize("duration", [3600, timedelta(hours=1), NOON + timedelta(hours=1)])
def test_a_sleep_keeps_its_deadline_and_ends_when_due(saver, clock, durability, duration):
    graph = chain(Log, nap=napping(duration)).compile(saver)
    sleeping = [{"kind": "sleep", "until": "2030-01-01T13:00:00+00:00"}]
    assert asked(graph.invoke({}, THREAD, durability=durability)) == sleeping
    clock.advance(minutes=59)
    assert asked(graph.invoke(None, THREAD, durability=durability)) == sleeping
    clock.advance(minutes=1)
    assert graph.invoke(None, THREAD, durability=durability) == {"log": ["awake"]}


@pytest.mark.parametrize("zone", [None, UTC])
def test_a_sleep_may_name_the_first_or_the_last_datetime(saver, zone):
    for thread_id, when in enumerate((datetime.min, datetime.max)):
        graph = chain(Log, nap=napping(when.replace(tzinfo=zone))).compile(saver)
        result = graph.invoke({}, {"configurable": {"thread_id": thread_id}})
        sleeping = [{"kind": "sleep", "until": "9999-12-31T00:00:00+00:00"}]
        assert asked(result) == sleeping * thread_id


def test_sleeps_in_a_row_each_take_their_time(saver, clock):
    @entrypoint(saver)
    def flow(_):
        for _ in range(3):
            sleep(10)
        return "rested"

    flow.invoke(1, THREAD)
    for _ in range(3):
        assert flow.get_state(THREAD).next
        clock.advance(10)
        assert Worker(flow).run_once() == 1
    assert flow.get_state(THREAD).values == "rested"


@pytest.mark.anyio
async def test_awaiting_a_sleep_does_no_harm(saver):
    async def nap(_):
        await sleep(0)
        return {"value": "on"}

    assert await chain(Slot, nap=nap).compile(saver).ainvoke({}, THREAD) == {"value": "on"}


def test_a_repeated_approval_does_not_cut_the_next_sleep_short(saver, clock):
    graph = chain(Log, ask=lambda _: {"log": [interrupt("?")]}, nap=napping(60)).compile(saver)
    graph.invoke({}, THREAD)
    (nap,) = graph.invoke(Command(resume="yes"), THREAD)["__interrupt__"]
    with pytest.raises(UnknownInterruptError, match="It sleeps"):
        graph.invoke(Command(resume="yes"), THREAD)
    assert graph.invoke(Command(resume={nap.id: None}), THREAD) == {"log": ["yes", "awake"]}


def test_a_bare_answer_goes_to_the_question_beside_a_sleep(saver, clock):
    graph = beside(Log, ask=lambda _: {"log": [interrupt("?")]}, nap=napping(60)).compile(saver)
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume="yes"), THREAD)["log"] == ["yes"]


def test_an_edit_keeps_a_sleep_and_its_deadline(saver, clock):
    graph = chain(Log, nap=napping(60)).compile(saver)
    graph.invoke({}, THREAD)
    clock.advance(50)
    graph.update_state(THREAD, {"log": ["edited"]})
    Worker(graph).run_once()
    assert graph.get_state(THREAD).next == ("nap",)
    clock.advance(10)
    Worker(graph).run_once()
    assert graph.get_state(THREAD).values == {"log": ["edited", "awake"]}


@pytest.mark.parametrize(
    ("duration", "error"), [("1h", TypeError), (float("nan"), ValueError), (1e300, ValueError)]
)
def test_a_bad_duration_is_refused(saver, duration, error):
    with pytest.raises(error, match="sleep"):
        chain(Log, nap=napping(duration)).compile(saver).invoke({}, THREAD)


def test_waiting_needs_a_checkpointer():
    with pytest.raises(RuntimeError, match=r"'nap' called sleep.*checkpointer"):
        chain(Log, nap=napping(1)).compile().invoke({})


def receive(name, timeout=None):
    return lambda _: {"log": [wait_for(name, timeout)]}


def test_signals_come_in_order_whenever_they_were_sent(saver, durability):
    def three(_):
        first = wait_for("n")
        graph.signal(THREAD, "n", ("during", 2))
        return {"log": [first, wait_for("n"), wait_for("other")]}

    graph = chain(Log, three=three).compile(saver)
    graph.signal(THREAD, "n", "before the thread")
    paused = graph.invoke({}, THREAD, durability=durability)
    assert asked(paused) == [{"kind": "signal", "name": "other"}]
    graph.signal(THREAD, "other")
    assert graph.invoke(None, THREAD) == {"log": ["before the thread", ("during", 2), None]}


def test_each_signal_is_taken_once_by_parallel_tasks_and_subgraphs(saver):
    inner = chain(Log, c=receive("n")).compile()
    graph = beside(Log, a=receive("n"), b=receive("n"), inner=inner).compile(saver)
    graph.signal(THREAD, "n", 1)
    graph.signal(THREAD, "n", 2)
    assert len(asked(graph.invoke({}, THREAD))) == 1
    graph.signal(THREAD, "n", 3)
    assert sorted(graph.invoke(None, THREAD)["log"]) == [1, 2, 3]


@pytest.mark.anyio
async def test_a_signal_reaches_an_async_node_and_only_its_thread(saver):
    async def node(_):
        return {"log": [wait_for("n")]}

    graph = chain(Log, node=node).compile(saver)
    await graph.asignal({"configurable": {"thread_id": "other"}}, "n", "theirs")
    assert asked(await graph.ainvoke({}, THREAD))
    await graph.asignal(THREAD, "n", "ours")
    assert await Worker(graph).arun_once() == 1
    assert (await graph.aget_state(THREAD)).values == {"log": ["ours"]}


def test_a_signal_sent_as_the_run_pauses_still_wakes_it(saver):
    def late(_):
        try:
            return {"log": [wait_for("n")]}
        finally:
            graph.signal(THREAD, "n", "just missed")

    graph = chain(Log, late=late).compile(saver)
    graph.invoke({}, THREAD)
    Worker(graph).run_once()
    assert graph.get_state(THREAD).values == {"log": ["just missed"]}


def test_a_wait_that_timed_out_stays_timed_out(saver, clock):
    def patient(_):
        try:
            got = wait_for("n", timeout=60)
        except TimeoutError:
            got = "nothing"
        return {"log": [got, interrupt("?")]}

    graph = chain(Log, patient=patient).compile(saver)
    graph.invoke({}, THREAD)
    clock.advance(60)
    assert Worker(graph).run_once() == 1
    graph.signal(THREAD, "n", "late")
    assert graph.invoke(Command(resume=1), THREAD) == {"log": ["nothing", 1]}


def test_an_edit_keeps_the_signal_that_a_node_has_taken(saver):
    graph = chain(Log, a=lambda _: {"log": [wait_for("n"), interrupt("?")]}).compile(saver)
    graph.signal(THREAD, "n", "taken")
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"log": ["edited"]})
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["edited", "taken", "yes"]}
    assert [one.answer for one in graph.get_answers(THREAD)] == ["taken", "yes"]


def test_a_bad_signal_is_refused(saver):
    graph = chain(Log, a=receive("n")).compile(saver)
    with pytest.raises(UnstorableValueError, match="signal 'n'"):
        graph.signal(THREAD, "n", object())
    with pytest.raises(ValueError, match="1 to 128"):
        graph.signal(THREAD, "")


def test_an_unanswered_question_gets_its_default(saver, clock):
    graph = chain(Log, ask=lambda _: {"log": [interrupt("?", expires_in=60, default=None)]})
    graph = graph.compile(saver)
    graph.invoke({}, THREAD)
    clock.advance(59)
    assert Worker(graph).run_once() == 0
    clock.advance(1)
    with pytest.raises(UnknownInterruptError, match="expired"):
        graph.invoke(Command(resume="too late"), THREAD)
    assert Worker(graph).run_once() == 1
    assert graph.get_state(THREAD).values == {"log": [None]}
    assert [one.source for one in graph.get_answers(THREAD)] == ["default"]


def test_without_a_default_the_node_gets_a_timeout(saver, clock):
    graph = chain(Log, ask=lambda _: interrupt("ship?", expires_in=60)).compile(saver)
    graph.invoke({}, THREAD)
    clock.advance(days=1)
    with pytest.raises(TimeoutError, match=r"ship\?"):
        graph.invoke(None, THREAD)


def test_an_answer_in_time_stands_after_the_deadline(saver, clock):
    def ask(_):
        return {"log": [interrupt("1", expires_in=60, default="no"), interrupt("2")]}

    graph = chain(Log, ask=ask).compile(saver)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="yes"), THREAD)
    clock.advance(days=1)
    assert Worker(graph).run_once() == 0
    assert graph.invoke(Command(resume=2), THREAD) == {"log": ["yes", 2]}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_node_may_return_what_sleep_returns(saver, is_async):
    async def awaited(_):
        assert not sleep(1)
        return sleep(3600)

    graph = chain(Slot, wait=awaited if is_async else lambda _: sleep(3600)).compile(saver)
    with FakeClock() as clock:
        result = asyncio.run(graph.ainvoke({"value": 1}, THREAD))
        while "__interrupt__" in result:
            clock.advance(hours=1)
            result = asyncio.run(graph.ainvoke(None, THREAD))
    assert result == {"value": 1}


@pytest.mark.anyio
async def test_waits_in_an_async_node_go_on_while_another_writer_holds_the_file(tmp_path):
    async def take(_):
        other.execute("BEGIN IMMEDIATE")
        taken = [wait_for("go"), sleep(0), wait_for("go")][::2]
        other.execute("COMMIT")
        return {"value": taken}

    with connect(tmp_path / "t.db") as saver, closing(sqlite3.connect(tmp_path / "t.db")) as other:
        graph = chain(Slot, take=take).compile(saver)
        for payload in (1, 2):
            await graph.asignal(THREAD, "go", payload)
        assert await graph.ainvoke({}, THREAD) == {"value": [1, 2]}
        assert saver._log.tables.signals("t", None, 9) == []


@pytest.mark.anyio
async def test_a_slow_look_for_a_signal_leaves_the_thread_due_and_the_loop_free(
    tmp_path, monkeypatch
):
    async def take(_):
        if not answered.is_set():
            await graph.asignal(THREAD, "go", 1)
        return {"value": wait_for("go", timeout=0)}

    with connect(tmp_path / "t.db") as saver:
        graph, answered = chain(Slot, take=take).compile(saver, name="o"), threading.Event()
        tables, look = saver._log.tables, saver._log.tables.signals
        monkeypatch.setattr(tables, "signals", lambda *a: (a[1] and answered.wait(), look(*a))[1])
        assert "__interrupt__" in await graph.ainvoke({}, THREAD)
        answered.set()
        assert await Worker(graph).arun_once() == 1
        assert graph.get_state(THREAD).values == {"value": 1}


def test_no_worker_wakes_the_copy_of_a_sleeping_thread(saver):
    paid = []
    pay = effect(lambda: paid.append(1), name="pay")
    graph = chain(Log, nap=lambda _: sleep(5), pay=lambda _: pay()).compile(saver, name="order")
    with FakeClock() as clock:
        graph.invoke({}, THREAD)
        saver.copy_thread(THREAD["configurable"]["thread_id"], "copy")
        clock.advance(5)
        Worker(graph).run_once()
        assert paid == [1]
        graph.invoke(None, {"configurable": {"thread_id": "copy"}})
        assert paid == [1, 1]
