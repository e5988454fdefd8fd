"""What is evaluated, as a graph, and a case's inputs as that graph takes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from perdure._api.builder import StateGraph
from perdure._api.functional import entrypoint
from perdure._api.graph import AnyGraph, Pregel
from perdure._api.wrappers import unwrapped
from perdure._model.constants import ROOT
from perdure._model.errors import nearest
from perdure.evals._cases import CaseError

_OPTIONS = "run_options"  # an input of every agent and workflow


def graph_of(target: Any) -> AnyGraph:
    found = unwrapped(target)
    if isinstance(found, StateGraph):
        return found.compile()
    if isinstance(found, Pregel):
        return found
    if not callable(found):
        raise TypeError(
            "The target must be a graph, an entrypoint, an agent, a workflow or a function of the "
            f"inputs, not {target!r:.100}."
        )
    return entrypoint()(found)


def input_for(graph: AnyGraph, inputs: Any) -> Any:
    """An agent takes a bare prompt, and a workflow a bare value."""
    keys = graph._plan.input_keys
    if keys == {"prompt", "messages", _OPTIONS} and not isinstance(inputs, Mapping):
        return {"prompt": inputs}
    if keys == {"input", _OPTIONS}:
        is_whole = isinstance(inputs, Mapping) and "input" in inputs and inputs.keys() <= keys
        return {_OPTIONS: {"metadata": {}}, **(inputs if is_whole else {"input": inputs})}
    return inputs


def check_fits(graph: AnyGraph, inputs: Any, where: str) -> None:
    """A graph ignores unknown keys, so its trials would run on nothing."""
    keys, given = graph._plan.input_keys - {_OPTIONS, ROOT}, input_for(graph, inputs)
    if keys and isinstance(given, str | list | int | float):
        raise CaseError(
            f"{where}: the target takes an object with any of the keys {sorted(keys)}, and the "
            f"inputs are {given!r:.100}."
        )
    for key in given.keys() - keys if keys and isinstance(given, Mapping) else ():
        if keys.isdisjoint(given) or str(key).lower() in map(str.lower, keys - given.keys()):
            advice = nearest(str(key).lower(), keys)
            raise CaseError(f"{where}: the target has no input {key!r:.60}. {advice}")
