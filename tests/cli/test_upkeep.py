"""`fork`, `delete`, `prune`, `reencrypt` and `diff`."""

import pytest

from perdure.checkpoint import connect
from perdure.durable import Encryption
from perdure.types import interrupt
from tests.cli.conftest import REFUND
from tests.support.graphs import THREAD, Log, Slot, chain, say

DB = ".perdure/perdure.db"
KEY = "PERDURE_ENCRYPTION_KEY"


@pytest.fixture
def threads(folder):
    """Thread "t" has finished two turns, and "asks" is paused."""
    with connect(DB) as saver:
        graph = chain(Log, a=say("a"), b=say("b")).compile(saver)
        for turn in (1, 2):
            graph.invoke({"log": [turn]}, THREAD)
        asks = chain(Log, a=say("a"), b=lambda _: interrupt("?")).compile(saver)
        asks.invoke({}, {"configurable": {"thread_id": "asks"}})
        yield graph


def names(here):
    return sorted(thread["thread_id"] for thread in here("threads", "--json").json)


def test_prune_counts_in_a_dry_run_and_then_deletes(here, threads):
    dry = here("prune", "--keep-last", "2", "--dry-run")
    assert "Would delete 0 threads and trim 1: 6 checkpoints" in dry.out
    assert "Spared 1 thread" in dry.out
    assert len(here("history", "t", "--json").json) == 8
    assert here("prune", "--keep-last", "2", "--json").json["checkpoints_deleted"] == 6
    assert len(here("history", "t", "--json").json) == 2
    for age, more, left in [("1h", [], 2), ("0s", [], 1), ("0s", ["--include", "paused"], 0)]:
        assert here("prune", "--max-age", age, *more).code == 0
        assert len(names(here)) == left


@pytest.mark.parametrize(
    "arguments",
    [[], ["--max-age", "30"], ["--max-age", "-1d"], ["--max-age", "1mo"], ["--keep-last", "0"]],
)
def test_prune_refuses_an_unclear_policy(here, threads, arguments):
    assert here("prune", *arguments)[:2] == (2, "")
    assert len(here("history", "t", "--json").json) == 8


def test_delete_removes_all_the_threads_named_or_none(here, threads):
    refused = here("delete", "t", "typo")
    assert (refused.code, names(here)) == (2, ["asks", "t"])
    assert "'typo'" in refused.err
    assert here("delete", "t", "asks", "t", "--json").json == {"deleted": ["t", "asks"]}
    assert names(here) == []


def test_delete_refuses_a_running_thread(here):
    with connect(DB) as saver:
        graph = chain(Slot, a=lambda _: {"value": tuple(here("delete", "t"))}).compile(saver)
        code, _, said = graph.invoke({}, THREAD)["value"]
    assert (code, "busy" in said, names(here)) == (1, True, ["t"])


def test_a_fork_goes_on_from_its_checkpoint_and_leaves_the_original(here, threads):
    assert here("fork", "t", "early", "--at", "1", "--json").json["status"] == "paused"
    assert threads.invoke(None, {"configurable": {"thread_id": "early"}}) == {"log": [1, "a", "b"]}
    copy = here("fork", "t").out.strip()
    assert here("history", copy, "--json").json == here("history", "t", "--json").json
    assert len(here("history", "t", "--json").json) == 8


@pytest.mark.parametrize(
    "arguments", [["t", "asks"], ["t", "--at", "99"], ["no"], ["t", "x" * 600]]
)
def test_a_fork_that_cannot_be_made_changes_nothing(here, threads, arguments):
    assert here("fork", *arguments)[:2] == (2, "")
    assert names(here) == ["asks", "t"]


def test_diff_takes_steps_ids_and_the_starts_of_ids(here, threads):
    ids = [one["checkpoint_id"] for one in here("history", "t", "--json").json]
    assert here("diff", "t", "-1", "1").out == '+ log[0]: 1\n+ log[1]: "a"\n'
    assert here("diff", "t", ids[0], ids[1][:18], "--json").json["changes"] == [
        {"path": ["log", 5], "change": "removed", "before": "b"}
    ]
    assert here("diff", "t", "2", "3").out == "No difference.\n"
    assert "fits 8 checkpoints" in here("diff", "t", ids[0][:2], "1").err
    assert here("diff", "t", "nothing", "1")[:2] == (2, "")


def test_diff_goes_into_values_and_shows_control_codes_as_text(here):
    with connect(DB) as saver:
        after = {"value": {"n": True, "rows": [{"k": "\x1b[2J"}], "\x07new": 1}}
        graph = chain(Slot, a=lambda _: after).compile(saver)
        graph.invoke({"value": {"n": 1, "rows": [{"k": "x"}], "old": 0}}, THREAD)
    assert here("diff", "t", "0", "1").out.splitlines() == [
        "- value.n: 1",
        "+ value.n: true",
        '- value.rows[0].k: "x"',
        '+ value.rows[0].k: "\\u001b[2J"',
        "- value.old: 0",
        "+ value.\\x07new: 1",
    ]


def test_commands_take_their_keys_from_the_environment(here, monkeypatch):
    old, new = Encryption.new_key(), Encryption.new_key()
    start = ("run", REFUND, "--input", '{"order": "A-1042"}', "--thread")
    monkeypatch.setenv(KEY, old)
    assert here(*start, "t").code == 0
    monkeypatch.setenv(KEY, new)
    assert "Wrong key" in here("show", "t").err
    assert "Wrong key" in here(*start, "another").err
    assert here("reencrypt").code == 1
    monkeypatch.setenv(KEY, f"{new},{old}")
    assert here("reencrypt", "--json").json["complete"]
    monkeypatch.setenv(KEY, new)
    assert here("run", REFUND, "--thread", "t", "--resume", "true").code == 0
    assert here("show", "t", "--json").json["status"] == "done"
    monkeypatch.setenv(KEY, "hunter2")
    refused = here("show", "t")
    assert (refused.code, KEY in refused.err, "hunter2" in refused.err) == (2, True, False)
    monkeypatch.delenv(KEY)
    for command in (("show", "t"), (*start, "another"), ("reencrypt",)):
        assert KEY in here(*command).err
    assert names(here) == ["t"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["fork", "t", ""],
        ["threads", "--limit", "9" * 30],
        ["history", "t", "--limit", "9" * 30],
        ["worker", "app:builder", "--once", "--concurrency", "9" * 30],
    ],
)
def test_an_empty_id_or_an_absurd_number_is_wrong_usage(here, arguments):
    here("run", "app:builder", "--thread", "t", "--input", "{}")
    assert here(*arguments)[:2] == (2, "")
