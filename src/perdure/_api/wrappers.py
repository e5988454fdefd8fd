"""Agents, teams and workflows stand for the graph that they compile to."""

from __future__ import annotations

from typing import Any


def wraps_a_graph(given: Any) -> bool:
    """Asks the class, so that no code of an unrelated object runs."""
    ours = any(kind.__module__.startswith("perdure.agents.") for kind in type(given).__mro__)
    return ours and hasattr(type(given), "graph")


def unwrapped(given: Any) -> Any:
    """The graph of an agent or a workflow. Anything else is returned as it is."""
    return given.graph if wraps_a_graph(given) else given
