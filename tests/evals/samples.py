"""Targets and evaluators that several tests, and the processes that they start, share."""

from typing import TypedDict

from perdure.graph import START, StateGraph


class Sum(TypedDict, total=False):
    n: int
    out: object


def graph_of(node, **options):
    return StateGraph(Sum).add_node("work", node).add_edge(START, "work").compile(**options)


def double(state):
    if state["n"] < 0:
        raise LookupError("no such number")
    return {"out": state["n"] * 2}


def correct(outputs, reference_outputs):
    return outputs["out"] == reference_outputs["out"]


def ran(outputs):
    return True


def doubles(*numbers):
    return [{"inputs": {"n": n}, "outputs": {"out": n * 2}} for n in numbers]


def outs(experiment):
    return [trial.outputs and trial.outputs["out"] for trial in experiment.results]


graph = graph_of(double, name="doubler")
