import asyncio
import operator
import os
import random
import threading
import time
import weakref
from datetime import timedelta
from typing import Annotated, TypedDict

import pytest

from perdure._storage import retention, trimming
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import Retention, sleep
from perdure.errors import ThreadBusyError, UnknownCheckpointError
from perdure.graph import START, StateGraph
from perdure.types import Command, interrupt
from tests.storage.kit import sql
from tests.support.driving import Driver, plain
from tests.support.graphs import THREAD, Log, beside, chain, say
from tests.support.random_graphs import Graph, Node, random_graph

ALL = ("paused", "sleeping", "crashed", "running")


def at(name, **more):
    return {"configurable": {"thread_id": name}, **more}


def talk(saver, turns=3, config=THREAD):
    graph = chain(Log, a=say("a"), b=say("b")).compile(saver)
    for turn in range(turns):
        graph.invoke({"log": [turn]}, config)
    return graph


def history(graph, config=THREAD):
    return [plain(shot) for shot in graph.get_state_history(config)]


def links(saver, name="t"):
    return saver._log.tables.outline(name)


def read_everything(saver, name="t"):
    saver._log.recent.forget(name)
    return list(saver.list(at(name)))


def intercept(monkeypatch, saver, method, before):
    """Calls `before` just ahead of the next call of one of the tables' methods."""
    tables = saver._log.tables
    real = getattr(tables, method)

    def once(*arguments):
        monkeypatch.setattr(tables, method, real)
        before()
        return real(*arguments)

    monkeypatch.setattr(tables, method, once)


def crash(saver, name):
    with saver._log.editing(name) as writer:
        writer.thread.status = "crashed"


def test_keep_last_leaves_the_newest_checkpoints_as_they_were(saver):
    graph = talk(saver)
    before, info = history(graph), saver._log.thread("t")
    report = saver.apply_retention(Retention(keep_last=5))
    assert (report.threads_trimmed, report.checkpoints_deleted) == (1, 7)
    assert history(graph) == before[:5]
    assert list(graph.get_state_history(THREAD))[-1].parent_config is None
    assert saver._log.thread("t") == info
    assert graph.invoke({"log": [3]}, THREAD)["log"][-6:] == [2, "a", "b", 3, "a", "b"]


def test_passes_that_each_bring_a_new_test_of_threads_do_not_pile_up():
    saver, kept = InMemorySaver(), weakref.WeakSet()
    for _ in range(100):
        kept.add(covers := lambda info: True)
        saver.apply_retention(Retention(keep_last=1), graphs=covers)
    assert len(kept) < 50


def test_dry_run_reports_the_same_and_changes_nothing(saver):
    talk(saver)
    for policy in (Retention(keep_last=2), Retention(max_age=0)):
        before = links(saver)
        dry = saver.apply_retention(policy, dry_run=True)
        assert links(saver) == before
        assert dry == saver.apply_retention(policy)
        assert dry.checkpoints_deleted == len(before) - len(links(saver)) > 0


def test_what_was_pruned_is_in_no_row(tmp_path):
    with connect(tmp_path / "t.db") as saver:
        builder = StateGraph(TypedDict("State", {"text": str}))
        builder.add_node("a", lambda _: {"text": "hidden"}).add_node("b", lambda _: {"text": "ok"})
        builder.add_edge(START, "a").add_edge("a", "b").compile(saver).invoke({}, THREAD)
        saver.prune(["t"])
    [(body,)] = sql(tmp_path / "t.db", "SELECT body FROM perdure_checkpoints")
    assert b"ok" in body
    assert b"hidden" not in body


def test_max_age_deletes_only_idle_threads(saver, monkeypatch):
    talk(saver, 1, at("old"))
    between = time.time()
    graph = talk(saver, 1, at("new"))
    monkeypatch.setattr(retention, "now", lambda: between + 86_400)
    assert saver.apply_retention(Retention(max_age=timedelta(days=1))).threads_deleted == 1
    assert [info.thread_id for info in saver._log.threads()] == ["new"]
    assert graph.get_state(at("old")).values == {}


