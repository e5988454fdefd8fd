"""Real processes on one database: killed with SIGKILL, and racing. Pipes keep them in step."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from perdure.checkpoint import connect
from tests.support import actor
from tests.support.backends import SHARED, url  # noqa: F401
from tests.support.graphs import THREAD

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and fork")

RACERS = 4
PIPELINE = ["first", "child1", "child2", "parent", "inner1", "inner2"]
PIPELINE += ["sent1", "sent2", "sent3", "last"]
START = {"log": []}


class Actor:
    def __init__(self, cast):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.actor", cast.url, cast.journal],
            cwd=Path(__file__).parents[2],
            env=cast.env,
            pass_fds=cast.lifeline[:1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def tell(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def order(self, graph, **order):
        self.tell(json.dumps({"graph": graph, **order}))

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"The process ended with {self.process.wait()}."
        return json.loads(line)

    def run(self, graph, **order):
        self.order(graph, **order)
        return self.hear()

    def run_to(self, gate, graph, **order):
        assert self.run(graph, gates=[gate], **order) == {"at": gate}
        return self

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL


class Cast:
    """Starts actors on one database, and shows what they have done."""

    def __init__(self, database, folder, bytecode):
        self.url, self.journal, self.actors = database, folder / "journal", []
        self.lifeline = os.pipe()
        # Compiling the package anew would take most of an actor's life.
        cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
        self.env = {**os.environ, **cached, "LIFELINE": str(self.lifeline[0])}
        self.journal.touch()

    def start(self):
        self.actors.append(Actor(self))
        return self.actors[-1]

    def crowd(self, size=RACERS):
        return [self.start() for _ in range(size)]

    def work(self):
        return self.journal.read_text().split()

    def state(self, graph, config=THREAD):
        with connect(self.url) as saver:
            return actor.GRAPHS[graph]().compile(saver).get_state(config)

    def status(self):
        with connect(self.url) as saver:
            return saver._log.thread("t").status

    def close(self):
        for end in self.lifeline:
            os.close(end)
        for one in self.actors:
            with one.process:
                one.process.kill()


@pytest.fixture
def cast(url, tmp_path, tmp_path_factory):  # noqa: F811
    cast = Cast(url, tmp_path, tmp_path_factory.getbasetemp() / "bytecode")
    yield cast
    cast.close()


def race(racers, orders, gate="start"):
    """Line the actors up at `gate`, let them all go, and return what each reports next."""
    for racer, order in zip(racers, orders, strict=True):
        racer.order(**{**order, "gates": [gate, *order.get("gates", ())]})
    assert [racer.hear() for racer in racers] == [{"at": gate}] * len(racers)
    for racer in racers:
        racer.tell()
    return [racer.hear() for racer in racers]


def kinds(events):
    return Counter(event.get("error") or event.get("at") or "ended" for event in events)


# kill -9


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.slow("postgres", "sqlite-async")
def test_a_run_killed_in_each_of_its_tasks_does_each_of_them_once(cast, is_async):
    for number, place in enumerate(PIPELINE):
        given = None if number else START
        cast.start().run_to(place, "pipeline", input=given, is_async=is_async).kill()
        assert cast.work() == PIPELINE[:number]
        assert cast.status() == "crashed"
    recovered = cast.start().run("pipeline", is_async=is_async)
    assert cast.work() == PIPELINE
    assert cast.status() == "done"
    assert recovered == cast.actors[-1].run("pipeline", thread="undisturbed", input=START)


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_kill_under_lax_durability_spares_earlier_turns_and_frees_the_thread(cast, durability):
    victim = cast.start()
    victim.run("chat", input={"log": ["one"]}, durability=durability)
    victim.run_to("reply", "chat", input={"log": ["two"]}, durability=durability).kill()
    log = cast.start().run("chat", durability=durability)["log"]
    assert log in (["one", "re:one"], ["one", "re:one", "two", "re:two"])
    assert cast.work() == log[1::2]


def test_killed_after_approval_the_answer_stands(cast, durability):
    victim, survivor = cast.crowd(2)
    (id,) = victim.run("approval", input=START, durability=durability)["asks"]
    victim.run_to("refund:yes", "approval", resume="yes", durability=durability).kill()
    assert cast.state("approval").interrupts == ()
    assert survivor.run("approval", resume={id: "no"})["error"] == "UnknownInterruptError"
    assert survivor.run("approval", resume="no") == {"log": ["lookup", "refund:yes"], "asks": []}
    assert cast.work() == ["lookup", "refund:yes"]


def test_a_question_outlives_the_process_that_asked_it(cast):
    asker, other = cast.crowd(2)
    (id,) = asker.run("approval", input=START)["asks"]
    asker.kill()
    assert cast.status() == "paused"
    assert other.run("approval", resume={id: "yes"})["log"] == ["lookup", "refund:yes"]
    assert cast.work() == ["lookup", "refund:yes"]


def test_a_live_process_holds_its_thread_and_a_dead_one_does_not(cast):
    holder, other = cast.crowd(2)
    holder.run_to("reply", "chat", input={"log": ["one"]})
    assert cast.status() == "running"
    assert other.run("chat", input={"log": ["two"]})["error"] == "ThreadBusyError"
    assert other.run("chat")["error"] == "ThreadBusyError"
    assert other.run("chat", thread="u", input={"log": ["u"]})["log"] == ["u", "re:u"]
    holder.kill()
    assert other.run("chat")["log"] == ["one", "re:one"]


def test_forked_children_neither_free_a_thread_nor_keep_it_locked(cast):
    parent, other = cast.crowd(2)
    parent.run_to("fork", "forking", input=START)
    assert other.run("forking")["error"] == "ThreadBusyError"
    parent.kill()
    assert other.run("forking")["log"] == ["fork", "last"]
    os.write(cast.lifeline[1], b".")
    assert parent.hear() == {"child": "alive"}


def test_the_end_of_a_forked_child_leaves_its_parent_the_thread(cast):
    parent, other = cast.crowd(2)
    os.write(cast.lifeline[1], b".")
    assert parent.run("forking", input=START, gates=["fork", "reap"]) == {"child": "alive"}
    assert parent.hear() == {"at": "fork"}
    assert other.run("forking")["error"] == "ThreadBusyError"
    parent.tell()
    assert parent.hear()["log"] == ["fork", "last"]


# Races


def test_one_of_many_runs_gets_the_thread_and_the_others_change_nothing(cast):
    racers, expected = cast.crowd(), []
    for turn in range(5):  # the first also creates the thread
        words = [f"{turn}.{n}" for n in range(RACERS)]
        orders = [{"graph": "chat", "input": {"log": [w]}, "gates": ["reply"]} for w in words]
        events = race(racers, orders)
        assert kinds(events) == {"reply": 1, "ThreadBusyError": RACERS - 1}
        won = events.index({"at": "reply"})
        expected += [words[won], f"re:{words[won]}"]
        racers[won].tell()
        assert racers[won].hear()["log"] == expected
    assert cast.work() == expected[1::2]


@pytest.mark.slow("postgres-exit", "postgres-async")
def test_every_turn_that_succeeds_is_kept_and_no_other(cast, durability):
    racers, accepted = cast.crowd(), []
    for turn in range(15):
        words = [f"{turn}.{n}" for n in range(RACERS)]
        orders = [{"graph": "chat", "input": {"log": [w]}, "durability": durability} for w in words]
        events = race(racers, orders)
        assert "ended" in kinds(events)
        assert kinds(events).keys() <= {"ended", "ThreadBusyError"}
        accepted += [word for word, event in zip(words, events, strict=True) if "log" in event]
    log = cast.state("chat").values["log"]
    assert sorted(log[::2]) == sorted(accepted)
    assert log[1::2] == [f"re:{word}" for word in log[::2]] == cast.work()


@pytest.mark.parametrize("by_id", [False, True], ids=["bare", "by id"])
def test_of_many_approvals_exactly_one_is_acted_on(cast, by_id):
    racers = cast.crowd()
    for thread in map(str, range(10)):
        (id,) = racers[0].run("approval", thread=thread, input=START)["asks"]
        earlier = len(cast.work())
        answers = [{id: str(n)} if by_id else str(n) for n in range(RACERS)]
        events = race(
            racers, [{"graph": "approval", "thread": thread, "resume": a} for a in answers]
        )
        (refund,) = cast.work()[earlier:]
        late = "UnknownInterruptError" if by_id else "ended"
        winner = events.pop(int(refund.removeprefix("refund:")))
        assert winner["log"] == ["lookup", refund]
        assert kinds(events).keys() <= {"ThreadBusyError", late}
        assert all(event == winner for event in events if "log" in event)


def test_one_of_many_recoveries_finishes_a_killed_run(cast):
    racers = cast.crowd()
    for thread in map(str, range(4)):
        cast.start().run_to("reply", "chat", thread=thread, input={"log": [thread]}).kill()
        events = race(racers, [{"graph": "chat", "thread": thread, "gates": ["reply"]}] * RACERS)
        assert kinds(events) == {"reply": 1, "ThreadBusyError": RACERS - 1}
        winner = racers[events.index({"at": "reply"})]
        winner.tell()
        assert winner.hear()["log"] == [thread, f"re:{thread}"]
    assert cast.work() == ["re:0", "re:1", "re:2", "re:3"]


@pytest.mark.slow("postgres")
def test_many_processes_create_the_database_at_once(cast, request, tmp_path):
    racers = cast.crowd(6)
    threads = [str(n) for n in range(len(racers))]
    for attempt in range(8):
        (folder := tmp_path / str(attempt)).mkdir()
        with SHARED[request.node.callspec.params["url"]](folder) as cast.url:
            order = {"graph": "chat", "url": cast.url}
            orders = [{**order, "thread": t, "input": {"log": [t]}} for t in threads]
            events = race(racers, orders, gate="connect")
            assert events == [{"log": [t, f"re:{t}"], "asks": []} for t in threads]
            for t in threads:
                state = cast.state("chat", {"configurable": {"thread_id": t}})
                assert state.values == {"log": [t, f"re:{t}"]}
