"""The evaluators of openevals and agentevals, as they come."""

import json

import pytest
from agentevals.trajectory.llm import create_trajectory_llm_as_judge
from agentevals.trajectory.match import (
    create_async_trajectory_match_evaluator,
    create_trajectory_match_evaluator,
)
from openevals.exact import exact_match, exact_match_async
from openevals.json import create_json_match_evaluator
from openevals.llm import create_async_llm_as_judge, create_llm_as_judge
from openevals.prompts import CORRECTNESS_PROMPT
from openevals.string.levenshtein import levenshtein_distance

from perdure.agents import Agent
from perdure.evals import case_from_thread, evaluate
from perdure.testing import ScriptedModel
from tests.agents.scripts import add


def judge_that_wants(text):
    def verdict(messages):
        score = text in messages[-1].text
        return {"name": "score", "args": {"reasoning": f"Saw it: {score}.", "score": score}}

    return ScriptedModel([verdict] * 20)


def test_openevals(tmp_path):
    def evaluators():
        judge = judge_that_wants("OSLO")
        return [
            exact_match,
            exact_match_async,
            levenshtein_distance,
            create_json_match_evaluator(aggregator="average"),
            create_llm_as_judge(prompt=CORRECTNESS_PROMPT, judge=judge),
            create_async_llm_as_judge(prompt=CORRECTNESS_PROMPT, judge=judge),
        ]

    def shout(inputs):
        return {"city": inputs["city"].upper()}

    cases = [
        {"inputs": {"city": "Oslo"}, "outputs": {"city": "OSLO"}},
        {"inputs": {"city": "Rome"}, "outputs": {"city": "ROMA"}},
    ]
    found = evaluate(shout, cases, evaluators(), name="a", db=tmp_path / "e.db")
    assert [trial.error for trial in found.results] == [None, None]
    with pytest.warns(UserWarning, match="nothing is run"):
        assert evaluate(shout, cases, evaluators(), name="a", db=tmp_path / "e.db") == found
    assert found.results[1].comments["score"] == "Saw it: False."
    assert 0.9 < found.scores.pop("levenshtein_distance") < 1
    keys = ("exact_match", "exact_match_2", "json_match:average", "score", "score_2")
    assert found.scores == dict.fromkeys(keys, 0.5)


def test_agentevals(tmp_path):
    def reply(messages):
        if messages[-1].type == "tool":
            return messages[-1].text
        return {"name": "add", "args": json.loads(messages[-1].text)}

    with Agent(model=ScriptedModel([reply] * 10), tools=[add], db=tmp_path / "a.db") as agent:
        agent.run_sync('{"a": 1, "b": 2}', session_id="good")
        good = case_from_thread(tmp_path / "a.db", "good")
        evaluators = [
            create_trajectory_match_evaluator(trajectory_match_mode="strict"),
            create_async_trajectory_match_evaluator(trajectory_match_mode="superset"),
            create_trajectory_llm_as_judge(judge=judge_that_wants("add")),
        ]
        cases = [good, {**good, "inputs": '{"a": 5, "b": 2}'}]
        found = evaluate(agent, cases, evaluators, name="a")
    assert [trial.error for trial in found.results] == [None, None]
    assert found.scores == {
        "trajectory_strict_match": 0.5,
        "trajectory_superset_match": 0.5,
        "trajectory_accuracy": 1,
    }
