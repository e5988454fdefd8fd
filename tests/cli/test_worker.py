"""`perdure worker`, `signal` and `cancel`. Those with several processes: test_worker_processes."""

import re
import sys
import threading

import httpx
import pytest

from perdure.checkpoint import connect
from perdure.durable import Retention
from perdure.testing import FakeClock
from perdure.types import RetryPolicy
from perdure.worker import Worker
from tests.cli import durable_samples
from tests.cli.conftest import Terminal
from tests.cli.test_waits import NEW, target
from tests.support.graphs import THREAD, Log, chain, say


def values(here):
    return here("show", "t", "--json").json["values"]


@pytest.mark.parametrize(
    ("payload", "expected"),
    [([], None), (['{"a": 1}'], {"a": 1}), (["-5"], -5), (["@payload.json"], [1])],
)
def test_a_signal_reaches_the_node(here, folder, payload, expected):
    (folder / "payload.json").write_text("[1]")
    here("run", target("listening"), *NEW)
    assert here("signal", "t", "paid", *payload, "--json").json["payload"] == expected
    assert "Took up 1 run." in here("worker", target("listening"), "--once").err
    assert values(here) == {"log": [expected]}


@pytest.mark.parametrize(
    "arguments",
    [["typo", "paid"], ["t", ""], ["t", "n" * 129], ["t", "paid", "yes"], ["", "paid", "--early"]],
)
def test_a_wrong_signal_is_not_queued(here, arguments):
    here("run", target("listening"), *NEW)
    assert here("signal", *arguments)[:2] == (2, "")
    with connect(".perdure/perdure.db") as saver:
        assert saver._log.tables.signalled() == []


def test_a_signal_may_come_before_its_thread(here):
    here("worker", target("listening"), "--once")
    assert here("signal", "t", "paid", "1", "--early").code == 0
    assert here("run", target("listening"), *NEW, "--json").json["values"] == {"log": [1]}
    assert "has finished" in here("signal", "t", "paid").err


def test_a_signal_that_nothing_awaits_gets_a_warning(here):
    here("run", target("listening"), *NEW)
    assert "waits for paid, and not for payed" in here("signal", "t", "payed").err
    assert here("signal", "t", "paid").err == ""


def test_a_cancelled_sleeper_is_not_woken(here):
    with FakeClock() as clock:
        here("run", target("napping"), *NEW)
        assert [here("cancel", "t", "--json").json["cancelled"] for _ in "12"] == [True, False]
        clock.advance(days=1)
        assert "Took up 0 runs." in here("worker", target("napping"), "--once").err
        assert "It was cancelled" in here("show", "t").out
        assert here("run", target("napping"), "--thread", "t", "--json").json["status"] == "done"
    assert here("show", "t", "--json").json["cancelled"] is False
    assert here("cancel", "typo")[:2] == (2, "")


def test_an_error_is_logged_as_one_entry_of_text(here):
    here("run", target("failing"), *NEW)
    here("signal", "t", "paid")
    done = here("worker", target("failing"), "--once")
    assert done[:2] == (0, "")
    assert "ERROR Thread 't' failed." in done.err
    assert "\n  2026-01-01 00:00:00,000 INFO forged" in done.err
    assert "\x1b" not in done.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "langgraph.json"),
        (["app:builder", "--concurrency", "0"], "concurrency"),
        (["app:builder", "--drain-timeout", "inf"], "finite"),
        (["app:builder", "--max-age", "soon"], "no age"),
        (["app:builder", "--include", "paused"], "--keep-last"),
        (["app:builder", "--context-factory", "app:absent"], "absent"),
        (["app:builder", "--context-factory", "app:NASTY"], "function"),
        (["app:builder", "--config-factory", "app:ask_async"], "async"),
        (["app:builder", "--config-factory", "os:getcwd"], "one argument"),
    ],
)
def test_wrong_usage_creates_no_database(here, folder, arguments, said):
    refused = here("worker", "--once", *arguments)
    assert (refused.code, said in refused.err) == (2, True)
    assert not (folder / ".perdure").exists()


def test_a_target_with_a_saver_elsewhere_needs_a_choice(here, folder):
    (folder / "own.py").write_text(
        "from app import builder\nfrom perdure.checkpoint import connect\n"
        "graph = builder.compile(connect('own.db'))"
    )
    for command in (("worker", "own:graph", "--once"), ("check", "own:graph")):
        refused = here(*command)
        assert (refused.code, "own saver is on own.db" in refused.err) == (2, True)
    assert not (folder / ".perdure").exists()
    assert "Warning: a target's own saver" in here("run", "own:graph", "--input", "{}").err
    assert "own saver" not in here("worker", "own:graph", "--once", "--db", "own.db").err


