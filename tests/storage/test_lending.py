"""The items of a long list are handed out again only where nobody can tell."""

import gc
import os
import random
import sys
import threading
import weakref
from datetime import date
from enum import StrEnum
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from pydantic import BaseModel

from perdure._storage import recent, tracker
from perdure._storage.codec import identities, lender, loan
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.lender import Lender
from perdure._storage.codec.template import Template
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.watch import Watch
from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import MessagesState, add_messages
from perdure.types import interrupt
from tests.storage.kit import encoded
from tests.storage.test_ownership import Card, Note, idle, thread
from tests.support.graphs import THREAD, chain

SEEDS = range(int(os.environ.get("PERDURE_SEEDS", 0)) or 10)
THAWER = Thawer({})

reuses = pytest.mark.skipif(not loan.CAN_PROVE, reason="this Python makes every item anew")


class Word(StrEnum):
    TEXT = "text"


@pytest.fixture
def small(monkeypatch):
    """So that a short list has several blocks, and is compared in memory."""
    monkeypatch.setattr(lender, "_LONG", 2)
    monkeypatch.setattr(lender, "_BLOCK", 4)
    monkeypatch.setattr(identities, "_SHORT", 0)


@pytest.fixture
def made(monkeypatch):
    """The number of items in each copy of a template."""
    counts, copy = [], Template.copy
    monkeypatch.setattr(Template, "copy", lambda *a: counts.append(len(a[1])) or copy(*a))
    return counts


def message(n):
    call, id = {"name": "pay", "args": {"cards": [{"number": 1}, {"zero": 0.0}]}, "id": "c"}, str(n)
    return [
        lambda: HumanMessage("text", id=id),
        lambda: AIMessage([{"type": "text", "text": "a"}], tool_calls=[call], id=id),
        lambda: AIMessage("", id=id, due=(date(2031, 1, 1), 2), lists=[[1], [], [2]]),
        lambda: ToolMessage("text", tool_call_id="c", artifact=Note(lines=[1]), id=id),
        lambda: ToolMessage("", tool_call_id="c", artifact=Card([{2}]), id=id),
    ][n % 5]().model_copy(deep=True)


def item(n):
    return {"n": 1, "tags": ["text", []], "none": {}} if n % 6 == 5 else message(n)


def frozen(count):
    return Freezer({}).freeze([item(n) for n in range(count)])


def parts(value):
    """Everything in `value` that can be edited, in an order that depends on no address."""
    found = [value]
    for part in found:
        if isinstance(part, dict):
            found += part.values()
        elif isinstance(part, list | tuple):
            found += part
        elif isinstance(part, BaseModel):
            found += vars(part), part.model_fields_set, part.model_extra, part.__pydantic_private__
        elif isinstance(part, Card):
            found.append(vars(part))
    return [part for part in found if isinstance(part, dict | list | set | BaseModel | Card)]


def lookalike(value):
    """What `==` takes for `value`."""
    if type(value) in (dict, list):
        return value.copy()
    twins = {int: True, float: -0.0, str: Word.TEXT}
    return twin if (twin := twins.get(type(value), value)) == value else value


def edits(part):
    if isinstance(part, BaseModel):
        field = next(iter(type(part).model_fields))
        yield lambda: setattr(part, field, ["edited"])
        yield lambda: object.__setattr__(part, "__dict__", vars(part).copy())
        yield lambda: object.__setattr__(part, "__pydantic_extra__", {"other": 1})
        yield lambda: object.__setattr__(part, "__pydantic_fields_set__", set())
        if type(part) is HumanMessage:
            yield lambda: object.__setattr__(part, "__class__", AIMessage)
    elif isinstance(part, set):
        yield part.clear
        if {"id"} <= part:
            yield lambda: part.symmetric_difference_update({"id", "name"})
    elif isinstance(part, list):
        yield lambda: part.append(None)
        yield part.reverse
        yield lambda: part.__setitem__(slice(None), map(lookalike, part))
        if [*map(type, part)] == [list] * 3:
            yield lambda: part[0] and part[2].append(part[0].pop())
    elif isinstance(part, dict):
        yield lambda: part.update(added=None)
        yield lambda: part.update({key: lookalike(value) for key, value in part.items()})
        yield lambda: part and part.update(renamed=part.popitem()[1])


