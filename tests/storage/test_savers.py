"""LangGraph's saver interface: on our savers, and on anyone else's."""

import operator
import pickle
from itertools import islice
from typing import Annotated, TypedDict

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver as PeerMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver as PeerSqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as PeerAsyncSqliteSaver

from perdure.checkpoint import connect, register
from perdure.checkpoint.memory import InMemorySaver
from perdure.checkpoint.serde.encrypted import EncryptedSerializer
from perdure.checkpoint.serde.jsonplus import JsonPlusSerializer
from perdure.durable import Budget, effect
from perdure.errors import StorageError, ThreadBusyError
from perdure.func import task
from perdure.graph import START, MessagesState
from perdure.types import Command, Send, interrupt
from tests.support.graphs import THREAD, Log, Slot, beside, chain, say


class Auditing(InMemorySaver):
    def __init__(self):
        super().__init__()
        self.steps = []

    def put(self, config, checkpoint, metadata, new_versions):
        self.steps.append(metadata["step"])
        return super().put(config, checkpoint, metadata, new_versions)


@pytest.fixture(params=["subclass", "peer memory", "peer sqlite"])
def other(request):
    if request.param == "peer sqlite":
        with PeerSqliteSaver.from_conn_string(":memory:") as opened:
            yield opened
    else:
        yield Auditing() if request.param == "subclass" else PeerMemorySaver()


def busy_graph(ran):
    """Pauses with a finished sibling, task and effect, a half-filled join and an open subgraph."""
    note = task(lambda what: effect(ran.append, name="note")(what), name="note")

    def ask(_):
        note("task").result()
        return {"log": [interrupt("?")]}

    builder = chain(Log, early=say("early"))
    builder.add_node("inner", chain(Log, one=lambda _: ran.append("one"), ask=ask).compile())
    builder.add_node("sent", lambda what: ran.append(what)).add_node("end", say("end"))
    builder.add_conditional_edges("early", lambda _: [Send("inner", {}), Send("sent", "sent")])
    return builder.add_edge(["early", "inner"], "end")


DONE = {"log": ["early", "yes", "end"]}


def test_another_saver_pauses_resumes_and_keeps_the_same_history(other, durability):
    histories = []
    for saver in (other, InMemorySaver()):
        ran = []
        graph = busy_graph(ran).compile(saver)
        graph.invoke({}, THREAD, durability=durability)
        assert graph.invoke(Command(resume="yes"), THREAD, durability=durability) == DONE
        assert sorted(ran) == ["one", "sent", "task"]
        histories.append([(s.values, s.next, s.metadata) for s in graph.get_state_history(THREAD)])
    assert histories[0] == histories[1]


@pytest.mark.anyio
async def test_an_async_saver_serves_sync_code_under_an_async_run():
    ran = []
    async with PeerAsyncSqliteSaver.from_conn_string(":memory:") as saver:
        graph = busy_graph(ran).compile(saver)
        await graph.ainvoke({}, THREAD)
        assert await graph.ainvoke(Command(resume="yes"), THREAD) == DONE
    assert len(ran) == 3


@pytest.mark.anyio
async def test_an_overridden_put_sees_every_checkpoint_of_an_async_run():
    saver = Auditing()
    await chain(Log, a=say("a")).compile(saver).ainvoke({}, THREAD)
    assert saver.steps == [-1, 0, 1]


def test_another_saver_is_handed_values_as_they_were(other):
    class State(TypedDict):
        log: Annotated[list, operator.iadd]

    graph = chain(State, a=say("a")).compile(other)
    graph.invoke({"log": [0]}, THREAD)
    assert [s.values["log"] for s in graph.get_state_history(THREAD)] == [[0, "a"], [0], []]


def test_another_saver_keeps_one_run_per_thread_its_owner_and_its_budget(other):
    def node(_):
        with pytest.raises(ThreadBusyError):
            graph.invoke({}, THREAD)
        return {"log": [1]}

    graph = chain(Log, node=node).add_edge("node", "node").compile(other, budget=Budget(steps=2))
    graph.invoke({}, THREAD, user_id="alice")
    with pytest.raises(PermissionError):
        graph.invoke(None, THREAD, user_id="bob")
    assert graph.invoke(None, THREAD)["log"] == [1, 1]
    with pytest.raises(NotImplementedError, match="no place for signals"):
        graph.signal(THREAD, "go")


def test_a_paused_thread_moves_between_savers_through_their_methods(saver):
    ran, source = [], InMemorySaver()
    busy_graph(ran).compile(source).invoke({}, THREAD)
    for found in reversed(list(source.list(THREAD))):
        root = {"configurable": {**found.config["configurable"], "checkpoint_id": None}}
        at = saver.put(found.parent_config or root, found.checkpoint, found.metadata, {})
        for task_id in {write[0] for write in found.pending_writes}:
            saver.put_writes(at, [w[1:] for w in found.pending_writes if w[0] == task_id], task_id)
    assert busy_graph(ran).compile(saver).invoke(Command(resume="yes"), THREAD) == DONE
    assert len(ran) == 3


