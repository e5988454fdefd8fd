"""Effects that raise: whose record a later call gets, and when a person is asked."""

import asyncio
import contextlib
import multiprocessing
import os
import smtplib
import socket
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from multiprocessing.pool import ThreadPool

import attrs
import msgspec
import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel, HttpUrl

from perdure._model.records import TaskRecord
from perdure._model.same_call import StoredArguments
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, effect_key
from perdure.errors import EffectChangedError
from perdure.graph import MessagesState
from perdure.prebuilt import ToolNode
from perdure.types import Command, interrupt
from tests.engine.test_effects import Bank, Declined, Killed, graph_of
from tests.support.graphs import THREAD, Log, Slot, chain


class Card:
    def __init__(self, holder, pay=None):
        self.holder, self.pay = holder, pay

    def charge(self, cents):
        return self.pay(self.holder)

    recorded_charge = effect(charge)


class SlottedCard:
    __slots__ = "__holder"  # a private name, and not in a tuple

    def give_to(self, holder):
        self.__holder = holder
        return self

    def holder(self):
        return self.__holder


class OpenCard(BaseModel, extra="allow"):
    cents: int = 900


def in_turn(card, holder):
    card.holder = holder
    return card.recorded_charge(900)


WAYS_TO_HIDE_A_CARD = {
    "secret": lambda pay: effect(lambda card_token: pay(card_token)),
    "header": lambda pay: (
        lambda who: effect(lambda headers: pay(headers["auth"]))(headers={"auth": who})
    ),
    "object": lambda pay: lambda who: effect(lambda card: pay(card.holder))(Card(who)),
    "extra field": lambda pay: lambda who: effect(lambda card: pay(card.who))(OpenCard(who=who)),
    "self": lambda pay: lambda who: Card(who, pay).recorded_charge(900),
    "bound method": lambda pay: lambda who: effect(Card(who, pay).charge)(900),
    "closure": lambda pay: lambda who: effect(lambda: pay(who))(),
    "one object in turn": lambda pay: partial(in_turn, Card("", pay)),
    "one slot in turn": lambda pay: partial(
        lambda card, who: effect(lambda card: pay(card.holder()))(card.give_to(who)), SlottedCard()
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_HIDE_A_CARD)
def test_a_declined_call_does_not_take_the_next_calls_record(way):
    ledger, keys = {}, {}

    def pay(who):
        assert keys.setdefault(who, effect_key()) == effect_key()
        if who != "bob":
            raise Declined
        return ledger.setdefault(effect_key(), f"{who} paid")

    charge = WAYS_TO_HIDE_A_CARD[way](pay)

    def bill(_):
        outcome = {}
        for who in ("ann", "bob", "cy"):
            try:
                outcome[who] = charge(who)
            except Declined:
                outcome[who] = "declined"
        interrupt("Send the invoices?")
        return {"value": outcome}

    graph = graph_of(bill, InMemorySaver())
    graph.invoke({}, THREAD)
    outcome = graph.invoke(Command(resume=True), THREAD)["value"]
    assert outcome == {"ann": "declined", "bob": "bob paid", "cy": "declined"}
    assert [*ledger.values()] == ["bob paid"] and len(set(keys.values())) == 3


@pytest.mark.parametrize(
    "way", ["secret", "header", "closure", "one object in turn", "extra field"]
)
def test_the_very_same_call_again_keeps_its_key(way):
    bank = Bank(TimeoutError())
    charge = WAYS_TO_HIDE_A_CARD[way](bank.charge)

    def pay(_):
        with contextlib.suppress(TimeoutError):
            charge("ann")
        return {"value": charge("ann")}

    graph_of(pay, InMemorySaver()).invoke({}, THREAD)
    assert bank.keys[0] == bank.keys[1]


def test_a_mail_whose_connection_is_lost_asks_before_it_is_sent_again(saver):
    delivered = []

    def accept_and_hang_up(end):
        with end, end.makefile("rb") as lines:
            for line in lines:
                if line.lower().startswith(b"data"):
                    end.sendall(b"354 go on\r\n")
                    delivered.append(list(iter(lines.readline, b".\r\n")))
                    return
                end.sendall(b"250 ok\r\n")

    @effect(on_unknown="ask", failures=smtplib.SMTPRecipientsRefused)
    def mail(to):
        client = smtplib.SMTP(local_hostname="shop")
        client.sock, far_end = socket.socketpair()
        threading.Thread(target=accept_and_hang_up, args=(far_end,)).start()
        client.sendmail("shop", to, "Your invoice")

    graph = graph_of(lambda _: mail("ann"), saver)
    with pytest.raises(smtplib.SMTPServerDisconnected):
        graph.invoke({}, THREAD)
    assert graph.invoke(None, THREAD)["__interrupt__"][0].value["kind"] == "unknown_outcome"
    assert len(delivered) == 1


def test_a_tool_asks_at_once_so_that_no_model_repeats_the_call():
    bank = Bank(OSError("504"))

    @effect(on_unknown="ask")
    def refund(amount: int) -> str:
        """Refund."""
        return bank.charge(amount)

    tools = ToolNode([refund], handle_tool_errors=True)
    graph = chain(MessagesState, tools=tools).compile(InMemorySaver())
    call = AIMessage("", tool_calls=[{"name": "refund", "args": {"amount": 5}, "id": "1"}])
    (asked,) = graph.invoke({"messages": [call]}, THREAD)["__interrupt__"]
    assert asked.value["kind"] == "unknown_outcome"
    result = graph.invoke(Command(resume={"retry": True}), THREAD)
    assert result["messages"][-1].content == "charge 2"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("second", "id"), [({"result": {"id": 7}}, 7), ({"retry": True}, 8)])