class Holder:
    """Keeps arbitrary parts of what it is shown, in every way that there is, and edits them."""

    def __init__(self, seed, edits=edits, weakly=True):
        self.random, self._edits, self._weakly = random.Random(seed), edits, weakly
        self._held = []

    def keep(self, part):
        self._held.append(lambda: part)

    def take(self, value):
        for _ in range(self.random.choice([0, 0, 1, 3])):
            self._held.append(self._hold(self.random.choice([value, *parts(value)])))
        if self.random.random() < 0.2:
            self.keep(value)
        if self.random.random() < 0.4:
            self.edit(value)

    def _hold(self, part):
        indirectly = self.random.random() < 0.5
        if indirectly and self._weakly and isinstance(part, BaseModel | set):
            return weakref.ref(part)
        if indirectly and isinstance(part, dict | list):
            method = part.copy
            return lambda: method.__self__
        return lambda: part

    def edit(self, value):
        if choices := [*self._edits(self.random.choice([None, *parts(value)]))]:
            self.random.choice(choices)()

    def stir(self):
        if self._held and self.random.random() < 0.5:
            self.edit(self.random.choice(self._held)())
        self._held = [one for one in self._held if self.random.random() < 0.6]

    def shares_with(self, value):
        held = parts([one() for one in self._held])
        return not {*map(id, held)}.isdisjoint(map(id, parts(value)))


@pytest.mark.parametrize("keep", ["nothing", "it", "a weak reference"])
def test_no_edit_of_any_part_reaches_the_next_borrower(keep):
    trees, one = frozen(6), Lender()
    right = encoded(THAWER.thaw(trees))
    for at, sample in enumerate(parts(THAWER.thaw(trees))):
        for nth in range(len([*edits(sample)])):
            part = parts(one.lend(trees, THAWER, Watch()))[at]
            if keep == "nothing":
                [*edits(part)][nth]()
                part = None
            elif keep != "it":
                part = weakref.ref(part) if isinstance(part, BaseModel | set) else None
            lent = one.lend(trees, THAWER, Watch())
            if (part := part() if isinstance(part, weakref.ref) else part) is not None:
                [*edits(part)][nth]()
            assert encoded(lent) == right, (at, nth)
            del lent, part


def test_a_part_that_was_put_in_the_place_of_its_equal_is_not_lent():
    trees, one = frozen(1), Lender()
    one.lend(trees, THAWER, Watch())[0].additional_kwargs = mine = {}
    assert one.lend(trees, THAWER, Watch())[0].additional_kwargs is not mine


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_lent_is_as_thawed_and_shared_with_nobody(small, seed):
    holder, one, trees = Holder(seed), Lender(), frozen(14)
    for _ in range(60):
        if holder.random.random() < 0.1:
            trees[holder.random.randrange(14)] = holder.random.choice(frozen(6))
        some = trees[: holder.random.randint(9, 14)]
        lent = one.lend(some, THAWER, holder.random.choice([None, Watch()]))
        assert encoded(lent) == encoded(THAWER.thaw(some))
        assert not holder.shares_with(lent)
        assert len({*map(id, parts(lent))}) == len(parts(lent))
        holder.take(lent)
        del lent
        holder.stir()


def ordinary_edits(part):
    """Those that leave a message fit for the next reducer."""
    if isinstance(part, BaseModel):
        yield lambda: setattr(part, next(iter(type(part).model_fields)), ["edited"])
    elif (isinstance(part, dict) and "additional_kwargs" not in part) or (
        isinstance(part, list) and not any(isinstance(one, BaseModel) for one in part)
    ):
        yield from edits(part)


def conversation(seed):
    """All that a caller sees of a thread, whose nodes and callers keep and edit what they get."""

    class State(TypedDict):
        messages: Annotated[list, add_messages]
        rows: list

    # How long a weak reference lives depends on the way, and would change the later choices.
    outside, inside = Holder(seed, ordinary_edits, weakly=False), random.Random(seed)
    numbers, seen = iter(range(1000)), []

    def reply(state):
        assert not outside.shares_with(state)
        kept.append(inside.choice(parts(state)) if inside.random() < 0.3 else None)
        if inside.random() < 0.3:
            for edit in [*ordinary_edits(inside.choice(parts(state)[3:]))][:1]:
                edit()
        if inside.random() < 0.1:
            return {"messages": [RemoveMessage(inside.choice(state["messages"]).id)]}
        return {"messages": [message(next(numbers))]}

    def look(value):
        seen.append(encoded(value))
        assert not outside.shares_with(value)
        outside.take(value)

    graph, kept = chain(State, reply=reply, idle=idle).compile(InMemorySaver()), []
    first = [message(next(numbers)) for _ in range(6)]
    graph.invoke({"messages": first, "rows": [item(5) for _ in range(5)]}, THREAD)
    for _ in range(14):
        given, way = {"messages": [message(next(numbers))]}, outside.random.random()
        while kept:  # what a node kept of a run that is over
            outside.keep(kept.pop())
        if way < 0.6:
            look(graph.invoke(given, THREAD))
        elif way < 0.8:
            for chunk in graph.stream(given, THREAD, stream_mode="values"):
                look(chunk)
        else:
            for snapshot in graph.get_state_history(THREAD, limit=6):
                look(snapshot.values)
        outside.stir()
        seen.append(encoded(graph.get_state(THREAD).values))
    return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_a_thread_goes_as_it_would_without_lending(small, monkeypatch, seed):
    lent = conversation(seed)
    monkeypatch.setattr(tracker, "is_worth_lending", lambda _: False)
    assert lent == conversation(seed)