def test_retention_spares_other_graphs_and_ends_when_the_worker_stops(saver):
    ours, theirs = (chain(Log, a=say("a")).compile(saver, name=name) for name in "ot")
    ours.invoke({}, THREAD)
    theirs.invoke({}, {"thread_id": "other"})
    stopped = Worker(ours, retention=Retention(keep_last=1))
    stopped.stop()
    stopped.run_once()
    assert len(list(ours.get_state_history(THREAD))) == 3
    Worker(ours, retention=Retention(keep_last=1)).run_once()
    assert len(list(ours.get_state_history(THREAD))) == 1
    assert len(list(theirs.get_state_history({"thread_id": "other"}))) == 3
    assert saver.apply_retention(Retention(keep_last=1)).threads_trimmed == 1


def test_a_stop_ends_run_once_with_the_thread_still_due(saver):
    def stop(_):
        worker.stop()

    graph = chain(durable_samples.State, listen=durable_samples.listen, stop=stop, last=say(2))
    worker = Worker(graph := graph.compile(saver))
    graph.invoke({}, THREAD)
    graph.signal(THREAD, "paid", 1)
    assert (worker.run_once(), graph.get_state(THREAD).next) == (1, ("last",))
    assert Worker(graph).run_once() == 1


def test_a_backlog_moves_on_while_the_next_look_is_slow(saver, monkeypatch):
    done, looks, log = threading.Semaphore(0), [], saver._log
    graph = chain(durable_samples.State, listen=durable_samples.listen, b=lambda _: done.release())
    graph, held, finished = graph.compile(saver), log.held, threading.Event()
    for name in "abc":
        graph.invoke({}, {"thread_id": name})
        graph.signal({"thread_id": name}, "paid")

    def slowly(graphs):
        looks.append(not looks or finished.wait(100))
        return held(graphs)

    monkeypatch.setattr(log, "held", slowly)
    with Worker(graph, concurrency=2, poll=0.01):
        ran = [done.acquire(timeout=30) for _ in "abc"]
        finished.set()
    assert ran == [True] * 3


def test_a_signal_with_a_key_is_queued_once(here):
    here("run", target("listening"), *NEW)
    for _ in range(2):
        assert here("signal", "t", "paid", "1", "--key", "evt_1").code == 0
    with connect(".perdure/perdure.db") as saver:
        assert len(saver._log.tables.signals("t", None, 9)) == 1


def test_run_does_the_children_and_show_counts_them(here):
    given = ["--thread", "t", "--input", '{"value": [1, 2, 0]}']
    done = here("run", target("parent"), *given, "--json")
    assert (done.code, done.json["values"]["log"]) == (0, [1, 0.5, "ZeroDivisionError"])
    assert here("show", "t", "--json").json["children"] == {"done": 2, "failed": 1, "waiting": 0}
    assert "2 done, 1 failed" in here("show", "t").out


def test_a_thread_that_waits_for_children_is_not_exported(here):
    with connect(".perdure/perdure.db") as saver:
        durable_samples.parent.copy({"checkpointer": saver}).invoke({"value": [1]}, THREAD)
    refused = here("export", "t")
    assert (refused.code, "waits for children" in refused.err) == (2, True)


def test_a_terminal_shows_the_childrens_progress(start, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    terminal = Terminal(start, "run", target("parent"), "--input", '{"value": [1, 2]}')
    terminal.expect("2/2")
    assert terminal.wait() == 0


def test_retry_queues_the_failed_threads_of_a_graph(here):
    for id in "ab":
        here("run", target("child"), "--thread", id, "--input", '{"value": 0}')
    here("run", target("parent"), "--thread", "other", "--input", '{"value": 0}')
    assert here("retry").code == here("retry", "a", "--status", "error").code == 2
    assert "other graphs: child" in here("retry", "--status", "error", "--graph", "chil").out
    retried = here("retry", "--status", "error", "--graph", "child", "--json").json["retried"]
    assert sorted(retried) == ["a", "b"]
    assert "Took up 2 runs." in here("worker", target("child"), target("parent"), "--once").err


def test_show_says_when_a_failed_run_is_tried_again(here):
    with connect("t.db") as saver:
        graph = durable_samples.child.copy({"checkpointer": saver})
        graph.start({"value": 0}, THREAD)
        policy = RetryPolicy(initial_interval=60, retry_on=ZeroDivisionError)
        Worker(graph, retry_errors=policy).run_once()
    assert "It has failed, and is tried again at" in here("show", "t", "--db", "t.db").out


def test_a_worker_serves_metrics(here, start, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    here("run", target("listening"), *NEW)
    worker = start("worker", target("listening"), "--metrics-port", "0")
    url = re.search(r"http://\S+metrics", worker.stderr.readline().decode())[0]
    assert 'perdure_threads{status="paused"} 1.0' in httpx.get(url, trust_env=False).text
