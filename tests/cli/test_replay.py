"""`--record`, `perdure show --calls` and `perdure replay`."""

import pytest

from tests.cli.conftest import REFUND

BOT = """
from perdure.graph import START, MessagesState, StateGraph
from perdure.testing import ScriptedModel

def reply(state):
    return {{"messages": [ScriptedModel(["Gladly."]).invoke(["Be {}.", *state["messages"]])]}}

graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile(name="bot")
"""


@pytest.fixture
def chats(here, folder):
    for name, word in (("bot", "polite"), ("changed", "brief")):
        (folder / f"{name}.py").write_text(BOT.format(word))
    for id, flags in (("a", ["--record"]), ("b", ["--record"]), ("plain", [])):
        here("run", "bot.py:graph", "--thread", id, "--input", '{"messages": ["Help"]}', *flags)


def test_show_prints_the_calls(here, chats):
    shown = here("show", "a", "--calls").out
    assert all(words in shown for words in ("in reply", "Be polite.", "Help", "Gladly.", "tokens"))
    assert [call["kind"] for call in here("show", "a", "--calls", "--json").json] == ["model"]
    assert "No calls are recorded" in here("show", "plain", "--calls").out


def test_replay_is_a_gate_that_groups_threads_by_divergence(here, chats):
    same = here("replay", "bot.py:graph")
    assert same.code == 0 and "2 threads: none diverged" in same.out and "Skipped 1" in same.out
    changed = here("replay", "changed.py:graph", "--last", "3")
    assert changed.code == 1 and "2 threads: model at node reply" in changed.out
    assert changed.out.count("+ Be brief.") == 1
    [group] = here("replay", "changed.py:graph", "--json").json["divergences"]
    assert (sorted(group["threads"]), group["turn"]) == (["a", "b"], 1)
    assert here("replay", "changed.py:graph", "--live", "model").code == 0


def test_replay_takes_files_and_never_passes_on_nothing(here, chats, folder):
    (folder / "a.json").write_text(here("export", "a").out)
    (folder / "bad.json").write_text("{")
    assert here("replay", "bot.py:graph", "a.json").code == 0
    report = here("replay", "bot.py:graph", "a.json", "bad.json", "gone.json", "--json")
    assert (report.code, [*report.json["errors"]]) == (1, ["bad.json", "gone.json"])
    assert "was not recorded" in here("replay", "bot.py:graph", "--thread", "plain").out
    for wrong in (["--last", "1"], ["--live", "tools"], ["--thread", "a", "--last", "1"]):
        assert here("replay", "bot.py:graph", *wrong).code == 2


def test_the_refund_example_replays_and_pays_no_more(here, folder):
    here("run", REFUND, "--thread", "t", "--input", '{"order": "A-1042"}', "--record")
    here("run", REFUND, "--thread", "t", "--resume", "true")
    ledger = (folder / "refund-ledger.txt").read_text()
    assert here("replay", REFUND, "--thread", "t").code == 0
    assert (folder / "refund-ledger.txt").read_text() == ledger
