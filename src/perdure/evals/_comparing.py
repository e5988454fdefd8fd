"""`compare`: what a change did to each score, case by case."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose, sqrt
from statistics import NormalDist, fmean, pstdev

from perdure.evals._cases import digest_of
from perdure.evals._results import Experiment, Trial, means


@dataclass(frozen=True)
class Difference:
    """One score over the `cases` that two experiments share. `difference` is after minus before.

    `low` and `high` bound its confidence interval: if they lie on both sides of 0, these cases do
    not show a change. `better` and `worse` have indexes into the second experiment's `cases`.
    """

    cases: int
    before: float
    after: float
    difference: float
    low: float
    high: float
    better: list[int]
    worse: list[int]


def compare(a: Experiment, b: Experiment, *, confidence: float = 0.95) -> dict[str, Difference]:
    """The change from `a` to `b` in each score that both have.

    Cases are paired by their content, in whatever order they stand. A case counts once, with the
    mean of its repeats.
    """
    if not (isinstance(confidence, float) and 0 < confidence < 1):
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence!r:.100}.")
    old, new = by_case(a), by_case(b)
    if not (shared := [case for case in new if case in old]):
        raise ValueError(f"Experiments {a.name!r} and {b.name!r} have no case in common.")
    found = {}
    for key in {**a.scores, **b.scores}:
        scored = ((new[c][0].case, _score(a, old[c], key), _score(b, new[c], key)) for c in shared)
        if pairs := {case: (x, y) for case, x, y in scored if x is not None and y is not None}:
            found[key] = _difference(pairs, confidence)
    if not found:
        raise ValueError(
            f"Experiments {a.name!r} and {b.name!r} have no score in common: one has "
            f"{[*a.scores]}, and the other {[*b.scores]}."
        )
    return found


def by_case(experiment: Experiment) -> dict[tuple[str, int], list[Trial]]:
    """By the case's digest, and the number of like cases up to it."""
    if not isinstance(experiment, Experiment):
        raise TypeError(
            f"compare() takes what evaluate() or get_experiment() returns, not {experiment!r:.100}."
        )
    if not experiment.finished:
        raise ValueError(
            f"Only {experiment.ended} of the {experiment.total} trials of experiment "
            f"{experiment.name!r} have ended. Run it again under that name to finish it."
        )
    seen, identities, trials = Counter[str](), [], defaultdict(list)
    for digest in map(digest_of, experiment.cases):
        seen[digest] += 1
        identities.append((digest, seen[digest]))
    for trial in experiment.results:
        trials[identities[trial.case]].append(trial)
    return dict(trials)


def _score(experiment: Experiment, repeats: Sequence[Trial], key: str) -> float | None:
    """If every trial failed, an evaluator may never have said what its keys are."""
    return means(repeats).get(key, 0.0 if experiment.failed == experiment.total else None)


def _difference(pairs: dict[int, tuple[float, float]], confidence: float) -> Difference:
    changes = {case: 0.0 if isclose(x, y) else y - x for case, (x, y) in pairs.items()}
    before, after = zip(*pairs.values(), strict=True)
    spread = max(*before, *after) - min(*before, *after)
    return Difference(
        len(pairs),
        fmean(before),
        fmean(after),
        fmean(changes.values()),
        *interval([*changes.values()], spread or 1.0, confidence),
        better=[case for case, change in changes.items() if change > 0],
        worse=[case for case, change in changes.items() if change < 0],
    )


def interval(changes: Sequence[float], scale: float, confidence: float) -> tuple[float, float]:
    """A normal interval for the mean, after adding one case that got better and one that got worse.

    Without those two, three cases that all improved would pass for certainty. They are as large
    as the largest change or, if nothing changed, as `scale`.
    """
    largest = max(map(abs, changes)) or scale
    padded = [*changes, largest, -largest]
    reach = NormalDist().inv_cdf((1 + confidence) / 2) * pstdev(padded) / sqrt(len(padded))
    centre, mean = fmean(padded), fmean(changes)
    return min(centre - reach, mean), max(centre + reach, mean)
