"""What each format stored opens whole, and its paused threads go on without repeating work."""

import json
import shutil
from pathlib import Path

import pytest

from perdure._storage.relocation import copy_file
from perdure._storage.schema import FORMAT
from perdure.agents import Memory
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.compat.importer import import_archive
from perdure.durable import Budget, Encryption
from perdure.testing import FakeClock
from perdure.types import Command
from perdure.worker import Worker
from tests.formats.served import ASSISTANT, PAUSED, QUEUED, serve
from tests.formats.threads import (
    KEY,
    ORDER,
    SCHEMA,
    TEXTS,
    THEN,
    VALUE,
    Context,
    embed,
    graphs,
    ran,
    store_at,
    team,
    thread,
    workflow,
)
from tests.support.postgres import schema_of


def stored(format, ending):
    return Path(__file__).with_name(f"format-{format}.{ending}")


@pytest.fixture(params=range(1, FORMAT + 1))
def format(request):
    ran.clear()
    yield request.param
    assert ran == []


@pytest.fixture(params=["sqlite", "postgres", "copied to postgres"])
def where(request, format, tmp_path):
    file = shutil.copy(stored(format, "db"), tmp_path)
    if request.param == "sqlite":
        return file
    url = request.getfixturevalue("postgres_url")
    if request.param == "postgres":
        dump = stored(format, "sql").read_text("utf-8")
        request.getfixturevalue("postgres_server").sql(dump.replace(SCHEMA, schema_of(url)))
        return url
    with connect(file) as source, connect(url) as target:
        copy_file(source, target)
    return url


@pytest.fixture
def saver(where):
    with connect(where, create=False) as opened:
        yield opened


@pytest.fixture
def made(saver):
    return graphs(saver)


def test_history_reads_back_type_for_type(made):
    history = list(made["chat"].get_state_history(thread("chat")))
    assert (history[0].values["order"], history[0].values["value"]) == (ORDER, VALUE)
    conversations = [[m.content for m in state.values["messages"]] for state in history]
    assert len(history) == 18 and conversations[0] == TEXTS
    assert all(texts == TEXTS[: len(texts)] for texts in conversations)


def test_a_question_in_a_subgraph_keeps_its_answers_effects_owner_and_context(made):
    graph, config = made["nested"], thread("nested")
    (asked,) = graph.get_state(config).interrupts
    with pytest.raises(PermissionError):
        graph.invoke(Command(resume="two"), config, user_id="alice")
    graph.invoke(Command(resume={asked.id: "two"}), config, user_id="bob")
    result = graph.get_state(config).values
    assert result["log"] == ["found", "one", "two", Context("eu"), "alice", 1, "end"]
    assert [answer.by for answer in graph.get_answers(config)] == ["alice", "bob"]


def test_a_paused_tool_call_goes_on_alone(made):
    result = made["tools"].invoke(Command(resume="shipped"), thread("tools"))
    assert [message.content for message in result["messages"][1:]] == ["in stock", "shipped"]


def test_a_sleep_keeps_its_deadline_and_a_signal_its_place(made):
    with FakeClock(THEN) as clock:
        for seconds, log in [(3599, []), (1, [ORDER])]:
            clock.advance(seconds)
            Worker(made["waiting"]).run_once()
            assert made["waiting"].get_state(thread("waiting")).values["log"] == log


def test_a_budget_keeps_its_count(made):
    assert made["budget"].invoke(None, thread("budget"), budget=Budget(steps=3))["log"] == [1] * 3


def test_a_failure_keeps_its_error(made):
    assert "ZeroDivisionError" in made["failed"].get_state(thread("failed")).tasks[0].error


def test_a_teams_session_goes_on_from_its_members_approval(saver):
    agent = team(saver)
    result = agent.resume_sync("team", True, user_id="alice")
    said = [message.text for message in result.messages]
    assert said[:5] == ["Hi.", "Hello.", "Refund.", "", "9 for alice in eu"]
    assert (result.parsed, result.usage.model_calls) == (ORDER, 4)
    assert len(agent.architecture.members["clerk"].model.chat.calls) == 1


def test_a_workflows_join_keeps_the_value_that_has_arrived(saver):
    assert workflow(saver).resume_sync("workflow", "fine").output == (ORDER.total, "fine")


def test_facts_keep_both_their_times_and_their_vectors(saver):
    embedded = []
    memory = Memory(saver, embedder=lambda texts: embedded.extend(texts) or embed(texts))
    alice = memory.for_user("alice")
    history = [(fact.object, fact.valid_from.year, fact.sources) for fact in alice.history()]
    assert history == [("Paris", 2020, ("chat",)), ("Rome", 2023, ())]
    assert [fact.object for fact in alice.recall_facts("Paris", known_at=THEN)] == ["Paris", "tea"]
    assert embedded == ["Paris"]


def test_a_store_keeps_its_items_with_their_vectors_and_expiry(where):
    with store_at(where) as store:
        found = store.search(("users",), query="tea")
        assert [(item.namespace[1], item.score) for item in found] == [("alice", 1), ("\x00é", 0)]
        assert found[0].value == {"order": ORDER, "text": "tea"}
        assert store.sweep_ttl() == 1


def test_an_encrypted_thread_and_item_open_with_their_key(where):
    serde = Encryption(KEY, require_encrypted=True)
    with connect(where, serde=serde) as saver, store_at(where, serde=serde) as store:
        result = graphs(saver)["tools"].invoke(Command(resume="shipped"), thread("encrypted"))
        assert [message.content for message in result["messages"]] == [TEXTS[0], "shipped"]
        assert store.get(("secrets",), "order").value == {"order": ORDER}


@pytest.mark.slow("-2")
def test_a_server_keeps_its_assistants_threads_crons_and_queue(where):
    with serve(where) as server:
        client = server.sdk()
        assert [one["version"] for one in client.assistants.get_versions(ASSISTANT)] == [2, 1]
        assert [cron["schedule"] for cron in client.crons.search()] == ["0 9 1 1 *"]
        (paused,) = client.threads.search(metadata={"shop": "eu"})
        assert (paused["thread_id"], paused["status"]) == (PAUSED, "interrupted")
        assert (
            client.runs.wait(PAUSED, ASSISTANT, command={"resume": "Ann"})["said"] == "Hello, Ann"
        )
        (queued,) = client.runs.list(QUEUED)
        assert client.runs.join(QUEUED, queued["run_id"])["said"] == "Hello, all"


def test_an_export_imports_and_goes_on(format):
    saver = InMemorySaver()
    assert import_archive(json.loads(stored(format, "json").read_text()), saver).imported == 1
    graph = graphs(saver)["nested"]
    graph.invoke(Command(resume="two"), thread("nested"), user_id="bob")
    result = graph.get_state(thread("nested")).values
    assert result["log"] == ["found", "one", "two", Context("eu"), "alice", 1, "end"]
