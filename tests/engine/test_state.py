"""Schemas, reducers and channels."""

import operator
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, convert_to_messages
from pydantic import BaseModel, ValidationError

from perdure.channels import (
    AnyValue,
    BinaryOperatorAggregate,
    DeltaChannel,
    EphemeralValue,
    Topic,
    UntrackedValue,
)
from perdure.channels.transcript import TranscriptChannel
from perdure.errors import InvalidUpdateError
from perdure.graph import END, START, MessagesState, StateGraph, add_messages
from perdure.graph.message import REMOVE_ALL_MESSAGES
from perdure.graph.ui import delete_ui_message, push_ui_message, ui_message_reducer
from perdure.managed import IsLastStep, RemainingSteps
from perdure.types import Command, Overwrite, Send, interrupt
from tests.support.graphs import THREAD, Log, Slot, beside, chain, say


def test_parallel_writes_apply_by_node_name_and_then_by_send():
    builder = beside(Log, b=say("b"), a=say("a")).add_node("sent", lambda n: {"log": [n]})
    builder.add_conditional_edges(START, lambda _: [Send("sent", 2), Send("sent", 1)])
    assert builder.compile().invoke({}) == {"log": ["a", "b", 2, 1]}


def test_a_write_conflict_is_readable_and_an_edit_repairs_it(saver):
    graph = beside(Slot, a=lambda _: {"value": 1}, b=lambda _: {"value": 1}).compile(saver)
    with pytest.raises(InvalidUpdateError, match="'value'"):
        graph.invoke({}, THREAD)
    assert "InvalidUpdateError" in graph.get_state(THREAD).tasks[0].error
    graph.update_state(THREAD, {"value": 2}, as_node="a")
    assert graph.get_state(THREAD)[:2] == ({"value": 2}, ())


@pytest.mark.parametrize("write", [Overwrite(["new"]), {"__overwrite__": ["new"]}])
@pytest.mark.parametrize("first", [{}, {"log": ["old"]}])
def test_overwrite_beats_the_reducer_and_its_siblings(saver, write, first):
    graph = beside(Log, a=say("a"), b=lambda _: {"log": write}).compile(saver)
    assert graph.invoke(first, THREAD) == graph.get_state(THREAD).values == {"log": ["new"]}


def test_input_output_and_private_schemas_filter():
    class In(TypedDict):
        question: str

    class Out(TypedDict):
        answer: str

    class Private(TypedDict):
        note: str

    class Whole(In, Out):
        pass

    def answer(state: Private):
        return {"answer": repr(state)}

    builder = StateGraph(Whole, input_schema=In, output_schema=Out)
    builder.add_sequence([("think", lambda s: {"note": sorted(s)}), answer])
    graph = builder.set_entry_point("think").compile()
    assert graph.invoke({"question": "?", "answer": "x"}) == {"answer": "{'note': ['question']}"}


class Model(BaseModel):
    n: int = 1
    log: Annotated[list, operator.add, "a note"] = ["seed"]


@dataclass
class Record:
    n: int = 1
    log: Annotated[list, operator.add, "a note"] = field(default_factory=lambda: ["seed"])


@pytest.mark.parametrize("schema", [Model, Record])
def test_declared_defaults_seed_a_reducer_only_if_the_input_omits_it(schema):
    graph = chain(schema, a=lambda state: {"log": [state.n]}).compile()
    assert graph.invoke({}) == {"log": ["seed", 1]}
    assert graph.invoke({"log": ["given"], "n": 2}) == {"n": 2, "log": ["given", 2]}


def test_pydantic_state_is_validated_for_nodes():
    with pytest.raises(ValidationError):
        chain(Model, a=lambda _: None).compile().invoke({"n": "many"})


def test_a_reducer_is_found_under_qualifiers_and_optionals():
    class State(TypedDict):
        a: NotRequired[Annotated[list, operator.add]]
        b: Annotated[list, operator.add] | None

    write = {"a": [1], "b": [1]}
    assert chain(State, n=lambda _: write).compile().invoke(write) == {"a": [1, 1], "b": [1, 1]}


@pytest.mark.parametrize("siblings", [{}, {"b": lambda _: None}])
def test_a_reducer_that_edits_in_place_applies_once_under_a_router(saver, siblings):
    class State(TypedDict):
        log: Annotated[list, operator.iadd]

    builder = beside(State, a=say("a"), **siblings).add_conditional_edges("a", lambda _: END)
    graph = builder.compile(saver)
    assert graph.invoke({"log": [0]}, THREAD) == {"log": [0, "a"]}
    assert [s.values["log"] for s in graph.get_state_history(THREAD)] == [[0, "a"], [0], []]