def test_a_tuple_shows_real_objects_and_pending_writes(saver):
    nodes = {"a": lambda _: {"messages": []}, "b": lambda _: interrupt("?")}
    graph = beside(MessagesState, **nodes).compile(saver)
    (asked,) = graph.invoke({"messages": [HumanMessage("hi", id="1")]}, THREAD)["__interrupt__"]
    found = saver.get_tuple(THREAD)
    assert found.checkpoint["channel_values"]["messages"] == [HumanMessage("hi", id="1")]
    assert ("__interrupt__", [asked]) in [write[1:] for write in found.pending_writes]
    (first,) = saver.list(THREAD, filter={"source": "input"})
    assert first.checkpoint["channel_values"][START] == {"messages": [HumanMessage("hi", id="1")]}


@pytest.mark.anyio
async def test_a_listing_decodes_only_the_states_that_it_returns(saver):
    class Counted:
        pass

    decoded = []
    register(Counted, encode=lambda _: None, decode=lambda _: decoded.append(1) or Counted())
    graph = chain(Slot, a=lambda _: None).compile(saver)
    graph.invoke({"value": Counted()}, THREAD)
    for _ in range(3):
        graph.invoke({}, THREAD)
    newest = saver.get_tuple(THREAD).config
    for options, steps in [
        ({"filter": {"step": 4}}, [4]),
        ({"filter": {"source": "input"}, "limit": 2}, [8, 5]),
        ({"before": newest, "limit": 2}, [9, 8]),
        ({"limit": 0}, []),
    ]:
        decoded.clear()
        assert [one.metadata["step"] for one in saver.list(THREAD, **options)] == steps
        assert [one.metadata["step"] async for one in saver.alist(None, **options)] == steps
        assert len(decoded) == 2 * len(steps)


def test_a_thread_is_deleted_whole_but_not_under_its_run(saver):
    def node(_):
        with pytest.raises(ThreadBusyError):
            saver.delete_thread("t")

    graph = chain(Log, inner=chain(Log, node=node).compile()).compile(saver)
    graph.invoke({}, THREAD)
    saver.delete_thread("t")
    assert list(saver.list(None)) == []


class Opaque:
    def __reduce__(self):
        return Opaque, ()


class Pickling:
    def dumps_typed(self, obj):
        return "pickle", pickle.dumps(obj)

    def loads_typed(self, data):
        return pickle.loads(data[1])


def test_a_custom_serializer_stores_what_the_codec_cannot():
    graph = chain(Slot, a=lambda _: {"value": [Opaque()]}).compile(InMemorySaver(serde=Pickling()))
    graph.invoke({}, THREAD)
    assert isinstance(graph.get_state(THREAD).values["value"][0], Opaque)


class Reversing:
    def encrypt(self, plaintext):
        return "reverse", plaintext[::-1]

    def decrypt(self, ciphername, ciphertext):
        return ciphertext[::-1]


def test_an_encrypted_serializer_hides_the_state_and_is_needed_to_read_it(tmp_path):
    path, builder = tmp_path / "t.db", chain(Log, a=say("swordfish"))
    with connect(path, serde=EncryptedSerializer(Reversing())) as saver:
        builder.compile(saver).invoke({}, THREAD)
        assert builder.compile(saver).get_state(THREAD).values == {"log": ["swordfish"]}
    assert b"swordfish" not in path.read_bytes()
    with connect(path) as saver, pytest.raises(StorageError, match="serde"):
        builder.compile(saver).get_state(THREAD)


def test_a_saver_that_lists_more_than_it_is_asked_for_gives_the_same_history(monkeypatch):
    class Careless(PeerMemorySaver):
        def list(self, config, *, before=None, limit=None):
            every = super().list({"configurable": {"thread_id": "t"}})
            return sorted(every, key=lambda one: one.checkpoint["id"], reverse=True)[:limit]

    monkeypatch.setattr("perdure._drive.snapshots._PAGE", 2)
    graph = chain(Log, a=say("a"), b=chain(Log, c=say("c")).compile()).compile(Careless())
    graph.invoke({"log": []}, THREAD)
    history = islice(graph.get_state_history(THREAD), 9)
    assert [shot.next for shot in history] == [(), ("b",), ("a",), ("__start__",)]


@pytest.mark.parametrize("value", [AIMessage("hi", id="1"), Document("A page.")])
def test_a_subclass_of_the_serializer_finds_what_langgraphs_would(value):
    class Own(JsonPlusSerializer): ...

    kind, data = Own().dumps_typed(value)
    assert (kind, Own().loads_typed((kind, data))) == ("msgpack", value)
    assert Own()._reviver(value.to_json()) == value