def test_a_wrong_result_can_be_answered_again(saver, nested, second, id):
    bank = Bank(Killed())
    charge = effect(lambda: bank.charge(5) and {"id": 8}, on_unknown="ask")

    def pay(_):
        return {"value": charge()["id"]}

    graph = graph_of(graph_of(pay, None) if nested else pay, saver)
    with pytest.raises(Killed):
        graph.invoke({}, THREAD)
    (asked,) = graph.invoke(None, THREAD)["__interrupt__"]
    with pytest.raises(TypeError):
        graph.invoke(Command(resume={"result": "7"}), THREAD)
    assert graph.get_state(THREAD).interrupts == (asked,)
    assert graph.invoke(Command(resume=second), THREAD) == {"value": id}


@pytest.mark.parametrize("listed", [False, True])
def test_other_arguments_after_an_exception_need_it_to_be_a_listed_failure(saver, listed):
    bank, amounts = Bank(Declined()), iter([5, 6])
    charge = effect(bank.charge, failures=[Declined] * listed)
    graph = graph_of(lambda _: {"value": charge(next(amounts))}, saver)
    with pytest.raises(Declined):
        graph.invoke({}, THREAD)
    with contextlib.nullcontext() if listed else pytest.raises(EffectChangedError):
        graph.invoke(None, THREAD)
    assert len(bank.calls) == 1 + listed


def test_a_new_answer_may_correct_the_arguments_of_a_call_that_raised(saver):
    bank = Bank(ValueError("too much"))
    graph = graph_of(lambda _: {"value": effect(bank.charge)(interrupt("How much?"))}, saver)
    graph.invoke({}, THREAD)
    with pytest.raises(ValueError, match="too much"):
        graph.invoke(Command(resume=500), THREAD)
    assert graph.invoke(Command(resume=5), THREAD) == {"value": "charge 2"}


def test_failures_are_exception_classes():
    with pytest.raises(TypeError, match="exception classes"):
        effect(failures=["Declined"])


def on_a_thread(job):
    def quietly():
        with contextlib.suppress(RuntimeError):
            job()

    thread = threading.Thread(target=quietly)
    thread.start()
    thread.join()


def on_a_new_pool(job):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(job).result()


@pytest.fixture
def elsewhere(request):
    with ThreadPoolExecutor(1) as old, ThreadPool(1) as older:
        old.submit(int).result()

        async def from_a_loop(job):
            await asyncio.get_running_loop().run_in_executor(None, job)

        yield {
            "thread": on_a_thread,
            "new pool": on_a_new_pool,
            "old pool": lambda job: old.submit(job).result(),
            "pool in a thread": lambda job: on_a_thread(lambda: on_a_new_pool(job)),
            "multiprocessing": lambda job: older.map(lambda _: job(), [1]),
            "executor": lambda job: asyncio.run(from_a_loop(job)),
        }[request.param]


