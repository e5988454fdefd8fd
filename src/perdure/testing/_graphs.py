"""The graph that a test hands over."""

from typing import Any

from perdure._api.graph import AnyGraph, Pregel
from perdure._api.wrappers import unwrapped


def compiled(given: Any, demand: str) -> AnyGraph:
    """`demand` begins the sentence that refuses anything else."""
    found = unwrapped(given)
    graph = found.compile() if hasattr(found, "add_node") else found
    if not isinstance(graph, Pregel):
        raise TypeError(f"{demand} a graph, an entrypoint or an agent, not {given!r:.100}.")
    return graph
