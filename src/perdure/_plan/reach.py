"""Which nodes can follow which, as an eager graph must know before it runs."""

from __future__ import annotations

from perdure._model.constants import END
from perdure._plan.plan import Node, Plan
from perdure._plan.specs import Blueprint


def reach_of(graph: Blueprint, plan: Plan) -> dict[str, frozenset[str]]:
    """Raises `ValueError` for a shape whose result would depend on timing."""
    for key in plan.channels.keys() - plan.untracked:
        raise ValueError(
            f"eager=True cannot run key {key!r}: a {type(plan.channels[key]).__name__} changes "
            "with each superstep, and branches have none in common. Use a plain key or a reducer."
        )
    following = {name: _following(graph, node) for name, node in plan.nodes.items()}
    reach = {}
    for name in plan.nodes:
        found, waiting = set[str](), [name]
        while waiting:
            waiting += (new := following[waiting.pop()] - found)
            found |= new
        reach[name] = frozenset(found)
    return reach


def _following(graph: Blueprint, node: Node) -> set[str]:
    found = {*node.edges, *(join.target for join in node.joins)}
    for router in node.routers:
        if router.ends is None:
            raise ValueError(
                f"eager=True must know where each branch can go, and router {router.name!r} of "
                f"node {node.name!r} does not say. List its destinations, those of its Sends too, "
                f"as in add_conditional_edges({node.name!r}, {router.name}, ['next', END])."
            )
        found.update(router.ends.values())
    return found.union(graph.nodes[node.name].ends if node.action else ()) - {END}
