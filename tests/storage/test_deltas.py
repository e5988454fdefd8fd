"""Every checkpoint reads back as the run saw it, however its state was edited."""

import gc
import random
from collections import OrderedDict, deque
from typing import Any, TypedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage

from perdure._storage.codec.trees import pack, unpack
from perdure._storage.dedup import expand, share
from perdure._storage.delta import DICT, appended, diff, patch
from perdure.checkpoint import connect
from perdure.graph import END, MessagesState
from tests.storage.kit import encoded, load, seeded
from tests.storage.samples import Box, Open, Pair, Parcel, Point, described
from tests.support.graphs import THREAD, Slot, chain

LONG = "".join(map(str, range(200)))
# Few and alike, so that two trees have much in common.
LEAVES = [0, 1, True, 1.0, 0.0, -0.0, None, "", "a", LONG, LONG + "é", LONG[9:], LONG.encode()]
TREES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.sampled_from("abcd"), inner),
    max_leaves=20,
)


@seeded(200)
@given(TREES, TREES)
def test_patch_undoes_diff(old, new):
    before = pack(old)
    assert pack(patch(old, unpack(pack(diff(old, new))))) == pack(new)
    assert pack(old) == before


@seeded(80)
@given(TREES, TREES, TREES)
def test_expand_undoes_share(one, other, extra):
    state, tree = {"a": one, "b": {"c": other}}, [extra, {"x": [one, other]}, other]
    assert pack(expand(unpack(pack(share(tree, state))), state)) == pack(tree)


class Three(TypedDict):
    a: Any
    b: Any
    c: Any


def fresh(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAVES)
    items = [fresh(rng, depth - 1) for _ in range(rng.randrange(4))]
    makers = [
        lambda: items,
        lambda: items,
        lambda: dict(zip(rng.sample(["x", "y", "z", 1], 3), items, strict=False)),
        lambda: tuple(items),
        lambda: {rng.choice(LEAVES)},
        lambda: Box(items),
        lambda: Point(items),
        lambda: Pair(items),
        lambda: Open(other=items),
        Parcel,
        lambda: AIMessage("a", additional_kwargs={"x": items}),
        lambda: [HumanMessage(str(n)) for n in range(33)] if depth == 2 else [],
        lambda: deque(items),
        lambda: OrderedDict(x=items),
        lambda: bytearray(2),
        lambda: np.zeros(2),
    ]
    return rng.choice(makers)()


def parts(value):
    yield value
    if isinstance(value, dict):
        inner = value.values()
    elif isinstance(value, list | tuple | deque):
        inner = value
    else:
        names = ("item", "x", "other", "additional_kwargs", "_notes")
        inner = [getattr(value, name, None) for name in names]
    for item in inner:
        if item is not None:
            yield from parts(item)


def edit_list(rng, items, new):
    at = rng.randrange(len(items) + 1)
    match rng.randrange(5):
        case 0:
            items.insert(at, new)
        case 1:
            items[at : at + 1] = [new]
        case 2:
            del items[at : at + 2]
        case 3:
            items.reverse()
        case 4:
            items += items[:2]


def edit(rng, target):
    new = fresh(rng, rng.randrange(2))
    if isinstance(target, list):
        edit_list(rng, target, new)
    elif isinstance(target, dict):
        key = rng.choice([*target, "x", True])
        # Putting a key back changes nothing but the order.
        target[key] = target.pop(key, new) if rng.random() < 0.5 else new
    elif isinstance(target, set):
        target.clear()
        target.add(rng.choice(LEAVES))
    elif isinstance(target, deque):
        target.appendleft(new)
    elif isinstance(target, bytearray | np.ndarray):
        target[0] = rng.randrange(9)
    elif isinstance(target, Box):
        target.item = new
    elif isinstance(target, Parcel):
        setattr(target, rng.choice(["weight", "_notes"]), rng.choice([0, False, 0.0]))
    elif isinstance(target, AIMessage | HumanMessage):
        setattr(target, *rng.choice([("content", LONG), ("name", None), ("extra", new)]))


def update(rng, state):
    key, other = rng.choices("abc", k=2)
    grown = [*state[key], fresh(rng, 1)] if type(state[key]) is list else [state[key]]
    return rng.choice([None, None, {key: grown}, {key: fresh(rng)}, {key: state[other]}, state])


def fingerprint(values):
    return {key: encoded(values[key]) for key in "abc"}


@pytest.mark.parametrize("seed", range(25))
def test_history_holds_what_the_run_saw_under_random_edits(tmp_path, seed):
    rng, seen, path = random.Random(seed), {}, tmp_path / "t.db"

    def node(state, config):
        seen[config["metadata"]["langgraph_step"] - 1] = fingerprint(state)
        for _ in range(rng.randrange(4)):
            edit(rng, rng.choice(list(parts(state[rng.choice("abc")]))))
        return update(rng, state)

    builder = chain(Three, node=node)
    builder.add_conditional_edges("node", lambda _: "node" if len(seen) % 8 else END)
    with connect(path) as saver, connect(path) as other:
        given = {key: fresh(rng) for key in "abc"}
        for turn_saver in (saver, saver, other, saver):  # with and without its recent states
            result = builder.compile(turn_saver).invoke(given, THREAD)
            seen_last, given = fingerprint(result), {}
            edit(rng, rng.choice(list(parts(result))))  # the caller's edit is not the thread's
    with connect(path) as saver:
        graph = builder.compile(saver)
        history = {state.metadata["step"]: state for state in graph.get_state_history(THREAD)}
        assert len(seen) == 32
        assert {step: fingerprint(history[step].values) for step in seen} == seen
        assert fingerprint(graph.get_state(THREAD).values) == seen_last
        step = rng.choice(list(seen))
        assert fingerprint(graph.get_state(history[step].config).values) == seen[step]


