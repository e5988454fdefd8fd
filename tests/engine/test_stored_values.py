"""An edit of a result, an answer or a payload never reaches what is stored of it."""

import pytest

from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, wait_for
from perdure.func import entrypoint, task
from perdure.testing import FakeClock
from perdure.types import Command, Send, interrupt
from tests.engine.test_effects import AT_ONCE
from tests.support.graphs import THREAD, Slot, chain


def order():
    return {"fees": {"cents": 100}}


def in_a_subgraph():
    return chain(Slot, fetch=lambda _: {"value": order()}).compile().invoke({})["value"]


SOURCES = {
    "effect": effect(order),
    "task": lambda: task(order)().result(),
    "effect in a task": lambda: task(effect(order))().result(),
    "subgraph": in_a_subgraph,
    "answer": lambda: interrupt("Order?"),
    "signal": lambda: wait_for("order"),
}


def adding_a_fee(source, seen):
    def pay(_):
        fees = SOURCES[source]()["fees"]
        fees["cents"] += 20
        seen.append(fees["cents"])
        if len(seen) % 3:
            raise ConnectionError
        interrupt("Go on?")

    return chain(Slot).add_node("pay", pay, retry_policy=AT_ONCE).set_entry_point("pay")


@pytest.mark.parametrize("source", SOURCES)
def test_each_retry_and_resume_gets_a_value_as_it_was_stored(source, durability):
    seen, answer = [], order()
    graph = adding_a_fee(source, seen).compile(InMemorySaver())
    graph.signal(THREAD, "order", order())
    graph.invoke({}, THREAD, durability=durability)
    if source == "answer":
        graph.invoke(Command(resume=answer), THREAD, durability=durability)
    graph.invoke(Command(resume=True), THREAD, durability=durability)
    assert seen == [120] * 6 and answer == order()
    assert all(one.answer in (order(), True) for one in graph.get_answers(THREAD))


@pytest.mark.parametrize("source", ["effect", "task"])
def test_a_retry_without_a_saver_gets_a_result_as_it_was_returned(source):
    seen = []
    adding_a_fee(source, seen).compile().invoke({})
    assert seen == [120] * 3


def test_a_default_answer_is_not_edited_for_the_next_thread(saver):
    default = order()

    def pay(_):
        interrupt("Order?", expires_in=0, default=default)["fees"].clear()

    with FakeClock():
        graph = chain(Slot, pay=pay).compile(saver)
        graph.invoke({}, THREAD)
    assert default == graph.get_answers(THREAD)[0].answer == order()


@pytest.mark.parametrize("handed", ["state", "Send", "entrypoint"])
def test_a_node_that_edits_its_input_and_pauses_gets_it_afresh(handed, durability):
    seen = []

    def pay(given):
        given["value"]["fees"]["cents"] += 20
        seen.append(given["value"]["fees"]["cents"])
        interrupt("Go on?")

    if handed == "entrypoint":
        graph = entrypoint(InMemorySaver())(pay)
    else:
        target = "pay" if handed == "state" else Send("pay", {"value": order()})
        builder = chain(Slot).add_node(pay).set_conditional_entry_point(lambda _: [target])
        graph = builder.compile(InMemorySaver())
    graph.invoke({"value": order()}, THREAD, durability=durability)
    graph.invoke(Command(resume=True), THREAD, durability=durability)
    assert seen == [120, 120]
