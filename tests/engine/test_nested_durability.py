"""Effects, sleeps and signals in subgraphs that loop, and that an edit starts over."""

import random
from typing import Any, TypedDict

import pytest

from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, sleep, wait_for
from perdure.graph import END, START, StateGraph
from perdure.testing import FakeClock, crash_everywhere
from perdure.types import Command, Send, interrupt
from tests.engine.test_effects import Bank, Killed
from tests.support.graphs import THREAD, Log, chain

KINDS = pytest.mark.parametrize("checkpointer", [None, True, False])


class Rounds(TypedDict):
    amount: int
    got: list[Any]


@pytest.fixture
def clock():
    with FakeClock() as fake:
        yield fake


def looping(work, checkpointer=None, rounds=3):
    """Collects what `work` returns in each round, and then asks whether that is all."""

    def ask(_):
        interrupt("done?")

    builder = chain(Rounds, work=lambda state: {"got": [*state["got"], work(state)]})
    builder.add_node(ask)
    builder.add_conditional_edges("work", lambda s: "work" if len(s["got"]) < rounds else "ask")
    return builder.compile(checkpointer)


def started(inner, saver, **options):
    graph = chain(Rounds, inner=inner).compile(saver)
    graph.invoke({"amount": 5, "got": []}, THREAD, **options)
    return graph


def waits_for(graph):
    return [asked.value for asked in graph.get_state(THREAD).interrupts]


@KINDS
def test_each_round_sleeps_for_its_own_time(saver, clock, checkpointer):
    graph = started(looping(lambda _: sleep(60) and None, checkpointer), saver)
    for _ in range(3):
        clock.advance(59)
        assert graph.invoke(None, THREAD)["__interrupt__"][0].value["kind"] == "sleep"
        clock.advance(1)
        graph.invoke(None, THREAD)
    assert waits_for(graph) == ["done?"]


@KINDS
def test_each_round_has_its_own_time_to_answer(saver, clock, checkpointer):
    inner = looping(lambda _: interrupt("?", expires_in=60, default="nobody"), checkpointer)
    graph = started(inner, saver)
    clock.advance(50)
    graph.invoke(Command(resume="first"), THREAD)
    clock.advance(50)
    graph.invoke(Command(resume="second"), THREAD)
    clock.advance(60)
    graph.invoke(None, THREAD)
    assert graph.invoke(Command(resume=1), THREAD)["got"] == ["first", "second", "nobody"]


@KINDS
@pytest.mark.parametrize(("edit", "amounts"), [(5, [5] * 3), (6, [5] * 3 + [6] * 3)])
def test_an_edit_repeats_effects_only_with_other_arguments(
    saver, durability, checkpointer, edit, amounts
):
    bank = Bank()
    inner = looping(lambda state: effect(bank.charge)(state["amount"]), checkpointer)
    graph = started(inner, saver, durability=durability)
    for _ in range(2):
        graph.update_state(THREAD, {"amount": edit})
        graph.invoke(None, THREAD, durability=durability)
    last = range(len(amounts) - 2, len(amounts) + 1)
    assert graph.invoke(Command(resume=1), THREAD)["got"] == [f"charge {n}" for n in last]
    assert [amount for amount, _ in bank.calls] == amounts
    assert len(set(bank.keys)) == len(amounts)


@KINDS
@pytest.mark.parametrize("on_unknown", ["retry", "ask"])
def test_an_edit_keeps_the_key_of_a_call_that_was_cut_short(saver, checkpointer, on_unknown):
    bank = Bank(Killed())
    charge = effect(bank.charge, on_unknown=on_unknown)
    graph = chain(Rounds, inner=looping(lambda _: charge(5), checkpointer, 1)).compile(saver)
    with pytest.raises(Killed):
        graph.invoke({"got": []}, THREAD)
    graph.update_state(THREAD, {"amount": 1})
    graph.invoke(None, THREAD)
    if on_unknown == "ask":
        assert waits_for(graph)[0]["key"] == bank.keys[0]
        graph.invoke(Command(resume={"retry": True}), THREAD)
    assert bank.keys == bank.keys[:1] * 2


