"""A node that catches what an effect raised takes the same path whenever it runs again."""

import httpx
import pytest
from pydantic import TypeAdapter, ValidationError

from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect
from perdure.func import task
from perdure.testing import crash_everywhere
from perdure.types import Command, interrupt
from tests.engine.test_effects import AT_ONCE, Bank, Declined, graph_of
from tests.support.graphs import THREAD, Slot, chain


def with_retries(node, saver):
    builder = chain(Slot).add_node("pay", node, retry_policy=AT_ONCE)
    return builder.set_entry_point("pay").compile(saver)


def either(first, second):
    try:
        return first("visa")
    except Declined as error:
        return [second("amex"), *error.args]


def cards(bank):
    return [card for card, _ in bank.calls]


def in_subgraph(checkpointer):
    def wrap(charge):
        inner = graph_of(lambda state: {"value": charge(state["value"])}, checkpointer)
        return lambda card: inner.invoke({"value": card})["value"]

    return wrap


PLACES = {
    "node": lambda charge: charge,
    "task": lambda charge: lambda card: task(charge)(card).result(),
    "effect": lambda charge: effect(charge, name="outer"),
    "subgraph": in_subgraph(None),
    "unsaved subgraph": in_subgraph(False),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("then", ["pause", "edit", "error", "retry"])
@pytest.mark.parametrize("options", [{"failures": Declined}, {}, {"on_unknown": "ask"}])
def test_a_declined_card_is_not_tried_again_after_another_was_charged(place, then, options):
    bank, mishaps = Bank(Declined("no funds")), [OSError()]
    charge = PLACES[place](effect(bank.charge, **options))

    def pay(_):
        paid = either(charge, charge)
        if then in ("pause", "edit"):
            interrupt("Ship?")
        elif mishaps:
            raise mishaps.pop()
        return {"value": paid}

    graph = (with_retries if then == "retry" else graph_of)(pay, InMemorySaver())
    if then == "error":
        with pytest.raises(OSError, match="raised Declined"):
            graph.invoke({}, THREAD)
    else:
        graph.invoke({}, THREAD)
    if then == "edit":
        graph.update_state(THREAD, {"value": "edited"})
    result = graph.invoke(Command(resume=1) if then in ("pause", "edit") else None, THREAD)
    assert (result, cards(bank)) == ({"value": ["charge 2", "no funds"]}, ["visa", "amex"])


def test_one_card_is_charged_wherever_the_run_crashes(durability):
    def make_graph():
        declines, paid = [Declined()], set()

        @effect(failures=Declined)
        def charge(card):
            if declines:
                raise declines.pop()
            paid.add(card)

        return graph_of(lambda _: either(charge, charge) and None, None), lambda: len(paid)

    crash_everywhere(make_graph, {}, durability=durability)


def test_each_answer_stays_with_the_failure_that_it_followed(saver, durability):
    bank = Bank(Declined(1), Declined(2))

    def pay(_):
        heard = []
        while True:
            try:
                return {"value": [*heard, effect(bank.charge)(5), interrupt("Ship?")]}
            except Declined as error:
                heard += [*error.args, interrupt("Again?")]

    graph = graph_of(pay, saver)
    graph.invoke({}, THREAD, durability=durability)
    for answer in "abc":
        result = graph.invoke(Command(resume=answer), THREAD, durability=durability)
    assert result == {"value": [1, "a", 2, "b", "charge 3", "c"]}
    assert len(set(bank.keys)) == 1


def raise_again(error, notify):
    notify(0)
    raise error


def raise_from(error, notify):
    notify(0)
    raise LookupError from error


def raise_in_a_group(error, notify):
    notify(0)
    raise ExceptionGroup("", [error])


def raise_another_at_once(*_):
    raise LookupError


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("retries", [False, True])
@pytest.mark.parametrize("fail", [raise_again, raise_from, raise_in_a_group, raise_another_at_once])
def test_a_node_that_failed_on_the_error_makes_the_call_again(place, retries, fail):
    bank = Bank(Declined())
    charge = PLACES[place](effect(bank.charge, failures=Declined))

    def pay(_):
        try:
            return {"value": charge(5)}
        except Declined as error:
            return fail(error, effect(Bank().charge, name="notify"))

    graph = (with_retries if retries else graph_of)(pay, InMemorySaver())
    if not retries:
        with pytest.raises((Declined, LookupError, ExceptionGroup)):
            graph.invoke({}, THREAD)
    assert graph.invoke({} if retries else None, THREAD) == {"value": "charge 2"}


def test_a_mistake_on_the_way_to_the_fallback_does_not_bring_the_first_card_back(saver):
    bank, mishaps = Bank(Declined()), []
    charge = effect(bank.charge, failures=Declined)

    def fall_back(card):
        if mishaps:
            raise mishaps.pop()
        return charge(card)

    graph = graph_of(lambda _: {"value": [either(charge, fall_back), interrupt("?")]}, saver)
    graph.invoke({}, THREAD)
    mishaps.append(OSError())
    with pytest.raises(OSError, match="not repeated"):
        graph.invoke(Command(resume=1), THREAD)
    assert graph.invoke(None, THREAD) == {"value": [["charge 2"], 1]}


def test_a_retry_policy_needs_no_saver_to_keep_the_path():
    bank = Bank(Declined(), OSError())
    charge = effect(bank.charge)
    with_retries(lambda _: {"value": either(charge, charge)}, None).invoke({})
    assert cards(bank) == ["visa", "amex", "amex"]


def test_a_hand_written_retry_of_an_effect_reaches_the_effect_inside_it():
    bank = Bank(Declined())
    charge = PLACES["effect"](effect(bank.charge))
    graph = graph_of(lambda _: {"value": either(charge, lambda _: charge("visa"))}, InMemorySaver())
    assert graph.invoke({}, THREAD) == {"value": ["charge 2"]}


def test_an_http_error_comes_again_with_its_status_and_without_its_request(saver):
    request = httpx.Request("POST", "http://127.0.0.1/", headers={"Authorization": "hunter2"})
    response = httpx.Response(402, request=request)
    bank = Bank(httpx.HTTPStatusError("Declined", request=request, response=response))

    def pay(_):
        try:
            return {"value": effect(bank.charge)(5)}
        except httpx.HTTPStatusError as error:
            interrupt("?")
            return {"value": [str(error), error.response.status_code, vars(error.request)]}

    graph = graph_of(pay, saver)
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume=1), THREAD) == {"value": ["Declined", 402, {}]}


def test_an_exception_that_cannot_be_stored_makes_the_replay_ask(saver):
    amounts = iter(["much", "5"])
    parse = effect(lambda: TypeAdapter(int).validate_python(next(amounts)), name="parse")

    def pay(_):
        try:
            return {"value": parse()}
        except ValidationError:
            return {"value": interrupt("How much?")}

    graph = graph_of(pay, saver)
    graph.invoke({}, THREAD)
    (asked,) = graph.invoke(Command(resume=7), THREAD)["__interrupt__"]
    assert (asked.value["kind"], asked.value["effect"]) == ("unknown_outcome", "parse")
    assert graph.invoke(Command(resume={"result": 7}), THREAD) == {"value": 7}
