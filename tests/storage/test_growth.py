"""Bytes written follow the change. The data is random, so that compression cannot hide a copy."""

import random
from typing import Any, TypedDict
from zlib import crc32

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from perdure._storage.zstd_dictionary import PHRASES
from perdure.checkpoint import connect
from perdure.graph import END, MessagesState
from perdure.types import Command, Send, interrupt
from tests.storage.kit import encoded, load, sql, stored_bytes
from tests.storage.samples import Box
from tests.support.graphs import THREAD, Slot, chain

STEPS, PIECE, BIG = 30, 1000, 100_000
ROW = 300  # what a checkpoint may cost besides its change
noise = random.Random(0).randbytes


def text():
    return noise(PIECE).hex()


def pieces():
    return [noise(PIECE) for _ in range(BIG // PIECE)]


def in_place(value):
    value["log"].append(noise(PIECE))
    return value


CHANGES = {
    "append": (pieces, lambda v: [*v, noise(PIECE)]),
    "prepend": (pieces, lambda v: [noise(PIECE), *v]),
    "replace last": (pieces, lambda v: [*v[:-1], noise(PIECE)]),
    "replace middle": (pieces, lambda v: [*v[:49], noise(PIECE), *v[50:]]),
    "sliding window": (pieces, lambda v: [*v[1:], noise(PIECE)]),
    "window of numbers": (lambda: list(noise(5000)), lambda v: [*v[50:], *noise(50)]),
    "window behind a head": (pieces, lambda v: [v[0], *v[2:], noise(PIECE)]),
    "rotate": (pieces, lambda v: [*v[7:], *v[:7]]),
    "tuple": (lambda: tuple(pieces()), lambda v: (*v, noise(PIECE))),
    "set": (lambda: set(pieces()), lambda v: v | {noise(PIECE)}),
    "dict": (lambda: {p[:4].hex(): p for p in pieces()}, lambda v: v | {str(len(v)): text()}),
    "int keys": (lambda: dict(enumerate(pieces())), lambda v: v | {len(v): noise(PIECE)}),
    "string": (lambda: noise(BIG).hex(), lambda v: v + text()),
    "string's middle": (lambda: noise(BIG).hex(), lambda v: v[:999] + text() + v[999:]),
    "last message": (
        lambda: [AIMessage(noise(BIG).hex())],
        lambda v: [AIMessage(v[0].content + text())],
    ),
    "field": (lambda: Box(pieces()), lambda v: Box([*v.item, noise(PIECE)])),
    "in place": (lambda: {"log": pieces()}, in_place),
    "constant": (lambda: noise(BIG), lambda v: v),
}


class Counted(TypedDict):
    value: Any
    n: int


def written(path, builder, start):
    """Bytes stored by STEPS rounds of `builder`, beyond those of a state that holds `start`."""
    config = {**THREAD, "recursion_limit": 10 * STEPS}
    with connect(path) as saver:
        graph = builder.compile(saver)
        chain(Counted, idle=lambda _: None).compile(saver).invoke({"value": start}, config)
        before = stored_bytes(path)
        result = graph.invoke({"n": 0}, config)
    assert result["n"] == STEPS
    assert encoded(load(path)) == encoded(result["value"])
    return stored_bytes(path) - before


def looping(**nodes):
    builder = chain(Counted, **nodes, count=lambda state: {"n": state["n"] + 1})
    return builder.add_conditional_edges(
        "count", lambda state: END if state["n"] == STEPS else next(iter(nodes))
    )


@pytest.mark.parametrize("case", CHANGES)
def test_bytes_follow_the_change(tmp_path, case):
    start, change = CHANGES[case]
    builder = looping(change=lambda state: {"value": change(state["value"])})
    # A single further copy of the state would be over the bound.
    assert written(tmp_path / "t.db", builder, start()) < STEPS * (1.5 * PIECE + 2 * ROW) < BIG


def test_first_input_is_stored_once(tmp_path):
    with connect(tmp_path / "t.db") as saver:
        chain(Slot, echo=lambda state: state).compile(saver).invoke({"value": noise(BIG)}, THREAD)
    assert BIG < stored_bytes(tmp_path / "t.db") < 1.05 * BIG


@pytest.mark.parametrize("size", [2000, BIG, 20 * BIG])
def test_result_is_stored_once(tmp_path, size):
    with connect(tmp_path / "t.db") as saver:
        chain(Slot, make=lambda _: {"value": noise(size)}).compile(saver).invoke({}, THREAD)
    assert size < stored_bytes(tmp_path / "t.db") < 1.05 * size + 3 * ROW


@pytest.mark.parametrize("depth", [1, 2])
def test_state_passed_to_subgraphs_is_not_stored_again(tmp_path, depth):
    inner = chain(Slot, echo=lambda state: state).compile()
    if depth == 2:
        inner = chain(Slot, deeper=inner).compile()
    assert written(tmp_path / "t.db", looping(inner=inner), noise(10 * BIG)) < BIG


@pytest.mark.parametrize(
    "start, pick",
    [
        (pieces, lambda value: value),
        (lambda: {"a": noise(BIG), "b": {"c": pieces()}}, lambda value: value["b"]["c"]),
        (lambda: Box(noise(BIG)), lambda value: value.item),
    ],
    ids=["whole", "entry", "field"],
)
def test_state_passed_to_sends_is_not_stored_again(tmp_path, start, pick):
    def fan(state):
        return Command(goto=[Send("work", {"part": pick(state["value"]), "n": n}) for n in (1, 2)])

    builder = looping(fan=fan).add_node("work", lambda _: None)
    assert written(tmp_path / "t.db", builder, start()) < BIG / 2


def test_paused_subgraph_and_sends_read_the_state_that_they_refer_to(tmp_path):
    value = {"docs": pieces()}
    inner = chain(Slot, ask=lambda state: {"value": [interrupt("?"), state["value"]]}).compile()
    builder = chain(Slot, fan=lambda s: Command(goto=Send("inner", {"value": s["value"]["docs"]})))
    builder.add_node("inner", inner)
    for given in ({"value": value}, Command(resume="yes")):
        with connect(tmp_path / "t.db") as saver:
            result = builder.compile(saver).invoke(given, THREAD)
    assert result == {"value": ["yes", value["docs"]]}
    assert stored_bytes(tmp_path / "t.db") < 1.1 * BIG


@pytest.mark.parametrize("resend", [False, True], ids=["new message", "whole history"])
def test_conversation_costs_about_its_text(tmp_path, resend):
    builder = chain(MessagesState, reply=lambda _: {"messages": [AIMessage(text())]})
    messages = []
    with connect(tmp_path / "t.db") as saver:
        graph = builder.compile(saver)
        for _ in range(STEPS):
            given = [*(messages if resend else ()), HumanMessage(text())]
            messages = graph.invoke({"messages": given}, THREAD)["messages"]
    assert stored_bytes(tmp_path / "t.db") < 3 * (2 * STEPS * PIECE)


def test_reading_the_newest_state_takes_a_bounded_number_of_rows(tmp_path):
    builder = chain(Counted, count=lambda state: {"n": state["n"] + 1})
    builder.add_conditional_edges("count", lambda state: END if state["n"] == 600 else "count")
    with connect(tmp_path / "t.db") as saver:
        builder.compile(saver).invoke(
            {"n": 0}, {**THREAD, "recursion_limit": 999}, durability="async"
        )
    chains = sql(tmp_path / "t.db", "SELECT count(*) FROM perdure_checkpoints GROUP BY base")
    assert 50 < max(chains)[0] < 200


def test_the_preset_dictionary_is_the_one_that_stored_records_refer_to():
    assert [crc32(PHRASES[-size:]) for size in (1467, 3038)] == [865729282, 2730296311]
