"""What each format stored opens whole, and its paused threads go on without repeating work."""

import shutil
from pathlib import Path

import pytest

from perdure._storage.tables import FORMAT
from perdure.checkpoint import connect
from perdure.durable import Budget
from perdure.store.sqlite import SqliteStore
from perdure.testing import FakeClock
from perdure.types import Command
from perdure.worker import Worker
from tests.formats.threads import ORDER, TEXTS, THEN, VALUE, Context, graphs, ran, thread


@pytest.fixture(params=range(1, FORMAT + 1))
def path(request, tmp_path):
    return shutil.copy(Path(__file__).with_name(f"format-{request.param}.db"), tmp_path)


@pytest.fixture
def made(path):
    ran.clear()
    with connect(path, create=False) as saver:
        yield graphs(saver)
    assert ran == []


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
    result = graph.invoke(Command(resume={asked.id: "two"}), config, user_id="bob")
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


def test_a_store_keeps_its_items(path):
    with SqliteStore.from_conn_string(path) as store:
        assert store.get(("users", "alice"), "order").value == {"order": ORDER}
