"""What is stored is never reachable through an object that someone else holds."""

import threading
from collections import deque
from dataclasses import dataclass
from datetime import date
from io import StringIO
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic import BaseModel, PrivateAttr

from perdure.cache.memory import InMemoryCache
from perdure.channels import UntrackedValue
from perdure.checkpoint import register
from perdure.checkpoint.memory import InMemorySaver
from perdure.config import get_stream_writer
from perdure.graph import END, MessagesState
from perdure.store.memory import InMemoryStore
from perdure.types import Command, interrupt
from tests.storage.kit import encoded
from tests.storage.samples import GROUPS, described
from tests.support.graphs import THREAD, Slot, chain

MODES = ["values", "updates", "messages", "custom", "checkpoints", "tasks", "debug"]


@dataclass
class Card:
    numbers: Any


class Note(BaseModel):
    lines: list = []
    _drafts: list = PrivateAttr(default_factory=list)


def thread(name):
    return {"configurable": {"thread_id": name}}


def idle(_):
    return None


def chat(length):
    """Messages with every kind of part that can be edited."""
    call = {"name": "pay", "args": {"cards": [{"number": "1234"}]}, "id": "call"}
    kinds = [
        lambda id: HumanMessage([{"type": "text", "text": "card 1234"}], id=id, name=id),
        lambda id: AIMessage("", tool_calls=[call], id=id, due=(date(2031, 1, 1), 2)),
        lambda id: ToolMessage("paid", tool_call_id="call", artifact=Note(lines=[1]), id=id),
        lambda id: ToolMessage("", tool_call_id="call", artifact=Card((deque([1]), {2})), id=id),
    ]
    return [kinds[n % 4](str(n)).model_copy(deep=True) for n in range(length)]


def editable(value):
    """Every list, dict, set and deque in `value`, and the attributes of every object."""
    found = [value]
    for part in found:
        if isinstance(part, dict):
            found += part.values()
        elif isinstance(part, list | tuple | set | deque):
            found += part
        elif isinstance(part, BaseModel):
            found += vars(part), part.model_fields_set, part.model_extra, part.__pydantic_private__
        elif isinstance(part, Card):
            found.append(vars(part))
    return [part for part in found if isinstance(part, dict | list | set | deque)]


def spoil(value):
    for part in editable(value):
        part.clear()


def stored(graph, config=THREAD):
    return encoded(graph.get_state(config).values)


def test_an_edit_in_one_long_chat_does_not_reach_another(saver):
    template = SystemMessage("Dear {name}", id="greeting")

    def reply(state):
        said = state["messages"][-1].content
        if said.startswith("I am "):
            greeting = next(one for one in state["messages"] if one.id == "greeting")
            greeting.content = greeting.content.replace("{name}", said[5:])
        return {"messages": [template]} if said == "greet" else None

    graph = chain(MessagesState, reply=reply).compile(saver)
    for name in ("Ann", "Bob"):
        for messages in (["hello"] * 40, ["greet"], [f"I am {name}"]):
            graph.invoke({"messages": messages}, thread(name))
    for name in ("Ann", "Bob"):
        assert graph.get_state(thread(name)).values["messages"][41].content == f"Dear {name}"


@pytest.mark.parametrize("routed", [False, True])
def test_an_edit_of_the_state_does_not_reach_the_constant_that_it_came_from(routed, durability):
    blank = {"names": [Card([])]}

    def sign(state, config):
        state["value"]["names"][0].numbers.append(config["configurable"]["thread_id"])

    builder = chain(Slot, start=lambda _: {"value": blank}, sign=sign)
    if routed:
        builder.add_conditional_edges("start", lambda _: END)
    graph = builder.compile(InMemorySaver())
    for name in ("Ann", "Bob"):
        graph.invoke({}, thread(name), durability=durability)
        assert graph.get_state(thread(name)).values == {"value": {"names": [Card([name])]}}


@pytest.mark.parametrize("length", [4, 40])
def test_an_edit_of_what_earlier_calls_gave_is_not_stored_by_the_next_turn(saver, length):
    graph = chain(MessagesState, a=idle, b=idle).compile(saver)
    held = [graph.invoke({"messages": chat(length)}, THREAD)]
    for _ in range(3):
        held += graph.get_state(THREAD), *graph.get_state_history(THREAD), saver.get_tuple(THREAD)
        for _ in graph.stream({"messages": []}, THREAD):
            spoil(held)
        assert stored(graph) == encoded({"messages": chat(length)})
        held = [graph.invoke({"messages": []}, THREAD)]
        assert encoded(held[0]) == stored(graph)


def test_no_two_results_of_a_long_chat_or_its_forks_share_anything():
    saver = InMemorySaver()
    graph = chain(MessagesState, a=idle).compile(saver)
    results = [graph.invoke({"messages": chat(40)}, THREAD)]
    first = graph.get_state(THREAD).config
    saver.copy_thread("t", "copy")
    for config in (THREAD, THREAD, first, THREAD, thread("copy"), thread("copy")):
        results.append(graph.invoke({"messages": []}, config))
    assert set(map(encoded, results)) == {encoded({"messages": chat(40)})}
    parts = editable(results)
    assert len(set(map(id, parts))) == len(parts)


