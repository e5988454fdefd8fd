"""`spawn`."""

import asyncio
import threading
from collections import Counter

import pytest

from perdure.agents import Agent
from perdure.checkpoint import connect
from perdure.compat.importer import export_thread
from perdure.durable import Budget, ChildError, Retention, aspawn, effect, sleep, spawn
from perdure.errors import EffectChangedError, GraphDrained, UnstorableValueError
from perdure.func import entrypoint
from perdure.graph import START, StateGraph
from perdure.testing import FakeClock, ScriptedModel, crash_everywhere
from perdure.threads import Threads
from perdure.types import RetryPolicy, interrupt
from perdure.worker import Worker
from tests.support.graphs import Log, Slot, chain
from tests.threads.conftest import at


class Family:
    """A parent that spawns its value's items. A child doubles a number, or does as a word says."""

    def __init__(self, saver, retry_policy=None, **options):
        self.ran, self.broken, self.joins = Counter(), {"fail"}, 0
        self.child = chain(Slot, double=self.double).compile(name="child")

        def fan_out(state):
            outputs = spawn(self.child, [{"value": one} for one in state["value"]], **options)
            self.joins += 1
            return {"value": [o if isinstance(o, ChildError) else o["value"] for o in outputs]}

        builder = StateGraph(Slot).add_node(fan_out, retry_policy=retry_policy)
        self.parent = builder.add_edge(START, "fan_out").compile(saver, name="parent")
        self.threads = saver and Threads(saver)

    def double(self, state, runtime):
        self.ran[value := state["value"]] += 1
        if value in self.broken:
            raise ConnectionError("no line")
        if value == "nap":
            sleep(60)
        special = {"ask": lambda: interrupt("how much?"), "who": lambda: runtime.user_id}
        return {"value": special.get(value, lambda: value * 2)()}

    def start(self, *values, **options):
        return self.parent.start({"value": list(values)}, at("p"), **options)

    def work(self, **options):
        return Worker(self.parent, self.child, **options).run_once()


def test_the_parent_pauses_and_goes_on_once_with_the_outputs_in_order(stored, db):
    family = Family(stored)
    paused = family.parent.invoke({"value": [*range(20), "who"]}, at("p"), user_id="ann")
    assert [one.value for one in paused["__interrupt__"]] == [{"kind": "children"}]
    assert family.threads.children("p") == (0, 0, 21) and family.threads.questions() == []
    with connect(db) as saver:
        (other := Family(saver)).work()
    assert family.parent.get_state(at("p")).values["value"] == [*range(0, 40, 2), "ann"]
    assert (other.joins, set(other.ran.values()), family.ran) == (1, {1}, {})
    assert family.threads.children("p") == (21, 0, 0)
    assert {one.user_id for one in family.threads.list(parent_id="p")} == {"ann"}


def test_a_worker_that_is_given_only_the_parent_learns_of_its_children(stored):
    handle = (family := Family(stored)).start(1, 2)
    with Worker(family.parent):
        assert handle.result(60) == {"value": [2, 4]}


def test_no_inputs_make_no_pause(stored):
    assert Family(stored).parent.invoke({"value": []}, at("p")) == {"value": []}


def test_collect_puts_an_error_in_a_failed_childs_place(stored):
    handle = (family := Family(stored, on_error="collect")).start(1, "fail", 3)
    family.work()
    one, error, three = handle.result(0)["value"]
    assert (one, three, error.type, error.message) == (2, 6, "ConnectionError", "no line")
    assert family.threads.get(error.thread_id).status == "error"
    assert family.threads.children("p") == (2, 1, 0)


def test_a_retry_of_the_parent_runs_only_the_failed_children(stored):
    handle = (family := Family(stored)).start(1, "fail", 3)
    family.work()
    with pytest.raises(ChildError, match="no line"):
        handle.result(0)
    assert family.threads.retry("p") and family.work()
    assert family.threads.get("p").status == "error"
    family.broken.clear()
    assert family.threads.retry("p") and family.work()
    assert family.parent.get_state(at("p")).values["value"] == [2, "failfail", 6]
    assert family.ran == {1: 1, "fail": 3, 3: 1}