@pytest.mark.parametrize("kind", ["paused", "sleeping", "crashed"])
def test_unfinished_threads_are_spared_unless_included(saver, kind):
    wait = (lambda _: sleep(60)) if kind == "sleeping" else (lambda _: interrupt("?"))
    chain(Log, a=say("a"), wait=wait).compile(saver).invoke({}, THREAD)
    if kind == "crashed":
        crash(saver, "t")
    others, info = [other for other in ALL if other != kind], saver._log.thread("t")
    report = saver.apply_retention(Retention(1, 0, include=others))
    assert (report.threads_spared, report.checkpoints_deleted) == (1, 0)
    assert saver.apply_retention(Retention(1, include=kind)).checkpoints_deleted == 2
    assert saver._log.thread("t") == info
    assert saver.apply_retention(Retention(max_age=0, include=[kind])).threads_deleted == 1


def test_a_running_thread_is_trimmed_only_if_included_and_is_never_deleted(saver):
    reports = []

    def prune(_):
        reports.append(saver.apply_retention(Retention(1, 0)))
        reports.append(saver.apply_retention(Retention(1, 0, include=ALL)))

    graph = chain(Log, a=say("a"), prune=prune, b=say("b")).compile(saver)
    assert graph.invoke({}, THREAD) == {"log": ["a", "b"]}
    assert [(r.checkpoints_deleted, r.threads_deleted) for r in reports] == [(0, 0), (2, 0)]
    assert len(read_everything(saver)) == 3


def test_a_run_that_has_stored_nothing_keeps_the_checkpoint_that_it_began_from(saver):
    old = list(talk(saver).get_state_history(THREAD))[-2]
    reports = []
    prune = lambda _: reports.append(saver.apply_retention(Retention(1, include=ALL)))  # noqa: E731
    graph = chain(Log, a=prune, b=say("b")).compile(saver)
    assert graph.invoke(None, old.config, durability="exit") == {"log": [0, "b"]}
    assert reports[0].threads_busy == 1
    assert len(read_everything(saver)) == 13


def test_pruning_between_a_runs_read_and_its_claim_does_not_disturb_it(saver, monkeypatch):
    graph = talk(saver)
    intercept(monkeypatch, saver, "write", lambda: saver.prune(["t"]))
    graph.invoke({"log": [3]}, THREAD)
    found = read_everything(saver)
    assert len(found) == 5
    assert found[0].checkpoint["channel_values"]["log"][::3] == [0, 1, 2, 3]


def test_time_travel_to_a_checkpoint_that_is_pruned_meanwhile_is_refused(saver, monkeypatch):
    graph = talk(saver)
    old = list(graph.get_state_history(THREAD))[5]
    intercept(monkeypatch, saver, "write", lambda: saver.prune(["t"]))
    with pytest.raises(UnknownCheckpointError, match="pruned"):
        graph.invoke(None, old.config)
    assert len(read_everything(saver)) == 1
    assert saver._log.thread("t").status == "done"


@pytest.mark.parametrize("method", ["upkeep", "delete"])
def test_a_thread_that_is_used_during_a_pass_is_left_for_the_next(saver, monkeypatch, method):
    graph = talk(saver)
    policy = Retention(keep_last=1) if method == "upkeep" else Retention(max_age=0)
    intercept(monkeypatch, saver, method, lambda: graph.invoke({"log": [3]}, THREAD))
    assert saver.apply_retention(policy).threads_busy == 1
    assert len(read_everything(saver)) == 16
    assert saver.apply_retention(policy).checkpoints_deleted >= 15


