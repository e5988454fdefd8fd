import datetime as dt
import sqlite3
import threading
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

from perdure._storage.codec import trees
from perdure._storage.codec.freeze import Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.errors import UnstorableValueError
from perdure.graph import START, StateGraph
from perdure.store.sqlite import SqliteStore
from perdure.types import Command, Send, interrupt
from tests.storage import samples
from tests.storage.kit import encoded, in_new_process, load, round_trip, seeded, store
from tests.storage.samples import GROUPS, Pair, Point, described
from tests.support.graphs import THREAD, Slot, chain

ZONES = st.none() | st.sampled_from([dt.UTC, samples.LISBON, dt.timezone(dt.timedelta(hours=-3))])
KEYS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.complex_numbers(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.uuids(),
    st.datetimes(timezones=ZONES),
    st.times(timezones=ZONES),
    st.timedeltas(),
    st.ip_addresses(),
)
VALUES = st.recursive(
    KEYS,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.sets(KEYS),
        st.dictionaries(st.text() | KEYS | st.tuples(KEYS), inner),
        st.builds(Pair, inner, inner),
        st.builds(samples.Open, other=inner),
    ),
    max_leaves=12,
)


@seeded(120)
@given(VALUES)
def test_any_nesting_of_values_comes_back_type_for_type(value):
    assert described(round_trip(value)) == described(value)


@pytest.mark.parametrize("group", GROUPS)
def test_values_come_back_type_for_type(group):
    for value in GROUPS[group]:
        back = round_trip(value)
        assert described(back) == described(value)
        assert encoded(back) == encoded(value)  # or reading would count as a change


def test_values_come_back_in_a_new_process(tmp_path):
    store(tmp_path / "t.db", GROUPS)
    code = """
        import sys
        from tests.storage import kit, samples
        print(ascii(samples.described(kit.load(sys.argv[1]))))
    """
    assert in_new_process(code, tmp_path / "t.db").strip() == ascii(described(GROUPS))


def test_values_survive_a_reader_that_has_none_of_their_classes():
    for value in (value for group in GROUPS.values() for value in group):
        as_data = Thawer(None).thaw(trees.unpack(encoded(value)))
        assert encoded(as_data) == encoded(value)


def test_array_that_was_read_can_be_edited():
    array = round_trip(np.zeros(2))
    array[0] = 1
    assert array.tolist() == [1, 0]


def test_odd_values_survive_as_question_answer_send_and_metadata(saver):
    odd = ("\x00\ud800", float("nan"), -0.0, 10**30)
    builder = chain(Slot, fan=lambda _: Command(goto=Send("ask", odd)))
    builder.add_node("ask", lambda arg: {"value": [arg, interrupt(odd)]})
    graph = builder.compile(saver)
    metadata = {f"k\x00\ud800{n}": value for n, value in enumerate(odd)}
    graph.invoke({}, {**THREAD, "metadata": metadata})
    state = graph.get_state(THREAD)
    assert described(state.interrupts[0].value) == described(odd)
    assert described({key: state.metadata[key] for key in metadata}) == described(metadata)
    graph.invoke(Command(resume=odd), THREAD)
    assert described(graph.get_state(THREAD).values["value"]) == described([odd, odd])


def nested(wrap, levels, core=0):
    for _ in range(levels):
        core = wrap(core)
    return core


