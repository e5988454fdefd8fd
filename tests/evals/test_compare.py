import random

import pytest

from perdure.evals import compare, evaluate
from perdure.evals._comparing import interval
from tests.evals.samples import correct, double, doubles, graph, graph_of, ran


def wrong_on(*numbers):
    return graph_of(lambda state: {"out": None} if state["n"] in numbers else double(state))


def test_cases_are_paired_by_their_content():
    a = evaluate(wrong_on(1, 2), doubles(0, 1, 2, 3, 4), [correct, ran], name="a", repeats=2)
    b = evaluate(wrong_on(3), doubles(9, 3, 2, 1, 0), [correct], name="b")
    ((key, change),) = compare(a, b).items()
    assert (key, change.cases, change.before, change.after) == ("correct", 4, 0.5, 0.75)
    assert (change.difference, change.better, change.worse) == (0.25, [2, 3], [1])
    # The changes are 0, 1, 1 and -1, and with the added pair their variance is 5/6 - 1/36.
    assert (change.low, change.high) == pytest.approx((1 / 6 - 0.7182, 1 / 6 + 0.7182), abs=1e-4)
    assert compare(a, b, confidence=0.5)["correct"].high < change.high
    with pytest.raises(ValueError, match="no case in common"):
        compare(a, evaluate(graph, doubles(7), [correct], name="c"))


def test_a_target_that_always_fails_is_worse_under_a_key_that_it_never_got():
    keyed = lambda outputs: {"key": "fine", "score": 1}  # noqa: E731
    a = evaluate(graph, doubles(1, 2), [keyed], name="a")
    b = evaluate(lambda inputs: 1 / 0, doubles(1, 2), [keyed], name="b")
    assert {key: one.difference for key, one in compare(a, b).items()} == {"fine": -1}


def test_a_few_cases_that_agree_are_no_certainty():
    assert interval([1, 1, 1], 1, 0.95)[0] < 0 < interval([1] * 8, 1, 0.95)[0]
    assert interval([0, 0, 0], 1, 0.95)[0] < -0.5
    assert interval([0.01] * 100, 1, 0.95)[0] > 0


@pytest.mark.parametrize("cases", [5, 20, 100])
@pytest.mark.parametrize(("better", "worse"), [(0.05, 0.05), (0.3, 0.1), (0.1, 0), (0.9, 0)])
def test_the_interval_holds_the_truth_as_often_as_it_says(cases, better, worse):
    draw, weights = random.Random(1), (better, worse, 1 - better - worse)
    found = [interval(draw.choices((1, -1, 0), weights, k=cases), 1, 0.95) for _ in range(400)]
    assert sum(low <= better - worse <= high for low, high in found) >= 0.92 * 400