def test_two_pruners_do_not_bring_rows_back(saver, monkeypatch):
    talk(saver)
    intercept(monkeypatch, saver, "upkeep", lambda: saver.prune(["t"]))
    assert saver.apply_retention(Retention(keep_last=6)).threads_busy == 1
    assert len(read_everything(saver)) == 1


@pytest.mark.parametrize("read", ["state", "history"])
def test_a_reader_does_not_take_pruning_for_damage(saver, monkeypatch, read):
    graph = talk(saver)
    expected = history(graph)[0]
    saver._log.recent.forget("t")
    intercept(monkeypatch, saver, "span", lambda: saver.prune(["t"]))
    if read == "state":
        assert plain(graph.get_state(THREAD)) == expected
    else:
        assert [plain(shot) for shot in graph.get_state_history(THREAD, limit=2)] == [expected]


def test_runs_and_readers_go_on_beside_a_pruner(saver):
    inner = chain(Log, x=say("x" * 500)).compile()
    graph = chain(Log, a=lambda state: inner.invoke(state) and {"log": ["a"]}).compile(saver)
    over, passed, reports = threading.Event(), threading.Event(), []

    def prune():
        while not over.is_set():
            reports.append(saver.apply_retention(Retention(1, include=ALL)))
            passed.set()
            read_everything(saver)

    pruner = threading.Thread(target=prune)
    pruner.start()
    try:
        for turn in range(1, 16):
            assert len(graph.invoke({"log": ["q" * 500]}, THREAD)["log"]) == 2 * turn
            for _ in range(turn % 3):  # so that some passes find the thread idle
                passed.clear()
                assert passed.wait(60)
    finally:
        over.set()
        pruner.join()
    assert any(report.checkpoints_deleted for report in reports)
    assert not any(report.unreadable for report in reports)
    assert len(read_everything(saver)[0].checkpoint["channel_values"]["log"]) == 30


def test_a_pass_that_stops_anywhere_leaves_every_row_readable(saver, monkeypatch):
    monkeypatch.setattr(trimming, "BATCH", 3)
    inner = chain(Log, x=say("x")).compile()
    graph = chain(Log, a=lambda state: inner.invoke(state) and None).compile(saver)
    for turn in range(3):
        graph.invoke({"log": [str(turn) * 500]}, THREAD)
    expected, passes = history(graph)[:2], 0
    while True:
        asked = iter([False, False, True])
        report = saver.apply_retention(Retention(2), stop=asked.__next__)
        passes += 1
        assert len(read_everything(saver)) == len(links(saver))
        assert saver._log.thread("t").status == "done"
        if report.complete:
            break
    assert passes > 3
    assert history(graph) == expected


def test_a_later_pass_reads_only_the_threads_that_changed(saver, monkeypatch):
    for name in "abc":
        graph = talk(saver, 1, at(name))
    assert saver.apply_retention(Retention(2)).threads_trimmed == 3
    graph.invoke({}, at("b"))
    read, outline = [], saver._log.tables.outline
    monkeypatch.setattr(saver._log.tables, "outline", lambda id: read.append(id) or outline(id))
    assert saver.apply_retention(Retention(2)).threads_trimmed == 1
    assert saver.apply_retention(Retention(2)).threads_trimmed == 0
    assert read == ["b"]


def test_a_long_thread_expires_in_several_transactions(monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 1)
    saver, sizes = InMemorySaver(), []
    talk(saver)
    intercept(monkeypatch, saver, "delete", lambda: sizes.append(len(links(saver))))
    report = saver.apply_retention(Retention(max_age=0))
    assert (sizes, report.checkpoints_deleted, links(saver)) == ([1], 12, [])


def test_a_damaged_thread_is_named_and_the_others_are_pruned(tmp_path):
    with connect(tmp_path / "t.db") as saver:
        talk(saver, 1, at("bad"))
        sql(tmp_path / "t.db", "UPDATE perdure_checkpoints SET body = x'00'")
        talk(saver, 1, at("good"))
        report = saver.apply_retention(Retention(1))
        assert (list(report.unreadable), report.threads_trimmed) == (["bad"], 1)
        assert saver.apply_retention(Retention(max_age=0)).threads_deleted == 2