def test_an_unknown_key_warns_once_and_suggests_the_nearest():
    graph = chain(Slot, a=lambda _: {"valeu": 1}).compile()
    with pytest.warns(UserWarning, match="Did you mean 'value'") as warned:
        graph.batch([{}, {}], {"max_concurrency": 1})
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:Node 'a' wrote")
def test_a_router_sees_keys_outside_the_state_even_after_it_has_failed(saver):
    runs, outcomes = [], iter([False, True])

    def route(state):
        return state["hint"] if next(outcomes) else 1 / 0

    builder = chain(Log, a=lambda _: runs.append(1) or {"hint": "b"}).add_node("b", say("b"))
    graph = builder.add_conditional_edges("a", route).compile(saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({}, THREAD)
    assert (graph.invoke(None, THREAD), runs) == ({"log": ["b"]}, [1])


def test_messages_are_replaced_and_removed_by_id():
    old = add_messages([], [HumanMessage("a", id="1"), ("ai", "b")])
    assert old[1].id and isinstance(old[1], AIMessage)
    edited = add_messages(old, [HumanMessage("c", id="1"), RemoveMessage(old[1].id), "d"])
    assert [m.content for m in edited] == ["c", "d"]
    assert [m.content for m in add_messages(old, [RemoveMessage(REMOVE_ALL_MESSAGES), "e"])] == [
        "e"
    ]
    with pytest.raises(ValueError, match="'nope'"):
        add_messages(old, RemoveMessage("nope"))


def test_a_message_keeps_its_id_across_a_pause(saver):
    nodes = {"a": lambda _: {"messages": [AIMessage("a")]}, "b": lambda _: interrupt("?")}
    graph = beside(MessagesState, **nodes).compile(saver)
    ids = [m.id for m in graph.invoke({"messages": ["hi"]}, THREAD)["messages"]]
    assert [m.id for m in graph.invoke(Command(resume=None), THREAD)["messages"]] == ids


def test_channels_keep_their_rules_across_a_pause(saver):
    class State(TypedDict):
        step: Annotated[list, Topic(str)]
        ever: Annotated[list, Topic(str, accumulate=True)]
        brief: Annotated[str, EphemeralValue]
        any: Annotated[str, AnyValue]
        live: Annotated[object, UntrackedValue]
        sum: Annotated[int, DeltaChannel(lambda total, writes: total + sum(writes))]
        chat: Annotated[list, TranscriptChannel]

    def write(_):
        return {"step": "x", "ever": "x", "any": "x", "sum": 2, "chat": HumanMessage("x", id="1")}

    seen = []
    builder = beside(State, a=write, b=write, c=lambda _: {"brief": "x", "live": object()})
    builder.add_sequence([("d", seen.append), ("e", seen.append)]).add_edge("a", "d")
    graph = builder.compile(saver, interrupt_before=["e"])
    graph.invoke({}, THREAD)
    graph.invoke(None, THREAD)
    lasting = {"ever": ["x", "x"], "sum": 4, "chat": [HumanMessage("x", id="1")]}
    assert seen[0].pop("live") is not None
    assert seen == [{**lasting, "step": ["x", "x"], "brief": "x", "any": "x"}, lasting]


def test_managed_values_count_down_to_the_limit():
    class State(Log):
        left: RemainingSteps
        last: IsLastStep

    def node(state):
        return Command(update={"log": [state["left"]]}, goto=() if state["last"] else "node")

    assert chain(State, node=node).compile().invoke({}, {"recursion_limit": 4}) == {
        "log": [3, 2, 1]
    }


def test_ui_messages_are_streamed_merged_and_removed():
    class State(TypedDict):
        ui: Annotated[list, ui_message_reducer]

    def node(_):
        push_ui_message("card", {"a": 1}, id="kept")
        push_ui_message("card", {"b": 2}, id="kept", merge=True)
        delete_ui_message(push_ui_message("spinner", {})["id"])

    graph = chain(State, node=node).compile()
    assert [one["props"] for one in graph.invoke({})["ui"]] == [{"a": 1, "b": 2}]
    assert len(list(graph.stream({}, stream_mode="custom"))) == 4


def test_two_channels_with_different_lambdas_keep_their_own_reducers():
    class State(TypedDict):
        total: Annotated[int, BinaryOperatorAggregate(int, lambda old, new: old + new)]
        most: Annotated[int, BinaryOperatorAggregate(int, lambda old, new: max(old, new))]
        last: Annotated[int, DeltaChannel(lambda old, new: new[-1], int)]
        least: Annotated[int, DeltaChannel(lambda old, new: min(old or 9, *new), int)]

    graph = chain(State, n=lambda state: dict.fromkeys(state, 7)).compile()
    result = graph.invoke(dict.fromkeys(State.__annotations__, 5))
    assert result == {"total": 12, "most": 7, "last": 7, "least": 5}


@pytest.mark.parametrize(
    "said", [{"role": "user", "content": "ann"}, ("user", "ann"), "ann", HumanMessage("ann")]
)
def test_a_message_in_a_delta_channel_can_be_replaced_by_its_id(saver, said):
    def by_id(old, writes):
        new = convert_to_messages([item for write in writes for item in write])
        return list({one.id or object(): one for one in [*old, *new]}.values())

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(by_id)]

    def redact(state):
        return {"messages": [state["messages"][0].model_copy(update={"content": "[hidden]"})]}

    result = chain(State, redact=redact).compile(saver).invoke({"messages": [said]}, THREAD)
    assert [message.content for message in result["messages"]] == ["[hidden]"]


def _top(old, new):
    old.update(new)
    return old


def _deep(old, new):
    for key, job in new.items():
        old.setdefault(key, {"runs": 0})["runs"] += job["runs"]
    return old


@pytest.mark.parametrize("reducer", [lambda old, new: {**old, **new}, _top, _deep])
def test_a_router_after_each_send_sees_its_own_write_alone(reducer):
    class State(TypedDict):
        jobs: Annotated[dict, reducer]

    seen, builder = [], StateGraph(State).add_node("work", lambda n: {"jobs": {n: {"runs": 1}}})
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in state["jobs"]])
    builder.add_conditional_edges(
        "work", lambda state: seen.append(sum(job["runs"] for job in state["jobs"].values())) or []
    )
    result = builder.compile().invoke({"jobs": {n: {"runs": 0} for n in range(50)}})
    assert seen == [1] * 50 and result["jobs"] == {n: {"runs": 1} for n in range(50)}
