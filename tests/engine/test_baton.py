"""The threads of a server or a worker take turns, and none can hold the others up."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure._io import baton, own_loop
from perdure._io.aio import ASYNC


@pytest.fixture(autouse=True)
def own_line(monkeypatch):
    monkeypatch.setattr(baton, "_line", baton._Line())


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(baton, "PATIENCE", 600)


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
            await asyncio.gather(ASYNC.blocking(work), ASYNC.blocking(work))

    on_two_loops(main(), main())
    assert most == [1] * 60


def test_a_wait_lets_the_others_work(patient):
    meeting, lock = threading.Barrier(2, timeout=20), threading.RLock()

    def holds():
        with lock:
            baton.aside(meeting.wait)
            baton.aside(time.sleep, 0.02)

    def wants():
        baton.aside(meeting.wait)
        baton.until_free(lock)
        with lock:
            return "got it"

    assert on_two_loops(ASYNC.blocking(holds), ASYNC.blocking(wants)) == [None, "got it"]


def test_a_loop_that_is_blocked_holds_up_no_other():
    blocked, served = threading.Event(), threading.Event()

    async def blocks():
        blocked.set()
        return served.wait(20)

    async def serves():
        while not blocked.is_set():
            await asyncio.sleep(0.001)
        await ASYNC.blocking(served.set)

    assert on_two_loops(blocks(), serves()) == [True, None]


def test_an_apps_own_loop_takes_no_part(patient):
    meeting = threading.Barrier(2, timeout=20)

    async def main():
        return await asyncio.gather(ASYNC.blocking(meeting.wait), ASYNC.blocking(meeting.wait))

    assert sorted(asyncio.run(main())) == [0, 1]