def test_the_file_stops_growing(tmp_path):
    class Window(TypedDict):
        log: Annotated[list, lambda old, new: operator.add(old, new)[-5:]]

    sizes = []
    for _ in range(12):
        with connect(tmp_path / "t.db") as saver:
            graph = chain(Window, a=lambda _: {"log": [os.urandom(20_000)]}).compile(saver)
            for _ in range(4):
                graph.invoke({}, THREAD)
            saver.apply_retention(Retention(keep_last=3))
        sizes.append(os.path.getsize(tmp_path / "t.db"))
    assert sizes[-1] < 1.15 * sizes[3]


def test_cancelling_the_async_twin_stops_its_pass(saver):
    talk(saver)
    entered, go_on = threading.Event(), threading.Event()

    def stop():
        entered.set()
        return not go_on.wait(60)

    async def main():
        task = asyncio.create_task(saver.aapply_retention(Retention(1), stop=stop))
        await asyncio.to_thread(entered.wait)
        task.cancel()
        await asyncio.wait([task])
        go_on.set()

    asyncio.run(main())
    assert len(links(saver)) == 12
    assert asyncio.run(saver.aapply_retention(Retention(1))).checkpoints_deleted == 11


@pytest.mark.parametrize(
    "given",
    [{}, *({"keep_last": n} for n in (0, -1, 1.5, True, "3")), {"keep_last": 1, "include": ["x"]}]
    + [{"max_age": age} for age in (-1, "30d", float("nan"), timedelta(-1), True)],
)
def test_a_senseless_policy_is_refused(given):
    with pytest.raises(ValueError, match=list(given)[-1] if given else "keep_last, max_age"):
        Retention(**given)


def test_prune_refuses_a_bare_id_and_an_unknown_strategy(saver):
    talk(saver)
    with pytest.raises(TypeError, match=r"\['t'\]"):
        saver.prune("t", strategy="delete")
    with pytest.raises(ValueError, match="keep_latest"):
        saver.prune(["t"], strategy="all")
    assert len(links(saver)) == 12


def pausing(saver, ran):
    def work(name):
        return lambda _: ran.append(name) or {"log": [name]}

    inner = chain(Log, first=work("first"), ask=lambda _: {"log": [interrupt("?")]}).compile()
    return beside(Log, sibling=work("sibling"), inner=inner).compile(saver)


def test_a_pruned_pause_resumes_without_repeating_work(saver):
    ran = []
    graph = pausing(saver, ran)
    graph.invoke({}, THREAD)
    saver.prune(["t"])
    assert len(links(saver)) == 2
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["first", "yes", "sibling"]}
    assert sorted(ran) == ["first", "sibling"]


def test_a_copy_goes_on_apart_from_its_source(saver):
    ran = []
    graph = pausing(saver, ran)
    graph.invoke({}, THREAD)
    saver.copy_thread("t", "copy")
    assert history(graph, at("copy")) == history(graph)
    assert graph.invoke(Command(resume="no"), at("copy"))["log"][1] == "no"
    saver.delete_thread("copy")
    assert graph.invoke(Command(resume="yes"), THREAD)["log"][1] == "yes"
    assert sorted(ran) == ["first", "sibling"]


def test_a_copy_never_replaces_a_thread(saver):
    talk(saver, 1)
    graph = talk(saver, 2, at("other"))
    with pytest.raises(ValueError, match="'other', which exists"):
        saver.copy_thread("t", "other")
    assert len(history(graph, at("other"))) == 8


