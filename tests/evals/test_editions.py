"""Which edits make a target another one. `trial_graph`'s name has the digest of all the terms."""

import contextvars
import os
import sys
from types import ModuleType

import pytest

from perdure.evals import CaseError, ExperimentChangedError, evaluate, trial_graph
from tests.evals.samples import correct, doubles, graph_of

PROGRAM = '''
from functools import cache
from typing import Literal
from pydantic import BaseModel, Field
from perdure.agents import Agent, Permissions, Workflow, tool
from perdure.durable import effect
from perdure.testing import ScriptedModel
from tests.evals.samples import graph_of
import wording

PROMPT, SETTINGS, API_KEY, text = "Be brief.", {"depth": 1}, "k1", "unread"

class Verdict(BaseModel):
    team: Literal["billing"] = Field(description="Who helps.")

class Base:
    @staticmethod
    def scale():
        return 2

class Scorer(Base):
    floor = 3

@cache
def cached():
    return 4

@effect
def helper():
    return [SETTINGS["depth"] for _ in "a"], cached(), Scorer()

@tool
def search(query: str) -> str:
    """Look it up."""
    return wording.NOTHING

agent = Agent(
    "Help.", model=ScriptedModel(["Hi"]), tools=[search], max_turns=5, output_schema=Verdict,
    permissions=Permissions(deny=["wipe"]),
)
flow = Workflow().add_node("ask", agent).add_edge("__start__", "ask").add_edge("ask", "__end__")

class Proxy:
    def __getattr__(self, name):
        raise RuntimeError("There is no request.")

request = Proxy()

def node(state):
    return PROMPT, request, API_KEY, helper(), flow, state.text

graph = graph_of(node).with_config(configurable={"model": "small"})

def judge(outputs):
    return LEAST

LEAST = 0.5
'''


@pytest.fixture
def terms(monkeypatch):
    def terms(old="", new="", target="graph"):
        for name, source in (("wording", "NOTHING = 'No hits.'"), ("program", PROGRAM)):
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(source.replace(old, new), vars(module))
        return trial_graph(getattr(module, target), [module.judge], name="a").name

    return terms


def test_an_edit_of_anything_that_the_code_reaches_is_seen(terms):
    edits = {
        "Be brief": "Be kind",
        '"depth": 1': '"depth": 2',
        "No hits": "None",
        "small": "big",
        "return 2": "return 9",
        "floor = 3": "floor = 9",
        "return 4": "return 9",
        "0.5": "0.9",
        "Help.": "Sell.",
        "Look it": "Dig it",
        "turns=5": "turns=9",
        "wipe": "pay",
        "Who helps": "Who sells",
        '"billing"': '"sales"',
        '"Hi"': '"Bye"',
    }
    first = terms()
    assert [old for old, new in edits.items() if terms(old, new) == first] == []
    assert terms(target="agent") != terms("turns=5", "turns=9", target="agent")


def test_a_new_key_a_comment_or_an_unread_global_is_no_edit(terms):
    edits = {"k1": "k2", "unread": "other", "def node": "# Why.\ndef node"}
    assert {terms(old, new) for old, new in edits.items()} == {terms()}


FACTOR, CALLS, MEMO = 2, 0, {}


def counting(state):
    global CALLS
    CALLS += 1
    return {"out": MEMO.setdefault((state["n"], FACTOR), state["n"] * FACTOR)}


def test_a_global_that_the_user_changes_stops_it_and_one_that_trials_change_does_not(
    tmp_path, monkeypatch
):
    def run(name, n):
        return evaluate(graph_of(counting), doubles(n), [correct], name=name, db=tmp_path / "e.db")

    first, _ = run("a", 1), run("b", 2)
    with pytest.warns(UserWarning, match="nothing is run"):
        assert run("a", 1) == first
    monkeypatch.setitem(globals(), "FACTOR", 3)
    with pytest.raises(ExperimentChangedError, match=r"its target \(see FACTOR\).*another name"):
        run("a", 1)
    assert run("c", 1).scores == {"correct": 0}


@pytest.fixture
def run(tmp_path):
    def run(node, **options):
        given = {"name": "a", "db": tmp_path / "e.db", "concurrency": 1, **options}
        return evaluate(graph_of(node), doubles(1, 2), [correct], **given)

    return run


def test_a_file_that_is_read_at_run_time_is_part_of_the_target(run, tmp_path):
    (prompt := tmp_path / "prompt.txt").write_text("2")
    (count := tmp_path / "count").write_text("")

    def node(state):
        count.write_text(count.read_text() + "x")
        return {"out": state["n"] * int(prompt.read_text())}

    first = run(node)
    with pytest.warns(UserWarning, match="nothing is run"):
        assert run(node) == first
    prompt.write_text("3")
    with pytest.raises(ExperimentChangedError, match=r"its files \(see \S*prompt.txt\)"):
        run(node)


def test_a_file_that_is_edited_between_two_trials_fails_the_experiment(run, tmp_path):
    (prompt := tmp_path / "prompt.txt").write_text("2")

    def node(state):
        factor = int(prompt.read_text())
        contextvars.Context().run(prompt.write_text, "30")  # as an editor would
        return {"out": state["n"] * factor}

    with pytest.raises(ExperimentChangedError, match=r"prompt.txt"):
        run(node)


def test_a_variable_that_the_target_names_is_part_of_it(run, monkeypatch):
    def node(state):
        return {"out": state["n"] * int(os.getenv("PERDURE_TEST_FACTOR", "2"))}

    run(node)
    monkeypatch.setenv("PERDURE_TEST_FACTOR", "3")
    with pytest.raises(ExperimentChangedError, match=r"see \$PERDURE_TEST_FACTOR"):
        run(node)


STARTED = 1


def test_an_experiment_goes_on_once_a_global_of_each_process_is_ignored(run, monkeypatch):
    def node(state):
        return {"out": state["n"] * 2 + STARTED * 0}

    def stop(*_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        run(node, on_progress=stop)
    monkeypatch.setitem(globals(), "STARTED", 2)
    with pytest.raises(ExperimentChangedError, match=r"see STARTED.*`ignore`"):
        run(node)
    found = run(node, ignore=["STARTED"])
    assert (found.ended, found.scores) == (2, {"correct": 1})


def test_a_secret_in_a_cases_context_is_not_stored_in_clear(tmp_path):
    given = (graph_of(counting), [{**doubles(1)[0], "context": {"api_key": "hush"}}], [correct])
    with pytest.raises(CaseError, match="case 0 holds a secret"):
        evaluate(*given, name="a", db=tmp_path / "e.db")
    assert evaluate(*given, name="a").scores == {"correct": 1}
