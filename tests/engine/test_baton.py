"""The threads of a server or a worker take turns, and none can hold the others up."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure._io import baton, own_loop
from perdure._io.aio import ASYNC
from perdure.checkpoint import connect
from perdure.durable import effect
from perdure.graph import START, StateGraph
from perdure.types import Send
from perdure.worker import Worker
from tests.support.databases import new_database
from tests.support.graphs import Log


@pytest.fixture(autouse=True)
def own_line(monkeypatch):
    monkeypatch.setattr(baton, "_line", baton._Line())


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(baton, "PATIENCE", 600)


async def blocking(work, *arguments):
    return await ASYNC.blocking(baton.passed_on(work), *arguments)


def on_two_loops(first, second):
    with ThreadPoolExecutor(2) as threads:
        return [*threads.map(own_loop.run, (first, second), timeout=60)]


def test_loops_and_their_calls_work_one_at_a_time(patient):
    at_work, most = [], []

    def work():
        at_work.append(1)
        time.sleep(0.001)  # Python's own lock would change hands here
        most.append(len(at_work))
        at_work.pop()

    async def main():
        for _ in range(10):
            work()
            await asyncio.gather(blocking(work), blocking(work))

    on_two_loops(main(), main())
    assert most == [1] * 60


def test_a_wait_for_the_disk_or_its_lock_lets_the_others_work(patient, tmp_path):
    async def main():
        sends = (blocking(tables.send, "t", "go", b"") for _ in range(30))
        await asyncio.gather(*sends)

    with connect(tmp_path / "a.db") as saver:
        tables = saver._log.tables
        on_two_loops(main(), main())
        assert len(tables.signals("t", None, 99)) == 60


def test_a_loop_that_is_blocked_holds_up_no_other():
    blocked, served = threading.Event(), threading.Event()

    async def blocks():
        blocked.set()
        return served.wait(20)

    async def serves():
        while not blocked.is_set():
            await asyncio.sleep(0.001)
        await blocking(served.set)

    assert on_two_loops(blocks(), serves()) == [True, None]


def test_an_apps_own_loop_takes_no_part(patient):
    meeting = threading.Barrier(2, timeout=20)

    async def main():
        return await asyncio.gather(blocking(meeting.wait), blocking(meeting.wait))

    assert sorted(asyncio.run(main())) == [0, 1]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_no_part_of_a_busy_worker_waits_for_one_that_is_in_line(patient, request, kind):
    async def work(n):
        return {"log": [await effect(double)(n)]}

    async def double(n):
        return 2 * n

    builder = StateGraph(Log).add_node(work)
    builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(5)])
    with new_database(request, kind) as where, connect(where) as saver:
        graph = builder.compile(saver, name="g")
        handles = [graph.start({}) for _ in range(20)]
        with Worker(graph):
            assert [one.result(60) for one in handles] == [{"log": [0, 2, 4, 6, 8]}] * 20
