"""Experiments case by case, and what turns a thread into a test. It is slow to import."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from perdure import evals
from perdure._model.errors import PerdureError
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.evals import Experiment, Summary, Trial
from perdure.evals._comparing import by_case
from perdure.evals._results import means
from perdure.server.errors import Refused
from perdure.testing import replay


def listed(saver: Any) -> list[Data]:
    return [_summary(one) for one in evals.list_experiments(saver)]


def case_by_case(saver: Any, name: str, against: str | None, page: slice) -> Data:
    new = evals.get_experiment(saver, name)
    old = None if against is None else evals.get_experiment(saver, against)
    try:
        differences = evals.compare(old, new) if old else {}
    except ValueError as error:
        raise Refused(409, str(error)) from None
    cases = _cases(new, old)
    return {
        "summary": _summary(new),
        "earlier": old and _summary(old),
        "differences": {key: asdict(one) for key, one in differences.items()},
        "count": len(cases),
        "cases": [_shown(new, *case) for case in cases[page]],
    }


def as_case(saver: Any, thread_id: str, turn: int) -> evals.Case:
    try:
        return evals.case_from_thread(saver, thread_id, turn=turn)
    except evals.CaseError as error:
        raise Refused(409, str(error)) from None


def replayed(saver: Any, graph: Any, thread_id: str) -> Data:
    try:
        found = replay(graph, saver, thread_id).divergence
    except PerdureError as error:
        raise Refused(409, str(error)) from None
    return {"divergence": found and to_data(str(found))}


def _summary(experiment: Summary) -> Data:
    return {name: to_data(getattr(experiment, name)) for name in Summary.__match_args__}


def _cases(new: Experiment, old: Experiment | None) -> list[tuple[int, list[Trial], list[Trial]]]:
    """Each case's number, its trials and the earlier ones. What got worse comes first."""
    if old is None:
        trials: dict[int, list[Trial]] = {}
        for trial in new.results:
            trials.setdefault(trial.case, []).append(trial)
        return [(number, own, []) for number, own in sorted(trials.items())]

    def rank(case: tuple[int, list[Trial], list[Trial]]) -> tuple[float, float]:
        after, before = means(case[1]), means(case[2])
        changes = [round(after[key] - before[key], 9) for key in after.keys() & before.keys()]
        return min(0, 0, *changes), -max(0, 0, *changes)

    earlier = by_case(old)
    pairs = ((own[0].case, own, earlier.get(key, [])) for key, own in by_case(new).items())
    return sorted(pairs, key=rank)


def _shown(experiment: Experiment, number: int, trials: list[Trial], earlier: list[Trial]) -> Data:
    def side(repeats: list[Trial]) -> Data:
        keys = ("thread_id", "outputs", "comments", "error")
        shown = [{key: getattr(trial, key) for key in keys} for trial in repeats]
        return {"scores": means(repeats), "trials": shown}

    case = experiment.cases[number]
    given = {"number": number, "inputs": case["inputs"], "expected": case.get("outputs")}
    return dict(to_data({**given, "now": side(trials), "before": side(earlier)}))