@KINDS
def test_an_edit_keeps_signals_and_timeouts_in_their_order(saver, clock, checkpointer):
    def receive(_):
        try:
            return wait_for("n", timeout=60)
        except TimeoutError:
            return "none"

    graph = started(looping(receive, checkpointer), saver)
    graph.signal(THREAD, "n", "first")
    graph.invoke(None, THREAD)
    clock.advance(60)
    graph.invoke(None, THREAD)
    graph.update_state(THREAD, {"amount": 6})
    graph.signal(THREAD, "n", "last")
    graph.invoke(None, THREAD)
    assert graph.invoke(Command(resume=1), THREAD)["got"] == ["first", "none", "last"]


@KINDS
def test_an_edit_keeps_the_sleeps_that_are_over_and_the_one_that_is_not(saver, clock, checkpointer):
    graph = started(looping(lambda _: sleep(60) and None, checkpointer), saver)
    clock.advance(60)
    graph.invoke(None, THREAD)
    second = waits_for(graph)
    clock.advance(30)
    graph.update_state(THREAD, {"amount": 6})
    graph.invoke(None, THREAD)
    assert waits_for(graph) == second
    clock.advance(30)
    graph.invoke(None, THREAD)
    assert waits_for(graph)[0]["until"] > second[0]["until"]
    clock.advance(60)
    graph.invoke(None, THREAD)
    assert waits_for(graph) == ["done?"]


def test_an_edit_of_a_subgraph_keeps_the_signal_that_its_node_has_taken(saver):
    inner = chain(Log, a=lambda _: {"log": [wait_for("n"), interrupt("?")]}).compile()
    graph = chain(Log, inner=inner).compile(saver)
    graph.signal(THREAD, "n", "taken")
    graph.invoke({}, THREAD)
    graph.update_state(graph.get_state(THREAD).tasks[0].state, {"log": ["edited"]})
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["edited", "taken", "yes"]}


def test_an_unfinished_send_does_not_take_the_effect_of_a_finished_one(saver):
    bank = Bank()

    def pay(state):
        if state["log"] == ["late"]:
            interrupt("?")
        return {"log": [effect(bank.charge)(5)]}

    builder = StateGraph(Log).add_node("inner", chain(Log, pay=pay).compile())
    builder.add_conditional_edges(
        START, lambda _: [Send("inner", {"log": [when]}) for when in ("early", "late")]
    )
    graph = builder.add_edge("inner", END).compile(saver)
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"log": ["edited"]}, as_node=START)
    graph.invoke(Command(resume=1), THREAD)
    assert len(set(bank.keys)) == 2


def test_a_later_call_and_a_fork_make_their_own_effects(saver):
    bank = Bank()
    graph = started(looping(lambda _: effect(bank.charge)(5), rounds=1), saver)
    edited = graph.update_state(THREAD, {"amount": 6})
    graph.invoke(Command(resume=1), THREAD)
    graph.invoke({"got": []}, THREAD)
    graph.invoke(None, edited)
    assert len(set(bank.keys)) == 3


@pytest.mark.parametrize("seed", range(20))
def test_edits_at_any_depth_and_moment_repeat_and_lose_nothing(seed):
    bank, rng = Bank(), random.Random(seed)

    def work(_):
        got = [effect(bank.charge)(5), wait_for("n")]
        interrupt("next?")
        return got

    inner = looping(work, rng.choice([None, False]), rounds=2)
    middle = looping(lambda _: inner.invoke({"got": []})["got"], rng.choice([None, True]), 2)
    graph = chain(Rounds, middle=middle).compile(InMemorySaver())
    for n in range(4):
        graph.signal(THREAD, "n", n)
    result, edits = graph.invoke({"got": []}, THREAD), 4
    while "__interrupt__" in result:
        if edits and rng.random() < 0.3:
            edits -= 1
            nested = graph.get_state(THREAD, subgraphs=True).tasks[0].state
            may_nest = nested.next == ("work",) and rng.random() < 0.5
            graph.update_state(nested.config if may_nest else THREAD, {"amount": edits})
            result = graph.invoke(None, THREAD)
        else:
            result = graph.invoke(Command(resume=1), THREAD)
    rounds = [got for outer in result["got"] for got in outer]
    assert rounds == [[f"charge {n + 1}", n] for n in range(4)]
    assert len(bank.calls) == 4


def test_a_subgraph_that_loops_and_sleeps_survives_any_crash():
    def make_graph():
        charge = effect(lambda amount: amount, name="charge")
        return chain(Rounds, inner=looping(lambda _: [charge(5), sleep(60) and None], rounds=2))

    assert crash_everywhere(make_graph, {"got": []}, answers=[1]) > 20
