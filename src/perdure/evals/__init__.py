"""Runs a graph or an agent on cases, scores what it gives, and compares two such experiments."""

from perdure.evals._case_files import read_cases
from perdure.evals._cases import Case, CaseError
from perdure.evals._comparing import Difference, compare
from perdure.evals._from_threads import case_from_thread
from perdure.evals._reading import get_experiment, list_experiments
from perdure.evals._results import Experiment, Summary, Trial
from perdure.evals._running import ExperimentChangedError, aevaluate, evaluate
from perdure.evals._trials import trial_graph

__all__ = [
    "Case",
    "CaseError",
    "Difference",
    "Experiment",
    "ExperimentChangedError",
    "Summary",
    "Trial",
    "aevaluate",
    "case_from_thread",
    "compare",
    "evaluate",
    "get_experiment",
    "list_experiments",
    "read_cases",
    "trial_graph",
]
