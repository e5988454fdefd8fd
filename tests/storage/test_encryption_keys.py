"""Nothing that has a key within reach, or should have one, writes in the clear."""

import json
import sqlite3
from contextlib import closing

import pytest

from perdure.agents import Agent, Memory, Workflow
from perdure.cache.sqlite import SqliteCache
from perdure.checkpoint import connect
from perdure.checkpoint.postgres import PostgresSaver
from perdure.checkpoint.serde.jsonplus import JsonPlusSerializer
from perdure.checkpoint.sqlite import SqliteSaver
from perdure.durable import Encryption
from perdure.errors import StorageError
from perdure.graph import END, START, StateGraph
from perdure.store.sqlite import SqliteStore
from perdure.testing import ScriptedModel
from perdure.types import CachePolicy
from tests.storage.test_encryption import NEW, OLD, store_at
from tests.support.backends import url  # noqa: F401
from tests.support.graphs import THREAD, Log, chain, say

VARIABLE, TEXT, CACHED = "PERDURE_ENCRYPTION_KEY", "pin-55503", ((), "k")
OTHER = {"configurable": {"thread_id": "other"}}


def bodies(where):
    with connect(where) as saver:
        kept = {"perdure_checkpoints", "perdure_items", "perdure_cache"} & saver._database.tables()
        return [b for t in kept for (b,) in saver._database.query(f"SELECT body FROM {t}")]


def is_all_encrypted(where):
    with connect(where, serde=Encryption(NEW)) as saver:
        return bool(bodies(where)) and saver.reencrypt().records == 0


def by_saver(saver):
    with saver:
        chain(Log, a=say(TEXT)).compile(saver).invoke({}, THREAD)


def by_agent(where):
    with Agent(model=ScriptedModel(["Noted."]), db=where, memory=True) as agent:
        agent.run_sync(TEXT, session_id="t")
        agent.memory.remember("ann", "has", TEXT, user_id="ann")


def by_workflow(where):
    with Workflow("w", db=where) as workflow:
        workflow.add_node("a", lambda state: {"text": TEXT})
        workflow.add_edge(START, "a").add_edge("a", END)
        workflow.run_sync({}, session_id="t")


def by_memory(where):
    with Memory(where) as memory:
        memory.remember("ann", "has", TEXT, user_id="ann")


def by_store(where):
    with store_at(where) as store:
        store.put(("n",), "k", {"text": TEXT})


def by_cache(where):
    with closing(SqliteCache(path=where)) as cache:
        cache.set({CACHED: (TEXT, None)})


WRITERS = {
    "connect": lambda where: by_saver(connect(where)),
    "class": lambda where: by_saver((PostgresSaver if "://" in where else SqliteSaver)(where)),
    "default serde": lambda where: by_saver(connect(where, serde=JsonPlusSerializer())),
    "agent": by_agent,
    "workflow": by_workflow,
    "memory": by_memory,
    "store": by_store,
    "cache": by_cache,
    "connection": lambda where: by_saver(SqliteSaver(sqlite3.connect(where))),
}


@pytest.fixture(params=WRITERS)
def write(request, url):  # noqa: F811
    if "://" in url and request.param in ("cache", "connection"):
        pytest.skip("only on SQLite")
    return WRITERS[request.param]


def test_the_key_in_the_environment_is_used(url, write, monkeypatch):  # noqa: F811
    monkeypatch.setenv(VARIABLE, NEW)
    write(url)
    monkeypatch.delenv(VARIABLE)
    assert is_all_encrypted(url)


def test_without_a_key_nothing_is_added_to_an_encrypted_database(url, write):  # noqa: F811
    with connect(url, serde=Encryption(NEW)) as saver:
        chain(Log, a=say("a")).compile(saver).invoke({}, OTHER)
    before = bodies(url)
    with pytest.raises(StorageError, match="would be stored in the clear"):
        write(url)
    with connect(url) as keyless:
        with pytest.raises(StorageError, match="would be stored in the clear"):
            chain(Log, a=say("a")).compile(keyless).signal(THREAD, "s", TEXT)
        assert bodies(url) == before
        keyless.delete_thread("other")
        assert bodies(url) == []