def test_a_nodes_edit_of_any_part_of_a_long_chat_is_stored():
    def edit(state, config):
        if (at := config["configurable"].get("part")) is not None:
            part = editable(state["messages"][:4])[at]
            if isinstance(part, set):
                part.clear()
            elif isinstance(part, dict):
                part["id" if "id" in part else "new"] = "edited"
            else:
                part.append("edited")

    graph = chain(MessagesState, edit=edit).compile(InMemorySaver())
    for at in range(1, len(editable(chat(4)))):
        graph.invoke({"messages": chat(32)}, thread(at))
        result = graph.invoke({"messages": []}, {"configurable": {"thread_id": at, "part": at}})
        assert stored(graph, thread(at)) == encoded(result) != encoded({"messages": chat(32)})


def talking():
    def show(state):
        get_stream_writer()(state["messages"])
        return {"messages": state["messages"][:1]}

    inner = chain(MessagesState, show=show, idle=idle).compile(checkpointer=False)
    builder = chain(MessagesState, reply=lambda _: {"messages": chat(8)[4:]}, inner=inner, end=idle)
    return builder.compile(InMemorySaver())


@pytest.mark.parametrize("mode", MODES)
def test_an_edit_of_a_chunk_or_of_the_input_is_not_stored(mode, durability):
    graph, given = talking(), {"messages": chat(4)}
    for chunk in graph.stream(
        given, THREAD, stream_mode=mode, subgraphs=True, durability=durability
    ):
        spoil([chunk, given])
    assert stored(graph) == encoded({"messages": chat(8)})


@pytest.mark.anyio
async def test_an_edit_of_a_chunk_of_an_async_stream_is_not_stored():
    graph, given = talking(), {"messages": chat(4)}
    async for chunk in graph.astream(given, THREAD, stream_mode=MODES, subgraphs=True):
        spoil([chunk, given])
    assert stored(graph) == encoded({"messages": chat(8)})


def test_an_edit_of_a_commands_update_is_not_stored():
    graph = chain(Slot, ask=lambda _: interrupt("?"), a=idle, b=idle).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    update = {"value": [Card([1])]}
    for _ in graph.stream(Command(resume={}, update=update), THREAD):
        spoil(update)
    assert graph.get_state(THREAD).values == {"value": [Card([1])]}


def test_an_edit_of_a_subgraphs_result_is_not_stored_as_the_subgraphs(durability):
    inner = chain(Slot, price=lambda _: {"value": [100]}).compile()

    def pay(_):
        amounts = inner.invoke({})["value"]
        amounts.append(20)
        interrupt("?")
        return {"value": amounts}

    graph = chain(Slot, pay=pay).compile(InMemorySaver())
    graph.invoke({}, THREAD, durability=durability)
    assert graph.invoke(Command(resume=1), THREAD, durability=durability) == {"value": [100, 20]}


@pytest.mark.parametrize("group", GROUPS)
def test_a_copy_is_the_value_that_was_written(group):
    graph = chain(Slot, write=lambda _: {"value": GROUPS[group]}).compile(InMemorySaver())
    assert described(graph.invoke({}, THREAD)["value"]) == described(GROUPS[group])


def test_a_copy_keeps_what_an_encode_leaves_out():
    class Draft(StringIO):
        pass

    def greet(_):
        (draft := Draft()).write("Dear ")
        return {"value": draft}

    register(Draft, encode=Draft.getvalue, decode=Draft)
    builder = chain(Slot, greet=greet, name=lambda state: state["value"].write("Ann") and None)
    assert builder.compile(InMemorySaver()).invoke({}, THREAD)["value"].getvalue() == "Dear Ann"


def test_an_untracked_value_stays_itself():
    class State(TypedDict):
        given: Annotated[list, UntrackedValue]
        made: Annotated[list, UntrackedValue]

    given, made = [], []
    graph = chain(State, make=lambda _: {"made": made}).compile(InMemorySaver())
    result = graph.invoke({"given": given}, THREAD)
    assert result["given"] is given and result["made"] is made


def test_a_store_in_memory_shares_only_live_resources():
    store, lock = InMemoryStore(), threading.Lock()
    store.put(("a",), "chat", given := {"messages": chat(4), "lock": lock})
    spoil([given, store.get(("a",), "chat").value, store.search(("a",))[0].value])
    assert store.get(("a",), "chat").value == {"messages": chat(4), "lock": lock}


def test_a_cache_in_memory_shares_nothing():
    cache, key = InMemoryCache(), (("a",), "chat")
    cache.set({key: (given := chat(4), None)})
    spoil([given, cache.get([key])])
    assert cache.get([key]) == {key: chat(4)}