WRAPPERS = {
    "list": (lambda v: [v, "x" * 60], 199),
    "dict": (lambda v: {"a": v, "b": "x" * 60}, 199),
    "int keys": (lambda v: {1: v, 2: "x" * 60}, 199),
    "dataclass": (lambda v: Point(v, "x" * 60), 99),
    "model": (lambda v: samples.Page[Any](rows=[v, "x" * 60]), 66),
    "OrderedDict": (lambda v: OrderedDict({1: v, 2: "x" * 60}), 99),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_value_at_the_depth_limit_is_stored_edited_and_read(tmp_path, kind):
    wrap, levels = WRAPPERS[kind]
    for core in (1, 2):
        store(tmp_path / "t.db", nested(wrap, levels, core))
        assert encoded(load(tmp_path / "t.db")) == encoded(nested(wrap, levels, core))
    with pytest.raises(UnstorableValueError, match="200 levels"):
        store(tmp_path / "t.db", nested(wrap, levels + 3))


@pytest.mark.slow
def test_value_of_256_megabytes_is_stored_and_read(tmp_path):
    value = bytes(256 * 2**20)
    store(tmp_path / "t.db", value)
    assert load(tmp_path / "t.db") == value


class Plain:
    pass


@dataclass
class PerThread(threading.local):
    pass


def cycle():
    items = []
    items += [items, items]
    return items


def validation_error():
    with pytest.raises(pydantic.ValidationError) as caught:
        samples.Page[int](rows="x")
    return caught.value


UNSTORABLE = {
    "class": (lambda: {"a": [0, Plain()]}, r"test_codec\.Plain at \['a'\]\[1\].*register"),
    "lock": (lambda: Point(threading.Lock()), r"_thread\.lock at \['x'\]"),
    "function": (lambda: defaultdict(lambda: 0), "function"),
    "generator": (lambda: deque([(n for n in ())]), "generator"),
    "a class itself": (lambda: Plain, "Plain is a class"),
    "connection": (lambda: sqlite3.Connection(":memory:"), "sqlite3.Connection"),
    "hidden state": (PerThread, "PerThread"),
    "error with hidden state": (validation_error, "ValidationError"),
    "array subclass": (lambda: np.ma.array([1]), "MaskedArray"),
    "huge key": (lambda: {10**5000: Plain()}, "Plain"),
    "cycle": (cycle, "list.*contains itself"),
    "deep": (lambda: nested(lambda v: (v,), 500), "tuple.*200 levels"),
    "big": (lambda: bytes(trees.MAX_VALUE + 1), "bytes.*limit is 400 MB"),
}
VAST = {
    "one text": lambda: ["x" * 2**20] * 10**5,
    "one text in many dicts": lambda: [{"text": text} for text in ["é" * 2**20] * 10**4],
    "one key": lambda: [{key: None} for key in ["x" * 2**20] * 10**4],
    "one number": lambda: [1 << 2**22] * 10**4,
    "one list": lambda: [[0.5] * 10**4] * 10**5,
    "one model": lambda: [AIMessage("x" * 10**5)] * 10**5,
    "lists that double": lambda: nested(lambda v: [v, v], 90),
    "tuples that double": lambda: nested(lambda v: (v, v), 90),
    "objects that double": lambda: nested(lambda v: Point(v, v), 60),
    "deques that double": lambda: nested(lambda v: deque([v, v]), 50),
    "lists at many depths": lambda: nested(lambda v: [v, [v]], 90),
    "a broadcast array": lambda: np.broadcast_to(0, (10**11,)),
}


@pytest.mark.parametrize("case", VAST)
@pytest.mark.slow("that double", "one list", "many depths")
def test_value_that_repeats_an_object_is_refused_without_being_encoded(case, little_memory):
    value = VAST[case]()
    graph = chain(Slot, load=lambda _: {"value": value}).compile(InMemorySaver())
    for store_it in (
        lambda: graph.invoke({}, THREAD),
        lambda: graph.invoke({"value": value}, THREAD),
        lambda: graph.signal(THREAD, "name", value),
        lambda: SqliteStore(":memory:").put(("a",), "key", {"value": value}),
    ):
        with pytest.raises(UnstorableValueError, match="too large"):
            store_it()


def test_sends_that_all_carry_one_large_value_are_never_encoded_together(little_memory):
    def fanning(text):
        builder = StateGraph(Slot).add_node("work", lambda _: None)
        builder.add_conditional_edges(START, lambda s: [Send("work", text(s)) for _ in range(1000)])
        return builder.compile(InMemorySaver(), interrupt_before=["work"])

    graph = fanning(lambda state: state)
    graph.invoke({"value": "x" * 2**20}, THREAD)
    assert len(graph.get_state(THREAD).tasks) == 1000
    with pytest.raises(UnstorableValueError, match="limit is 900 MB"):
        fanning(lambda _, text="y" * 2**20: text).invoke({"value": 1}, THREAD)


def test_object_that_repeats_is_read_back_as_separate_objects():
    first, second = round_trip([[Point([1])]] * 2)
    assert first == second == [Point([1])] and first[0].x is not second[0].x
    deep = nested(lambda v: [v], 150)
    with pytest.raises(Unstorable):
        encoded([deep, nested(lambda v: [v], 100, deep)])


@pytest.mark.parametrize("case", UNSTORABLE)
def test_unstorable_result_names_node_key_and_type_and_leaves_the_thread(saver, case):
    make, message = UNSTORABLE[case]
    results = ["good", make()]
    graph = chain(Slot, load=lambda _: {"value": results.pop()}).compile(saver)
    with pytest.raises(UnstorableValueError, match=f"key 'value' from node 'load'.*{message}"):
        graph.invoke({"value": "before"}, THREAD)
    state = graph.get_state(THREAD)
    assert (state.values, state.next) == ({"value": "before"}, ("load",))
    assert graph.invoke(None, THREAD) == {"value": "good"}


@pytest.mark.parametrize("case", ["class", "cycle", "big"])
@pytest.mark.parametrize("way", ["invoke", "update_state", "resume"])
def test_unstorable_input_changes_nothing(saver, case, way):
    graph = chain(Slot, ask=lambda _: {"value": interrupt("?")}).compile(saver)
    graph.invoke({"value": "before"}, THREAD)
    history, bad = list(graph.get_state_history(THREAD)), UNSTORABLE[case][0]()
    with pytest.raises(UnstorableValueError, match=r"'value'|the answer|the input"):
        if way == "update_state":
            graph.update_state(THREAD, {"value": bad})
        else:
            graph.invoke(Command(resume=bad) if way == "resume" else {"value": bad}, THREAD)
    assert list(graph.get_state_history(THREAD)) == history
    assert graph.invoke(Command(resume="yes"), THREAD) == {"value": "yes"}


def test_unstorable_edit_in_place_names_node_and_key(saver):
    graph = chain(Slot, spoil=lambda state: state["value"].append(Plain())).compile(saver)
    with pytest.raises(UnstorableValueError, match=r"key 'value'.*node 'spoil'.*Plain at \[1\]"):
        graph.invoke({"value": [1]}, THREAD)
    assert graph.get_state(THREAD).values == {"value": [1]}


def test_unstorable_value_leaves_a_readable_thread_under_every_durability(tmp_path, durability):
    class State(TypedDict):
        good: int
        value: Any

    builder = chain(State, first=lambda _: {"good": 1}, second=lambda _: {"value": Plain()})
    with connect(tmp_path / "t.db") as saver, pytest.raises(UnstorableValueError):
        builder.compile(saver).invoke({}, THREAD, durability=durability)
    with connect(tmp_path / "t.db") as saver:
        state = builder.compile(saver).get_state(THREAD)
    assert (state.values, state.next) == ({"good": 1}, ("second",))