def test_clear_data_opens_once_a_key_is_set(url, monkeypatch):  # noqa: F811
    by_saver(connect(url))
    by_store(url)
    by_memory(url)
    monkeypatch.setenv(VARIABLE, NEW)
    with connect(url) as saver, store_at(url) as store, Memory(url) as memory:
        assert chain(Log, a=say("more")).compile(saver).invoke({}, THREAD)["log"] == [TEXT, "more"]
        assert store.get(("n",), "k").value == {"text": TEXT}
        assert memory.recall_facts("has", user_id="ann")[0].object == TEXT


@pytest.mark.parametrize("key", ["", "hunter2"])
def test_a_bad_key_in_the_environment_is_refused(tmp_path, monkeypatch, key):
    monkeypatch.setenv(VARIABLE, key)
    with pytest.raises(ValueError, match=VARIABLE):
        by_memory(tmp_path / "t.db")
    assert not list(tmp_path.iterdir())


def test_a_serializer_of_the_users_is_kept_inside_the_encryption(tmp_path, monkeypatch):
    class Own:
        def dumps_typed(self, value):
            return "json+hex", json.dumps(value.hex()).encode()

        def loads_typed(self, typed):
            assert typed[0] == "json+hex"
            return bytes.fromhex(json.loads(typed[1]))

    by_saver(connect(tmp_path / "t.db", serde=Own()))
    monkeypatch.setenv(VARIABLE, NEW)
    with connect(tmp_path / "t.db", serde=Own()) as saver:
        graph = chain(Log, a=say("later")).compile(saver)
        graph.invoke({}, THREAD)
        assert graph.get_state(THREAD).values == {"log": [TEXT, "later"]}
    assert b"later".hex().encode() not in b"".join(bodies(tmp_path / "t.db"))


def test_a_store_takes_the_key_of_an_open_saver_of_its_database(url):  # noqa: F811
    with store_at(url) as store, connect(url, serde=Encryption(NEW)):
        store.put(("n",), "k", {"text": TEXT})
    assert is_all_encrypted(url)
    with connect(url, serde=Encryption(NEW)), store_at(url) as store:
        assert store.get(("n",), "k").value == {"text": TEXT}


@pytest.mark.parametrize("given", ["compiled", "assigned", "subgraph"])
def test_a_graphs_store_and_cache_take_its_savers_key(tmp_path, given):
    def note(_, store):
        store.put(("n",), "k", {"text": TEXT})
        return {"log": [TEXT]}

    apart = tmp_path / "apart.db"
    builder = StateGraph(Log).add_node(note, cache_policy=CachePolicy()).add_edge(START, "note")
    with (
        connect(tmp_path / "t.db", serde=Encryption(NEW)) as saver,
        SqliteStore(apart) as store,
        closing(SqliteCache(path=apart)) as cache,
    ):
        graph = builder.compile(saver if given == "compiled" else None, store=store, cache=cache)
        if given == "compiled":
            store.put(("n",), "before any run", {"text": TEXT})
        elif given == "assigned":
            graph.checkpointer = saver
        else:
            graph = chain(Log, sub=graph).compile(saver)
        graph.invoke({}, THREAD)
        assert store.get(("n",), "k").value == {"text": TEXT}
    assert len(bodies(apart)) >= 2 and is_all_encrypted(apart)


def test_a_store_between_savers_with_different_keys_needs_its_own(tmp_path):
    builder = chain(Log, a=say("a"))
    with (
        connect(tmp_path / "a.db", serde=Encryption(OLD)) as old,
        connect(tmp_path / "b.db", serde=Encryption(NEW, OLD)) as rotated,
        connect(tmp_path / "a.db", serde=Encryption(Encryption.new_key())) as stranger,
        SqliteStore(tmp_path / "s.db") as store,
        SqliteStore(tmp_path / "a.db") as between,
    ):
        builder.compile(old, store=store)
        builder.compile(rotated, store=store)
        with pytest.raises(ValueError, match="different keys"):
            builder.compile(stranger, store=store)
        with pytest.raises(ValueError, match="different keys"):
            between.put(("n",), "k", {})


def test_reencrypting_leaves_no_clear_byte_in_the_file(tmp_path):
    path = str(tmp_path / "t.db")
    for write in (WRITERS["connect"], by_store, by_cache):
        write(path)
    with connect(path, serde=Encryption(NEW)) as saver:
        assert saver.reencrypt().complete
        assert TEXT.encode() not in b"".join(file.read_bytes() for file in tmp_path.iterdir())
