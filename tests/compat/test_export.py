"""A thread that is exported and imported loses nothing, and takes no signal twice."""

import json

import pytest

from perdure.checkpoint.memory import InMemorySaver
from perdure.compat.importer import export_thread, import_archive
from perdure.durable import Budget, sleep, wait_for
from perdure.testing import FakeClock
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, chain

LONG_NAME = "\x00é" * 60


def collecting(saver, count=3):
    builder = chain(Log, wait=lambda _: {"log": [wait_for("item") for _ in range(count)]})
    return builder.compile(saver, name="collecting")


def exported(saver):
    return json.loads(json.dumps(export_thread(saver, "t"), allow_nan=False))


def queue(saver):
    return [(one["name"], one["payload"]) for one in exported(saver)["signals"]]


@pytest.fixture
def source():
    collecting(saver := InMemorySaver()).invoke({"log": []}, THREAD)
    return saver


def test_signals_keep_their_order_and_types_and_wake_the_thread(source, saver):
    for name, payload in [("item", (1,)), (LONG_NAME, {2}), ("item", None), ("item", b"3")]:
        collecting(source).signal(THREAD, name, payload)
    assert import_archive(exported(source), saver).imported == 1
    assert import_archive(exported(source), saver).unchanged == 1
    assert exported(saver) == exported(source)
    Worker(collecting(saver)).run_once()
    assert collecting(saver).get_state(THREAD).values == {"log": [(1,), None, b"3"]}
    assert [name for name, _ in queue(saver)] == [LONG_NAME]
    assert import_archive(exported(source), saver).kept == ["t"]


def test_a_later_export_brings_new_signals_and_drops_those_that_were_taken(source, saver):
    collecting(saver).signal(THREAD, "item", "sent ahead")
    collecting(source).signal(THREAD, "item", 1)
    first = exported(source)
    import_archive(first, saver)
    collecting(saver).signal(THREAD, "other", "sent since")
    here = [("item", "sent ahead"), ("other", "sent since")]
    assert import_archive(first, saver).unchanged == 1
    collecting(source).signal(THREAD, "item", 2)
    second = exported(source)
    assert import_archive(second, saver).updated == 1
    assert import_archive(first, saver).kept == ["t"]
    assert queue(saver) == [("item", 1), ("item", 2), *here]
    collecting(source).invoke(None, THREAD)
    assert import_archive(exported(source), saver).updated == 1
    assert import_archive(second, saver).kept == ["t"]
    assert queue(saver) == here
    Worker(collecting(saver)).run_once()
    assert collecting(saver).get_state(THREAD).values == {"log": [1, 2, "sent ahead"]}


def test_a_signal_that_is_taken_during_an_export_is_in_it_once(source, monkeypatch):
    collecting(source).signal(THREAD, "item", 1)
    tables, tasks = source._log.tables, source._log.tables.tasks

    def taken_meanwhile(*arguments):
        monkeypatch.undo()
        found = tasks(*arguments)
        collecting(source).invoke(None, THREAD)
        return found

    monkeypatch.setattr(tables, "tasks", taken_meanwhile)
    import_archive(exported(source), target := InMemorySaver())
    for payload in (2, 3):
        collecting(target).signal(THREAD, "item", payload)
    assert collecting(target).invoke(None, THREAD) == {"log": [1, 2, 3]}


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_sleeper_keeps_every_field_of_its_thread(saver, cancelled):
    def nap(_, runtime):
        sleep(3600)
        return {"log": [runtime.context, runtime.user_id]}

    builder, source = chain(Log, nap=nap), InMemorySaver()
    graph, moved = (builder.compile(one, name="nap") for one in (source, saver))
    options = {"context": {"shop": "eu"}, "user_id": "ann", "budget": Budget(steps=9, cost=1)}
    with FakeClock() as clock:
        graph.invoke({"log": []}, THREAD | {"recursion_limit": 7}, **options)
        if cancelled:
            graph.cancel(THREAD)
        import_archive(exported(source), saver)
        rows = [one._log.tables.thread("t")._replace(run=0) for one in (source, saver)]
        assert rows[0] == rows[1]
        clock.advance(3600)
        Worker(moved).run_once()
    assert moved.get_state(THREAD).values["log"] == ([] if cancelled else [{"shop": "eu"}, "ann"])
