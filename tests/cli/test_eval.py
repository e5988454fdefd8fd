import sys

import pytest

PROGRAM = """
from perdure.durable import effect
from tests.evals.samples import correct, double, graph_of, ran

graph, both = graph_of(double), [correct, ran]

@effect
def charge(n):
    return n * 2

def free(n):
    return 0

def paying():
    return graph_of(lambda state: {"out": charge(state["n"])})
"""
RUN = ("eval", "shop.py:graph", "cases.csv", "-e", "shop.py:both")


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    (folder / "shop.py").write_text(PROGRAM)
    (folder / "cases.csv").write_text("inputs.n:json,outputs.out:json\n1,2\n2,4\n3,7\n-1,-2\n")


def test_it_runs_lists_shows_and_gates(here):
    done = here(*RUN, "--name", "one", "--fail-under", "0.5")
    assert done.code == 0 and "one: 4 of 4 trials" in done.err
    for said in ("4 trials, 1 failed", "correct  0.500", "LookupError: no such", "correct is 0"):
        assert said in done.out
    assert here("eval", "--name", "one").out == done.out
    assert here("eval").out == "one  4 trials, 1 failed  correct 0.500  ran 0.750\n"
    shown = here("eval", "--name", "one", "--json", "--fail-under", "0.6")
    assert (shown.code, shown.err) == (1, "Error: correct: 0.5 is under 0.6.\n")
    assert shown.json["scores"] == {"correct": 0.5, "ran": 0.75}
    assert here("show", shown.json["results"][0]["thread_id"]).code == 0
    assert here("eval", "--name", "one", "--fail-under", "ran=0.6").code == 0
    assert here("eval", "--name", "one", "--fail-under", "run=0.1").code == 1


def test_it_compares_and_takes_factories_stubs_and_allowed_effects(here):
    run = ("eval", "shop.py:paying", *RUN[2:])
    assert here(*run, "--name", "real", "--allow", "charge", "--json").json["failed"] == 0
    done = here(*run, "--name", "stub", "--stub", "charge=shop.py:free", "--compare", "real")
    assert "0.750 to 0.000: -0.750" in done.out and "worse   case 3" in done.out
    assert here("eval", "--compare", "real", "stub").out == done.out
    changes = here("eval", "--compare", "stub", "real", "--json").json["comparison"]
    assert changes["correct"]["better"] == [0, 1, 3]
    assert here(*run, "--json").json["failed"] == 4


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (RUN[:3], "Give a target, cases and evaluators"),
        (("eval", "--fail-under", "1"), "with --name"),
        ((*RUN, "--fail-under", "90%"), "takes a number"),
        ((*RUN, "--stub", "charge"), "NAME=file.py:function"),
        ((*RUN, "--compare", "none"), "no experiment 'none'"),
        ((*RUN, "-e", "shop.py:double"), "Evaluator 'double' cannot be called"),
        (("eval", "shop.py:graph", "lost.csv", *RUN[3:]), "lost.csv"),
    ],
)
def test_wrong_usage(here, arguments, said):
    done = here(*arguments)
    assert done.code == 2 and said in done.err