@pytest.mark.parametrize(
    "elsewhere",
    ["thread", "new pool", "old pool", "pool in a thread", "multiprocessing", "executor"],
    indirect=True,
)
def test_an_effect_on_a_plain_thread_is_refused_only_when_it_works_for_a_node(elsewhere):
    bank = Bank()
    charge = effect(bank.charge)
    graph = graph_of(lambda _: elsewhere(lambda: charge(5)) and None, InMemorySaver())
    with pytest.raises(RuntimeError, match=r"'pay' called effect 'charge'.*@task"):
        graph.invoke({}, THREAD)
    assert bank.calls == []
    elsewhere(lambda: charge(5))
    assert len(bank.calls) == 1


def test_an_effect_on_a_thread_with_the_nodes_context_is_recorded():
    bank = Bank()

    def pay(_):
        context = copy_context()
        on_a_new_pool(lambda: context.run(effect(bank.charge), 5))
        interrupt("?")

    graph = graph_of(pay, InMemorySaver())
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume=1), THREAD)
    assert len(bank.calls) == 1


def test_an_effect_beside_a_live_run_is_a_plain_call():
    bank = Bank()
    charge = effect(bank.charge)
    stream = chain(Slot, a=lambda _: None, b=lambda _: None).compile(InMemorySaver())
    for _ in stream.stream({}, THREAD):
        on_a_new_pool(lambda: charge(5))
    assert len(bank.calls) == 2


@effect
def key_of(_):
    return effect_key()


def report_key(pipe):
    try:
        pipe.send(key_of(1))
    except RuntimeError as error:
        pipe.send(error)


def in_a_fork():
    here, there = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=report_key, args=(there,))
    child.start()
    child.join()
    if isinstance(found := here.recv(), Exception):
        raise found
    return found


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("way", ["fork", "executor", "pool"])
def test_an_effect_in_another_process_is_refused_only_when_its_node_could_run_again(way):
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, forking) as executor, forking.Pool(1) as pool:
        call = {
            "fork": in_a_fork,
            "executor": lambda: executor.submit(key_of, 1).result(),
            "pool": lambda: pool.map(key_of, [1])[0],
        }[way]
        assert call() != call()
        with pytest.raises(RuntimeError, match=r"'pay' called effect 'key_of'.*@task"):
            graph_of(lambda _: call(), InMemorySaver()).invoke({}, THREAD)
        assert len(graph_of(lambda _: {"value": {call(), call()}}, None).invoke({})["value"]) == 2


class PrivateCard(BaseModel):
    _holder: str = ""
    _client: object = None

    @classmethod
    def of(cls, holder):
        (card := cls())._holder = holder
        return card


class LinkedCard(BaseModel):
    link: HttpUrl


class StructCard(msgspec.Struct):
    holder: str


CARDS = {
    "extra": lambda holder: OpenCard(holder=holder),
    "nested extra": lambda holder: {"cards": [OpenCard(holder=holder)]},
    "private": PrivateCard.of,
    "url": lambda holder: LinkedCard(link=f"https://bank.example/{holder}"),
    "struct": StructCard,
    "attrs": attrs.make_class("AttrsCard", ["holder"]),
}


def charging(card_of, holders):
    """Charges the cards of `holders` as that list stands, and pauses. Returns the charges too."""
    charged = []

    def node(_):
        receipts = {}
        for holder in holders:
            charge = effect(lambda card, who=holder: charged.append(who) or who, name="charge")
            receipts[holder] = charge(card_of(holder))
        interrupt("Sent?")
        return {"log": [receipts]}

    graph = chain(Log, node=node).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    return graph, charged


@pytest.mark.parametrize("kind", CARDS)
def test_all_the_data_of_a_record_tells_calls_apart(kind):
    graph, charged = charging(CARDS[kind], holders := ["ann", "bo"])
    holders.reverse()
    assert graph.invoke(Command(resume=1), THREAD)["log"] == [{"ann": "ann", "bo": "bo"}]
    assert charged == ["ann", "bo"]


def test_a_client_that_a_model_opens_on_first_use_is_no_change():
    card = PrivateCard.of("ann")
    graph, charged = charging(lambda _: card, ["ann"])
    card._client = threading.Lock()
    assert graph.invoke(Command(resume=1), THREAD)["log"] == [{"ann": "ann"}]
    assert charged == ["ann"]


def test_a_digest_of_format_1_still_matches_a_model_with_extras():
    written = TaskRecord("charge", effect=("28fa441d9020e170dfc4cf1aa7b38d95", 1))
    assert StoredArguments({"card": OpenCard(holder="ann"), "api_key": "k"}).match(written)
    assert not StoredArguments({"card": OpenCard(cents=1), "api_key": "k"}).match(written)