def test_the_copy_of_a_running_thread_is_stopped_and_can_be_continued(saver):
    copy = lambda _, config: saver.copy_thread("t", "c") if not links(saver, "c") else None  # noqa: E731
    graph = chain(Log, a=say("a"), copy=copy, b=say("b")).compile(saver)
    graph.invoke({}, THREAD)
    assert saver._log.thread("c").status == "stopped"
    assert graph.invoke(None, at("c")) == {"log": ["a", "b"]}


@pytest.mark.parametrize("gone", [[0], [1], [2], [0, 2], [0, 1, 2]])
def test_deleting_runs_leaves_the_others_whole(saver, gone):
    graph = chain(Log, a=say("a"), b=say("b")).compile(saver)
    for turn in range(3):
        graph.invoke({"log": [turn]}, at("t", metadata={"run_id": f"r{turn}"}))
    before, info = history(graph), saver._log.thread("t")
    saver.delete_for_runs([f"r{turn}" for turn in gone])
    assert history(graph) == [shot for n, shot in enumerate(before) if 2 - n // 4 not in gone]
    assert saver._log.thread("t") == (None if len(gone) == 3 else info)


def test_deleting_the_run_that_closed_a_step_keeps_that_steps_results(saver):
    ran = []
    graph = pausing(saver, ran)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="yes"), at("t", metadata={"run_id": "second"}))
    saver.delete_for_runs(["second"])
    assert saver._log.thread("t").status == "paused"
    assert graph.invoke(None, THREAD) == {"log": ["first", "yes", "sibling"]}
    assert sorted(ran) == ["first", "sibling"]


def test_deleting_a_live_run_is_refused(saver):
    def delete(_):
        with pytest.raises(ThreadBusyError):
            saver.delete_for_runs(["r"])
        return {"log": ["refused"]}

    graph = chain(Log, a=delete).compile(saver)
    assert graph.invoke({}, at("t", metadata={"run_id": "r"})) == {"log": ["refused"]}


LASTING = Graph((Node("aa"), Node("ab", asks=1)), entries=("ab",), checkpointer=True)


def live_like_twins(saver, seed):
    """Random calls on two threads, of which one is pruned after each."""
    rng = random.Random(seed)
    description = random_graph(rng)
    if seed % 4 == 0:
        description = Graph((Node("a", graph=LASTING, edges=("b",)), Node("b", back="a")))
    keep, durability = rng.randint(1, 6), rng.choice(["sync", "sync", "exit"])
    twins = [Driver("perdure", description, s, durability) for s in (saver, InMemorySaver())]
    saver.delete_thread("t")
    for _ in range(10):
        kind, back = rng.choice(["proceed"] * 4 + ["replay", "turn"]), rng.randrange(keep)
        outcomes = []
        for twin in twins:
            if kind == "proceed" or not (kept := twin.history(keep)):
                outcomes.append(twin.proceed())
            else:
                given = None if kind == "replay" else {"log": ["again"]}
                outcomes.append(twin.call(given, kept[back % len(kept)].config))
        report = saver.apply_retention(Retention(keep, include=ALL))
        assert not report.unreadable
        assert len(read_everything(saver)) == len(links(saver))
        pruned, whole = twins
        assert outcomes[0] == outcomes[1]
        assert list(map(plain, pruned.history())) == list(map(plain, whole.history(keep)))
        assert sorted(pruned.work) == sorted(whole.work)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RETENTION_SEEDS", 16))))
def test_a_pruned_thread_behaves_like_its_unpruned_twin(seed):
    live_like_twins(InMemorySaver(), seed)


def test_twins_agree_on_every_saver(saver):
    for seed in (100, 101):
        live_like_twins(saver, seed)


def test_the_async_twin_can_be_kept_to_some_graphs(saver):
    talk(saver, 1)
    own = saver._log.thread("t").graph
    for graphs, trimmed in ((["another"], 0), ([own], 1)):
        report = asyncio.run(saver.aapply_retention(Retention(1), graphs=graphs))
        assert report.threads_trimmed == trimmed
