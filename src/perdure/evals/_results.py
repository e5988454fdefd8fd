"""What an experiment comes to: the verdict that a trial stores, and the means over those."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from math import fsum
from statistics import fmean
from typing import Any, TypedDict

from perdure._io.driver import Stopped
from perdure._model.errors import GraphDrained, GraphInterrupt, StaleRunError, StorageError
from perdure.evals._cases import Case


class Marks(TypedDict):
    """What one evaluator made of one trial."""

    scores: dict[str, float]
    comments: dict[str, str]
    error: str | None


class Verdict(TypedDict, total=False):
    """The output of a trial's thread."""

    thread_id: str
    error: str | None
    tokens: int
    cost: float | None
    latency: float | None
    marks: list[Marks]  # of each evaluator, unless the target failed


@dataclass(frozen=True)
class Trial:
    """One run of the target on one case. `case` and `repeat` count from 0.

    `error` says why the target failed, or which evaluators did. `latency` is the target's time in
    seconds, and None if a crash or a long wait for a limit came in between.
    """

    case: int
    repeat: int
    thread_id: str
    inputs: Any = field(repr=False)
    outputs: Any = field(repr=False)  # None if the target failed, or the thread was deleted
    reference_outputs: Any = field(repr=False)
    scores: dict[str, float]
    comments: dict[str, str]
    error: str | None
    tokens: int
    cost: float | None
    latency: float | None


@dataclass(frozen=True)
class Summary:
    """An experiment's figures, over the trials that have ended.

    `scores` has the mean for each evaluator's name or key. `tokens` and `cost` are the target's in
    all; `cost` is in dollars, and None if a model's price is unknown. `latency` is a trial's mean.
    """

    name: str
    target: str
    created_at: datetime
    thread_id: str  # the parent of its trials' threads
    total: int  # trials
    ended: int
    failed: int  # those of `ended` that have an error
    scores: dict[str, float]
    tokens: int
    cost: float | None
    latency: float | None

    @property
    def finished(self) -> bool:
        """Whether every trial has ended."""
        return self.ended == self.total


@dataclass(frozen=True)
class Experiment(Summary):
    """A `Summary`, with the `cases` and, in their order, the `results` of the ended trials."""

    cases: list[Case] = field(repr=False)
    results: list[Trial] = field(repr=False)


def ends_no_trial(error: BaseException) -> bool:
    """Whether it only puts the trial off. Any other is a failure, even that of `pytest.fail`."""
    stops = (GraphDrained, Stopped, CancelledError, GeneratorExit, KeyboardInterrupt)
    return isinstance(error, (GraphInterrupt, *stops)) or type(error) in (
        StaleRunError,
        StorageError,
    )


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class Scoring:
    """Gives each score of an experiment one name, which a trial that fails has too."""

    def __init__(self, evaluators: Sequence[str], verdicts: Sequence[Verdict]) -> None:
        self._evaluators = evaluators
        self._names: list[dict[str, str]] = []  # for each evaluator, by the keys that it returns
        taken: set[str] = set()
        for place, evaluator in enumerate(evaluators):
            marks = (one["marks"][place] for one in verdicts if one.get("marks"))
            keys = dict.fromkeys(key for one in marks for key in one["scores"]) or [evaluator]
            self._names.append({key: _free(key, taken) for key in keys})

    def of(self, verdict: Verdict) -> tuple[dict[str, float], dict[str, str], str | None]:
        """Its scores, its comments and its error."""
        if not verdict.get("marks"):
            return {n: 0.0 for names in self._names for n in names.values()}, {}, verdict["error"]
        scores, comments, errors = dict[str, float](), dict[str, str](), list[str]()
        for evaluator, names, marks in zip(
            self._evaluators, self._names, verdict["marks"], strict=True
        ):
            given = dict.fromkeys(names, 0.0) if marks["error"] else marks["scores"]
            scores |= {names[key]: score for key, score in given.items()}
            comments |= {names[key]: text for key, text in marks["comments"].items()}
            if marks["error"]:
                errors.append(f"Evaluator {evaluator!r} failed. {marks['error']}")
        return scores, comments, "\n".join(errors) or None


def _free(key: str, taken: set[str]) -> str:
    """Two judges may both call their score "score"."""
    names = (key if number == 1 else f"{key}_{number}" for number in count(1))
    taken.add(name := next(name for name in names if name not in taken))
    return name


def means(trials: Sequence[Trial]) -> dict[str, float]:
    keys = dict.fromkeys(key for trial in trials for key in trial.scores)
    return {key: fmean(t.scores[key] for t in trials if key in t.scores) for key in keys}


def total_cost(costs: Sequence[float | None]) -> float | None:
    """None if any is unknown: a part would pass for the whole."""
    return None if None in costs else fsum(cost or 0.0 for cost in costs)


def figures(trials: Sequence[Trial]) -> Mapping[str, Any]:
    """As the fields of a `Summary`."""
    latencies = [trial.latency for trial in trials if trial.latency is not None]
    return {
        "ended": len(trials),
        "failed": sum(trial.error is not None for trial in trials),
        "scores": means(trials),
        "tokens": sum(trial.tokens for trial in trials),
        "cost": total_cost([trial.cost for trial in trials]),
        "latency": fmean(latencies) if latencies else None,
    }
