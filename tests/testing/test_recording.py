"""What a recorded run stores, and where that goes."""

import json
import random
import re
from pathlib import Path

import pytest
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import SystemMessage
from langchain_core.tools import tool

from perdure.agents import Agent, Memory
from perdure.checkpoint import connect
from perdure.compat.importer import export_thread, import_archive
from perdure.durable import Budget, Encryption, Retention
from perdure.graph import MessagesState
from perdure.store.memory import InMemoryStore
from perdure.testing import ScriptedModel, replay
from perdure.threads import Threads
from tests.agents.provider_mock import Provider
from tests.agents.scripts import add, call
from tests.storage.kit import on_disk
from tests.support.graphs import THREAD, Log, chain

ANN = {"session_id": "t", "user_id": "ann"}


def calls_of(graph, kind="model"):
    saver = getattr(graph, "graph", graph).checkpointer
    return [one for one in Threads(saver).calls("t") if one["kind"] == kind]


def texts(call):
    return [message["content"] for message in call["messages"]]


def test_an_agent_records_what_its_model_was_sent_and_said(saver):
    model, prices = ScriptedModel([call("add", a=1, b=2), "Three."]), {"scripted": (1, 2)}
    agent = Agent("Add.", model=model, tools=[add], db=saver, budget=Budget(prices=prices))
    result = agent.run_sync("1 + 2?", **ANN)
    first, second = calls_of(agent)
    assert texts(second) == ["Add.", "1 + 2?", "", "3"] and second["reply"]["content"] == "Three."
    assert first["tools"] == second["tools"] and first["tools"][0]["function"]["name"] == "add"
    assert first["cost"] + second["cost"] == pytest.approx(result.cost)
    assert first["usage"]["input_tokens"] > 0 and first["seconds"] >= 0
    [used] = calls_of(agent, "tool")
    assert (used["request"], used["result"]["content"]) == ({"a": 1, "b": 2}, "3")
    assert set(agent.graph.get_state(THREAD).values) >= {"messages"}
    assert not [key for key in agent.graph.get_state(THREAD).values if not key.isidentifier()]


def test_recording_is_off_for_a_graph_and_an_agent_can_opt_out(saver):
    saver._log.records_all = True
    quiet = Agent(model=ScriptedModel(["Hi."]), db=saver, record=False)
    quiet.run_sync("Hello", **ANN)
    saver._log.records_all = False
    chain(Log, a=lambda _: ScriptedModel("x").invoke("y") and None).compile(saver).invoke(
        {}, THREAD
    )
    assert Threads(saver).calls("t") == []


def test_failed_and_inner_calls_and_reads_are_recorded(saver, durability):
    model, store = ScriptedModel([ConnectionError("down"), "inner"]), InMemoryStore()
    store.put(("users",), "ann", {"tier": "gold", "api_key": "hunter2"})

    @tool
    def research(topic: str) -> str:
        """Asks a model."""
        return model.with_retry(wait_exponential_jitter=False).invoke(topic).text

    def node(_, runtime):
        runtime.store.get(("users",), "ann")
        runtime.memory.recall_facts("tea")
        return {"log": [research.invoke("tea"), FakeListLLM(responses=["old"]).invoke("style")]}

    graph = chain(Log, node=node, more=lambda _: None).compile(saver, store=store, record=True)
    graph.invoke({}, THREAD, user_id="ann", durability=durability)
    failed, inner, old = calls_of(graph)
    assert failed["error"] == {"type": "ConnectionError", "message": "down"}
    assert (inner["reply"]["content"], old["reply"]) == ("inner", "old")
    read, recall = calls_of(graph, "store")
    assert read["result"][0]["value"] == {"tier": "gold", "api_key": "<hidden>"}
    assert recall["name"] == "memory.recall"


def test_messages_are_recorded_as_they_were_when_they_were_sent(saver):
    def chat(state):
        state["messages"].insert(0, SystemMessage("Be brief."))
        state["messages"][-1].content += "!"
        reply = ScriptedModel("Yes").invoke(state["messages"])
        state["messages"][-1].content += "?"
        reply.content += ", sir"
        return {"messages": [reply]}

    graph = chain(MessagesState, chat=chat).compile(saver, record=True)
    graph.invoke({"messages": ["One", "Two"]}, THREAD)
    [made] = calls_of(graph)
    assert (texts(made), made["reply"]["content"]) == (["Be brief.", "One", "Two!"], "Yes")
    replay(graph, saver).check()


def test_a_record_holds_no_key_or_header(tmp_path):
    with Provider() as provider, connect(tmp_path / "db") as saver:
        provider.script = ["Hello."]
        model = provider.chat("openai", temperature=0.5, default_headers={"x-team": "hunter2"})
        bound = model.bind(extra_headers={"x-id": "hunter2"}, extra_body={"token": "hunter2"})
        graph = chain(Log, a=lambda _: {"log": [bound.invoke("Hi").text]}).compile(
            saver, record=True
        )
        config = {"configurable": {"thread_id": "t", "api_key": "hunter2"}}
        graph.invoke({}, config, context={"password": "hunter2"})
        assert not re.search("hunter2|not-a-key", json.dumps(export_thread(saver, "t")))
        [made] = calls_of(graph)
        assert (made["name"], made["parameters"]["temperature"]) == ("gpt-4.1-mini", 0.5)
        assert made["cost"] > 0
    replay(graph, tmp_path / "db").check()


def chat(agent, turns):
    for n in range(turns):
        agent.run_sync(f"Question {n}", **ANN)


def test_records_follow_their_thread(tmp_path):
    def clerk(saver):
        return Agent("Keep xyzzy in mind.", model=ScriptedModel(["Done."] * 9), db=saver)

    path = tmp_path / "db"
    with connect(path, serde=Encryption(Encryption.new_key())) as saver:
        chat(agent := clerk(saver), 5)
        assert b"xyzzy" not in on_disk(Path(path))
        saver.apply_retention(Retention(keep_last=8))
        kept = calls_of(agent)
        assert 0 < len(kept) < 5 and texts(kept[0])[:2] == ["Keep xyzzy in mind.", "Question 0"]
        replay(agent, saver).check()
        with connect(":memory:") as other:
            import_archive(json.loads(json.dumps(export_thread(saver, "t"))), other)
            assert calls_of(clerk(other)) == kept
        Memory(saver).forget(user_id="ann")
        assert saver._log.rows.query("SELECT count(*) FROM perdure_checkpoints") == [[0]]


@pytest.mark.parametrize("style", ["agent", "dicts"])
def test_a_recorded_chat_stores_each_message_and_its_instructions_once(style):
    rng, saver = random.Random(0), connect(":memory:")
    said = [rng.randbytes(500).hex() for _ in range(121)]
    model = ScriptedModel(said[2::2])
    if style == "agent":
        graph = Agent(said[0], model=model, tools=[add], db=saver).graph
        inputs = [{"prompt": text} for text in said[1::2]]
    else:
        reply = lambda s: {"log": [["ai", model.invoke([said[0], *s["log"]]).text]]}  # noqa: E731
        graph = chain(Log, reply=reply).compile(saver, record=True)
        inputs = [{"log": [["human", text]]} for text in said[1::2]]
    for one in inputs:
        graph.invoke(one, THREAD)
    [[size]] = saver._log.rows.query("SELECT sum(length(body)) FROM perdure_checkpoints")
    assert size < 2 * sum(map(len, said)) and texts(calls_of(graph)[-1]) == said[:-1]