@pytest.mark.parametrize("old, new", [(1, True), (1, 1.0), (0.0, -0.0), ([1], (1,)), ("a", b"a")])
def test_edit_to_an_equal_value_of_another_type_is_stored(tmp_path, old, new):
    with connect(tmp_path / "t.db") as saver:
        builder = chain(Slot, swap=lambda state: state["value"][0].update(n=new))
        builder.compile(saver).invoke({"value": [{"n": old}]}, THREAD)
    assert described(load(tmp_path / "t.db")) == described([{"n": new}])


CHAT_TURNS = {
    "reply": lambda messages, n: [AIMessage(f"reply {n}")],
    "nothing": lambda messages, n: [],
    "edit an early one": lambda messages, n: messages[1].additional_kwargs.update(n=n) or [],
    "edit a late one": lambda messages, n: messages[-2].additional_kwargs.update(n=n) or [],
    "replace a late one": lambda messages, n: [AIMessage(f"new {n}", id=messages[-2].id)],
    "remove the first": lambda messages, n: [RemoveMessage(messages[0].id)],
    "remove the last three": lambda messages, n: [RemoveMessage(m.id) for m in messages[-3:]],
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow("1", "2", "3")
def test_processes_that_take_turns_at_a_long_chat_all_see_it_whole(tmp_path, seed):
    rng, path, seen = random.Random(seed), tmp_path / "t.db", []

    def node(state):
        seen.append(encoded(state["messages"][:-1]))
        turn = rng.choice([*CHAT_TURNS, *["reply"] * 6])
        return {"messages": CHAT_TURNS[turn](state["messages"], len(seen))}

    builder = chain(MessagesState, node=node)
    with connect(path) as one, connect(path) as two, connect(path) as three:
        graphs, ends = [builder.compile(saver) for saver in (one, two, three)], []
        graphs[0].update_state(THREAD, {"messages": [HumanMessage(LONG * 3) for _ in range(50)]})
        for n in range(40):
            with connect(path) as afresh:
                ends.append(builder.compile(afresh).get_state(THREAD))
            assert encoded(rng.choice(graphs).get_state(THREAD).values) == encoded(ends[-1].values)
            start = rng.choice(ends) if rng.random() < 0.15 else ends[-1]
            config = THREAD if start is ends[-1] else start.config
            result = rng.choice(graphs).invoke({"messages": [HumanMessage(str(n))]}, config)
            assert seen[-1] == encoded(start.values["messages"])
            with connect(path) as afresh:
                assert encoded(builder.compile(afresh).get_state(THREAD).values) == encoded(result)
            if rng.random() < 0.2:
                result["messages"][rng.choice([0, -1])].content = "the caller's own edit"


def test_a_process_reads_only_the_turns_that_another_has_taken_since(tmp_path, monkeypatch):
    builder, read = chain(MessagesState, reply=lambda _: {"messages": [AIMessage("hi")]}), []
    with connect(tmp_path / "t.db") as one, connect(tmp_path / "t.db") as two:
        for _ in range(30):
            builder.compile(one).invoke({"messages": ["hello"]}, THREAD)
        builder.compile(two).invoke({"messages": ["hello"]}, THREAD)
        span = one._log.tables.span
        monkeypatch.setattr(one._log.tables, "span", lambda *a: read.extend(span(*a)) or span(*a))
        messages = builder.compile(one).invoke({"messages": ["hello"]}, THREAD)["messages"]
    assert (len(messages), len(read)) == (64, 4)


def test_the_snapshots_of_a_long_chats_history_are_right_and_share_nothing():
    turns = iter([*CHAT_TURNS, "reply"] * 2)

    def node(state):
        return {"messages": CHAT_TURNS[next(turns)](state["messages"], len(state["messages"]))}

    graph = chain(MessagesState, node=node).compile(connect(":memory:"))
    odd = HumanMessage("no template holds this", additional_kwargs={"seen": {1}})
    begun = [HumanMessage(LONG * 9) for _ in range(50)]
    graph.update_state(THREAD, {"messages": [*begun[:5], odd, *begun[5:]]})
    for n in range(2 * len(CHAT_TURNS) + 2):
        graph.invoke({"messages": [str(n)]}, THREAD)
    for shot in graph.get_state_history(THREAD):
        assert encoded(shot.values) == encoded(graph.get_state(shot.config).values)
        for message in shot.values["messages"]:
            message.name = "the caller's own edit"
            message.additional_kwargs.setdefault("seen", set()).add(2)
    assert gc.isenabled()


def test_the_pages_of_a_history_do_not_each_read_it_from_its_start(monkeypatch):
    saver, read = connect(":memory:"), []
    graph = chain(MessagesState, reply=lambda _: {"messages": [LONG]}).compile(saver)
    for n in range(300):
        graph.invoke({"messages": [f"{n} {LONG}"]}, THREAD)
    span = saver._log.tables.span
    monkeypatch.setattr(saver._log.tables, "span", lambda *a: read.extend(span(*a)) or span(*a))
    lengths = [len(shot.values["messages"]) for shot in graph.get_state_history(THREAD)]
    assert lengths[::-1] == [2 * (n // 3) + n % 3 for n in range(900)]
    assert len(read) < 1100


@seeded(100)
@given(st.lists(st.lists(TREES, min_size=1, max_size=3), min_size=2, max_size=5))
def test_a_list_that_grows_in_place_is_never_one_that_was_given(additions):
    first, own = {"items": [0]}, {}
    tree = first
    for items in additions:
        tree = patch(tree, [DICT, {"items": appended(len(tree["items"]), items)}, [], None], own)
    assert pack(tree["items"]) == pack([0, *(item for items in additions for item in items)])
    assert first == {"items": [0]}