def test_a_retry_policy_retries_the_failed_children_as_often_as_it_says(stored):
    policy = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=ChildError)
    handle = (family := Family(stored, policy)).start(1, "fail")
    family.work()
    assert (handle.status(), family.ran) == ("error", {1: 1, "fail": 3})


def test_children_can_ask_and_sleep(stored):
    with FakeClock() as clock:
        handle = (family := Family(stored)).start("ask", "nap", 1, user_id="ann")
        family.work()
        assert (handle.status(), family.threads.children("p")) == ("paused", (1, 0, 2))
        [question] = family.threads.questions(user_id="ann")
        family.threads.answer(question.thread_id, 12, user_id="ann")
        clock.advance(61)
        family.work()
    assert handle.result(0) == {"value": [12, "napnap", 2]}


def test_concurrency_bounds_the_children_under_way(stored):
    with FakeClock() as clock:
        handle = (family := Family(stored, concurrency=2)).start(*["nap"] * 5)
        done = []
        for _ in range(4):
            family.work()
            done.append(family.threads.children("p").done)
            clock.advance(61)
    assert done == [0, 2, 4, 5] and handle.status() == "done"


@pytest.mark.parametrize("by", ["handle", "threads"])
def test_cancelling_the_parent_stops_its_children_and_a_retry_goes_on(stored, by):
    with FakeClock() as clock:
        handle = (family := Family(stored, concurrency=2)).start(1, "nap", "ask", 4)
        family.work()
        assert handle.cancel() if by == "handle" else family.threads.cancel("p")
        clock.advance(61)
        assert family.work() == 0 and handle.status() == "cancelled"
        assert family.threads.children("p") == (1, 3, 0) and family.ran[4] == 0
        assert family.threads.retry("p") and family.work()
        [question] = family.threads.questions()
        family.threads.answer(question.thread_id, 3)
        family.work()
    assert family.parent.get_state(at("p")).values["value"] == [2, "napnap", 3, 8]
    assert family.ran[1] == 1


def test_deleting_and_pruning_go_by_the_parent(stored):
    family = Family(stored)
    family.start(1, "ask")
    family.work()
    stored.apply_retention(Retention(max_age=0))
    assert len(family.threads.list()) == 3
    family.threads.delete("p")
    assert family.threads.list() == []
    family.start(1, 2)
    family.work()
    stored.apply_retention(Retention(max_age=0))
    left = [stored._log.rows.query(f"SELECT 1 FROM perdure_{t}") for t in ("runs", "spawns")]
    assert (family.threads.list(), left) == ([], [[], []])


def test_a_child_that_is_deleted_or_cancelled_has_failed(stored):
    handle = (family := Family(stored, on_error="collect")).start("ask", "ask")
    family.work()
    first, second = sorted(one.thread_id for one in family.threads.questions())
    family.threads.delete(first)
    family.threads.cancel(second)
    family.work()
    assert [error.type for error in handle.result(0)["value"]] == ["Deleted", "Cancelled"]


def test_children_count_against_the_parents_budget(stored):
    family = Family(stored)
    family.parent.invoke({"value": list(range(10))}, at("p"), budget=Budget(steps=5))
    family.work(concurrency=1)
    assert 0 < len(family.ran) <= 5
    assert "budget" in [one.value["kind"] for one in family.parent.get_state(at("p")).interrupts]
    family.parent.invoke(None, at("p"), budget=Budget(steps=50))
    family.work()
    assert family.parent.get_state(at("p")).values["value"] == list(range(0, 20, 2))
    assert set(family.ran.values()) == {1}


