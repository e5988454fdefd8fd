"""Random graphs and scripts of calls, here and on LangGraph. PERDURE_EXAMPLES=2000 hunts harder."""

import os
import random
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from perdure._core import frontier
from tests.support.lockstep import KINDS, MODES, Call, Case, compare, random_case
from tests.support.random_graphs import Graph, Node

EXAMPLES = int(os.environ.get("PERDURE_EXAMPLES", 0))

both_drivers = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@both_drivers
@pytest.mark.timeout(0)
@settings(
    max_examples=EXAMPLES or 30,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=False).map(random_case))
@pytest.mark.slow("async")
def test_a_random_graph_behaves_as_on_langgraph(is_async, case):
    compare(case, is_async)


@pytest.mark.slow
def test_a_seeded_sample_agrees_and_compares_every_kind_of_call():
    """Hypothesis favours small cases. These are larger, and show that steering leaves enough."""
    cases = [random_case(random.Random(seed)) for seed in range(30, 70)]
    made = [call for seed, case in enumerate(cases) for call in compare(case, seed % 2 == 1)]
    assert {call.kind for call in made} >= {*KINDS} - {"edit inside"}
    assert len(made) > sum(len(case.calls) for case in cases) / 2


INNER = Graph((Node("aa", edges=("ab",)), Node("ab", asks=1)))
FOUND = {
    "a router sees keys outside the schema": Case(
        Graph((Node("a", sends=("b",), graph=Graph((Node("aa"),))), Node("b"))), (Call(),)
    ),
    "a lasting subgraph that has yet to start": Case(
        Graph((Node("a", graph=replace(INNER, checkpointer=True)),), before=("a",)), (Call(),)
    ),
    "a fork leaves the old checkpoint as it was": Case(
        Graph((Node("a"),), before=("a",)), (Call(), Call("turn"), Call("fork", pick=1, node="a"))
    ),
    "an edit inside a subgraph": Case(
        Graph((Node("a", graph=INNER),)), (Call(), Call("edit inside"), Call(), Call(modes=MODES))
    ),
}


@both_drivers
@pytest.mark.parametrize("name", FOUND)
def test_a_known_hard_case_behaves_as_on_langgraph(name, is_async):
    assert compare(FOUND[name], is_async) == list(FOUND[name].calls)


def test_an_engine_that_ignores_joins_is_caught(monkeypatch):
    nodes = (Node("a", edges=("b",)), Node("b"), Node("c"))
    case = Case(Graph(nodes, joins=((("a", "b"), "c"),)), (Call(),))
    assert compare(case, is_async=False)
    monkeypatch.setattr(frontier, "_is_full", lambda *_: True)
    with pytest.raises(AssertionError, match="differs at"):
        compare(case, is_async=False)
