import sqlite3
from contextlib import closing

import pytest

from perdure.checkpoint import connect
from perdure.types import Command
from tests.cli.samples import Order, asking, builder


def config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


@pytest.fixture
def saver(monkeypatch):
    monkeypatch.setenv("PERDURE_DB", "runs.db")
    with connect("runs.db") as saver:
        yield saver


def test_threads_lists_the_newest_first_across_pages(here, saver, monkeypatch):
    monkeypatch.setattr("perdure._storage.log._PAGE", 2)
    for name in "abcde":
        (asking if name in "ad" else builder).compile(saver).invoke({}, config(name))

    def listed(*arguments):
        return [(t["thread_id"], t["status"]) for t in here("threads", "--json", *arguments).json]

    assert [name for name, _ in listed()] == list("edcba")
    assert listed("--status", "paused") == [("d", "paused"), ("a", "paused")]
    assert listed("--status", "done", "--limit", "1") == [("e", "done")]
    assert listed("--status", "error") == []
    rows = [row.split() for row in here("threads").out.splitlines()]
    assert [(row[0], row[-1]) for row in rows[:3]] == [
        ("STATUS", "THREAD"),
        ("done", "e"),
        ("paused", "d"),
    ]


def test_show_reads_a_value_as_data_with_its_type_name(here, saver):
    asking.compile(saver).invoke({"value": Order("A")}, config("t"))
    shown = here("show", "t", "--json").json
    assert shown["values"]["value"] == {"__type__": "tests.cli.samples:Order", "id": "A"}
    assert (shown["next"], shown["interrupts"][0]["value"]) == (["ask"], "First?")
    assert '  value: Order(id: "A")\n' in here("show", "t").out


def test_history_agrees_with_the_graphs_own(here, saver, monkeypatch):
    monkeypatch.setattr("perdure._threads.inspection._PAGE", 2)
    graph = asking.compile(saver)
    graph.invoke({"value": 1}, config("t"))
    paused = graph.get_state(config("t")).config
    graph.invoke(Command(resume="yes"), config("t"))
    graph.update_state(paused, {"value": 2})
    assert [
        (one["checkpoint_id"], one["values"], one["next"], one["metadata"])
        for one in here("history", "t", "--json").json
    ] == [
        (shot.config["configurable"]["checkpoint_id"], shot.values, list(shot.next), shot.metadata)
        for shot in graph.get_state_history(config("t"))
    ]
    assert len(here("history", "t", "--json", "--limit", "3").json) == 3
    text = here("history", "t").out
    assert '✓ ask  {log: ["yes"]}  asked "First?"  was answered "yes"' in text
    assert f"a branch from {paused['configurable']['checkpoint_id']}" in text


@pytest.mark.parametrize("command", ["show", "history"])
def test_an_unknown_thread_exits_2(here, saver, command):
    assert here(command, "t")[:2] == (2, "")


def test_a_damaged_history_exits_1_and_prints_no_partial_json(here, saver, monkeypatch):
    monkeypatch.setattr("perdure._threads.inspection._PAGE", 1)
    builder.compile(saver).invoke({}, config("t"))
    with closing(sqlite3.connect("runs.db")) as connection, connection:
        connection.execute("UPDATE perdure_checkpoints SET body = x'00' WHERE source = 'input'")
    failed = here("history", "t", "--json")
    assert failed[:2] == (1, "")
    assert "is damaged" in failed.err


@pytest.mark.parametrize("command", [["threads"], ["show", "t"], ["history", "t"]])
@pytest.mark.parametrize("db", ["new/absent.db", "app.py", "empty.db", "other.db"])
def test_reading_what_is_no_database_exits_2_and_changes_nothing(here, folder, command, db):
    (folder / "empty.db").touch()
    with closing(sqlite3.connect("other.db")) as connection:
        connection.execute("CREATE TABLE mine (x)")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    refused = here(*command, "--db", db)
    assert refused.code == 2
    assert db in refused.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_folder_where_nothing_has_run_has_no_threads(here, folder):
    assert here("threads", "--json").json == []
    assert not (folder / ".perdure").exists()