def test_entrypoints_agents_tools_and_grandchildren(stored):
    poet = Agent(model=ScriptedModel([lambda said: said[-1].text.upper()] * 4), name="poet")

    @entrypoint(name="verse")
    async def verse(words):
        return [one["output"] for one in await aspawn(poet, words)]

    def compose() -> str:
        """Write it."""
        return str(spawn(verse, [["a", "b"], ["c"]]) + spawn(verse, [["d"]]))

    script = [{"name": "compose", "args": {}}, lambda said: said[-1].text]
    lead = Agent(model=ScriptedModel(script), tools=[compose], db=stored, name="lead")

    async def main():
        async with Worker(lead):
            return await (await lead.astart("Go.")).aresult(60)

    assert asyncio.run(main()).output == "[['A', 'B'], ['C'], ['D']]"


def test_other_inputs_after_the_pause_are_an_error(stored):
    family, numbers = Family(stored), iter(range(9))
    graph = chain(Log, fickle=lambda _: spawn(family.child, [{"value": next(numbers)}]) and None)
    handle = (graph := graph.compile(stored, name="fickle")).start({})
    Worker(graph).run_once()
    with pytest.raises(EffectChangedError, match="other inputs"):
        handle.result(0)
    assert family.ran == {0: 1}


def test_a_new_start_that_replaces_the_parent_stops_its_children(stored):
    first = (family := Family(stored)).start("ask")
    family.work()
    second = family.start(1, if_busy="interrupt")
    family.work()
    with pytest.raises(GraphDrained):
        first.result(0)
    assert second.result(0) == {"value": [2]}
    assert family.threads.children("p").waiting == 0


def test_new_input_stops_the_children_and_an_export_leaves_none_behind(stored):
    family = Family(stored)
    family.parent.invoke({"value": [1, 2]}, at("p"))
    with pytest.raises(ValueError, match="waits for children"):
        export_thread(stored, "p")
    family.parent.invoke({"value": [3]}, at("p"))
    family.work()
    assert family.ran == {3: 1} and export_thread(stored, "p")["status"] == "done"


def test_a_crash_anywhere_spawns_and_pays_once():
    paid = []

    @effect(on_unknown="ask")
    def pay(amount):
        paid.append(amount)
        return amount

    child = chain(Slot, pay=lambda s: {"value": pay(s["value"]) + interrupt("tip?")})
    child = child.compile(name="payer")

    def make():
        paid.clear()
        fan_out = lambda _: {"value": spawn(child, [{"value": 1}, {"value": 2}], concurrency=1)}  # noqa: E731
        return chain(Slot, fan_out=fan_out)

    assert crash_everywhere(make, {}, answers=[10, 20], observe=lambda: list(paid)) > 30
    assert paid == [1, 2]


NAMED, UNNAMED = (chain(Log, a=print).compile(name=name) for name in ("named", None))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: spawn(UNNAMED, [{}]), ValueError, "a graph with a name"),
        (lambda: spawn(print, [{}]), TypeError, "compiled graph"),
        (lambda: spawn(NAMED, {"log": []}), TypeError, "one input for each"),
        (lambda: spawn(NAMED, [{}, None]), ValueError, "Input 1"),
        (lambda: spawn(NAMED, [{}], concurrency=0), ValueError, "concurrency"),
        (lambda: spawn(NAMED, [{}], on_error="skip"), ValueError, "on_error"),
        (lambda: spawn(NAMED, [{}, {"log": [threading.Lock()]}]), UnstorableValueError, "input 1"),
    ],
)
def test_bad_arguments_are_refused_before_any_child_is_stored(tmp_path, call, error, words):
    with connect(tmp_path / "db") as saver:
        with pytest.raises(error, match=words):
            chain(Log, a=lambda _: call()).compile(saver).invoke({}, at("p"))
        assert [one.thread_id for one in Threads(saver).list()] == ["p"]


def test_the_parent_needs_a_saver():
    with pytest.raises(ValueError, match="no checkpointer"):
        Family(None).parent.invoke({"value": [1]})