@pytest.mark.parametrize("act", ["weaken", "strengthen", "edit and drop"])
def test_no_moment_is_left_for_another_os_thread_to_slip_through(act):
    trees, one = frozen(1), Lender()
    right, held, moments = encoded(THAWER.thaw(trees)), [], []

    def switch(*_):
        """Called wherever the interpreter could switch threads, and acts at one such moment."""
        if moments and moments.pop():
            if act == "edit and drop":
                held.pop().content = "edited"
            else:
                held[0] = weakref.ref(held[0]) if act == "weaken" else held[0]()

    for nth in range(60):
        held[:], moments[:] = one.lend(trees, THAWER, Watch()), [True, *[False] * nth]
        if act == "strengthen":
            held[0] = weakref.ref(held[0])
        sys.setprofile(switch)
        try:
            lent = one.lend(trees, THAWER, Watch())
        finally:
            sys.setprofile(None)
        assert encoded(lent) == right
        assert not any(lent[0] is (h() if type(h) is weakref.ref else h) for h in held)
        del lent


def test_a_reference_that_another_os_thread_passes_around_is_not_missed():
    trees, one, handed, over = frozen(2), Lender(), [], threading.Event()
    right = encoded(THAWER.thaw(trees))

    def juggle():
        while not over.is_set():
            held = handed.pop() if handed else None
            for _ in range(200):
                weak, held = held and weakref.ref(held), None
                held, weak = weak and weak(), None
            if held:
                held.content = "edited"

    interval, juggler = sys.getswitchinterval(), threading.Thread(target=juggle)
    sys.setswitchinterval(1e-6)
    juggler.start()
    try:
        for _ in range(300):
            lent = one.lend(trees, THAWER, Watch())
            assert encoded(lent) == right
            handed[:] = lent[:1]
            del lent
    finally:
        over.set()
        juggler.join()
        sys.setswitchinterval(interval)


def long_chat(name="t", saver=None):
    graph = chain(MessagesState, idle=idle).compile(saver or InMemorySaver())
    graph.invoke({"messages": ["hello"] * 300}, thread(name))
    return graph


@reuses
@pytest.mark.parametrize("held", ["nothing", "the last result", "each reply"])
def test_a_turn_makes_only_the_newest_messages(made, held):
    graph, kept = long_chat(), []
    for turn in range(6):
        made.clear()
        result = graph.invoke({"messages": ["more"]}, THREAD)
        assert len(result["messages"]) == 301 + turn
        kept = {"the last result": result, "each reply": [*kept, result["messages"][-1]]}.get(held)
        kept = kept or []
        del result
    assert 0 < sum(made) <= 2


@reuses
@pytest.mark.parametrize("node", [idle, lambda _: interrupt("?")], ids=["ends", "pauses"])
@pytest.mark.parametrize("mode", ["values", "messages"])
def test_a_stream_lets_go_of_its_messages_without_the_cycle_collector(made, node, mode):
    graph = chain(MessagesState, node=node).compile(InMemorySaver())
    graph.invoke({"messages": ["hello"] * 40}, THREAD)
    gc.disable()
    try:
        for _ in range(4):
            list(graph.stream({"messages": ["more"]}, THREAD, stream_mode=mode))
    finally:
        gc.enable()
    assert made == [40, 1, 1, 1]


@reuses
def test_a_walk_of_a_history_makes_each_message_twice_at_most(made):
    graph = long_chat()
    for _ in range(5):
        graph.invoke({"messages": ["more"]}, THREAD)
    made.clear()
    lengths = [len(snapshot.values["messages"]) for snapshot in graph.get_state_history(THREAD)]
    assert lengths[:4] == [305, 305, 304, 304]
    assert 305 <= sum(made) <= 2 * 305


def test_what_was_lent_from_older_threads_is_let_go(monkeypatch):
    monkeypatch.setattr(recent, "_MOST_BYTES", 500_000)
    saver, firsts = InMemorySaver(), []
    for name in "ab":
        graph = long_chat(name, saver)
        firsts.append(weakref.ref(graph.invoke({"messages": []}, thread(name))["messages"][0]))
    assert [first() is None for first in firsts] == [True, False]
    assert saver._log.recent.peek("a", "") is not None
    saver.delete_thread("b")
    assert firsts[1]() is None


@pytest.mark.parametrize("in_memory", [True, False])
def test_identity_is_not_equality(monkeypatch, in_memory):
    assert identities._pointer_reader() is not None
    if not in_memory:
        monkeypatch.setattr(identities, "_pointer_reader", lambda: None)
    ones = [1] * 1000
    assert identities.identical(ones, ones.copy()) and identities.agree(ones, [*ones, 2])
    assert not identities.identical(ones, ones[1:])
    assert not identities.identical(ones, [*ones[1:], True])
    assert not identities.agree([*ones, 2], [*ones[1:], 1.0])
