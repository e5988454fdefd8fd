"""Workers that have met reserve the runs that they are about to begin."""

import pytest

from perdure._storage.queue import turns
from perdure.worker import Worker
from tests.support.graphs import Log, chain, say
from tests.threads.conftest import db, stored  # noqa: F401


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(turns, "time", lambda: at[0])
    return (at := [1000.0])


def look(worker):
    worker._runner._finder.note_rival()
    return [thread.thread_id for thread in worker._embedded._find_own(worker._runner, True)]


def started(saver, count):
    graph = chain(Log, a=say("a")).compile(saver, name="g")
    return graph, [graph.start({}).thread_id for _ in range(count)]


def test_each_gets_the_next_runs_that_it_has_room_for(stored, clock):  # noqa: F811
    graph, ids = started(stored, 6)
    shares = [look(Worker(graph, concurrency=room)) for room in (1, 3, 5, 5)]
    assert shares == [ids[:1], ids[1:4], ids[4:], []]


def test_of_two_that_look_at_once_only_one_gets_a_run(stored, clock):  # noqa: F811
    started(stored, 5)
    offers = turns.ready(queue := stored._log.queue, (), ["g"], 9)
    assert {*turns.reserve(queue, offers[:3])} == {*offers[:3]}
    assert {*turns.reserve(queue, offers)} == {*offers[3:]}


@pytest.mark.parametrize("later", [1, -3600])
def test_a_reservation_lapses_whichever_way_the_clocks_differ(stored, clock, later):  # noqa: F811
    graph, ids = started(stored, 2)
    assert look(Worker(graph)) == ids
    clock[0] += later
    assert look(Worker(graph)) == ids


def test_a_lone_worker_heeds_no_reservation(stored, clock):  # noqa: F811
    graph, ids = started(stored, 2)
    assert look(Worker(graph)) == ids
    assert Worker(graph).run_once() == 2


def test_a_worker_reserves_no_run_that_it_has_refused(stored, clock):  # noqa: F811
    graph, ids = started(stored, 2)
    picky = Worker(graph)
    first = picky._runner.queued(1)[0]
    picky._embedded._left[first.thread_id] = (float("inf"), first.updated_at)
    assert (look(picky), look(Worker(graph))) == (ids[1:], ids[:1])
