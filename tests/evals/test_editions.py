"""Which edits make a target another one. `trial_graph`'s name has the digest of all the terms."""

import sys
from types import ModuleType

import pytest

from perdure.evals import ExperimentChangedError, evaluate, trial_graph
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
