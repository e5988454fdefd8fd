"""Agents, teams and workflows stand for the graph that they compile to."""

from __future__ import annotations

from typing import Any

from perdure._api.graph import AnyGraph, Pregel


def wraps_a_graph(given: Any) -> bool:
    """Asks the class, so that no code of an unrelated object runs."""
    ours = any(kind.__module__.startswith("perdure.agents.") for kind in type(given).__mro__)
    return ours and hasattr(type(given), "graph")


def unwrapped(given: Any) -> Any:
    """The graph of an agent or a workflow. Anything else is returned as it is."""
    return given.graph if wraps_a_graph(given) else given


def compiled(given: Any, demand: str) -> AnyGraph:
    """`demand` begins the sentence that refuses anything else."""
    found = unwrapped(given)
    graph = found.compile() if hasattr(found, "add_node") else found
    if not isinstance(graph, Pregel):
        raise TypeError(f"{demand} a graph, an entrypoint or an agent, not {given!r:.100}.")
    return graph
