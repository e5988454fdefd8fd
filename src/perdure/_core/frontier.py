"""Decides what runs next.

An edge or a goto triggers a node for the next step. A join triggers its target once it has seen
every source, and empties when the target has run. A deferred node holds its triggers until a
step triggers no ordinary node.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from perdure._model.control import Send
from perdure._model.records import NOTHING, Frontier, Target
from perdure._plan.plan import Node, Plan

Fired = tuple[Node | None, Sequence[Target]]  # a node whose edges fire, and its own choices


def after(plan: Plan, node: Node, goto: Sequence[Target]) -> Frontier:
    """The frontier after a lone task, if no join or deferred node was waiting."""
    choice = goto[0] if goto else None
    if goto and (len(goto) > 1 or type(choice) is not str):
        return advance(plan, EMPTY, [(node, goto)])
    if choice not in node.successors:
        node.successors[choice] = advance(plan, EMPTY, [(node, goto)])
    return node.successors[choice]


def spent(plan: Plan, old: Frontier) -> Frontier:
    """What is left of `old` once its tasks have run, or have been dropped."""
    if not old.joins and not old.deferred:
        return EMPTY
    joins = {
        key: seen
        for key, seen in old.joins.items()
        if key in plan.joins
        and not (_is_full(plan, key, seen) and plan.joins[key].target in old.nodes)
    }
    return Frontier(
        (), (), joins, tuple(n for n in old.deferred if n in plan.nodes and n not in old.nodes)
    )


def advance(plan: Plan, waiting: Frontier, finished: Iterable[Fired]) -> Frontier:
    """The frontier after `finished`, given the joins and deferred nodes still `waiting`."""
    triggered: set[str] = set()
    sends: list[Send] = []
    joins = waiting.joins
    for node, goto in finished:
        if node is not None:
            triggered.update(node.edges)
            for join in node.joins:
                joins = {**joins, join.key: tuple(sorted({*joins.get(join.key, ()), node.name}))}
        for target in goto:
            if isinstance(target, str):
                triggered.add(target)
            else:
                sends.append(target)
    if not (joins or waiting.deferred or plan.defers):
        return Frontier(tuple(sorted(triggered)), sends)

    deferred = {name for name in triggered if plan.nodes[name].defer}.union(waiting.deferred)
    joined = {plan.joins[key].target for key, seen in joins.items() if _is_full(plan, key, seen)}
    ready = triggered | joined | deferred
    ordinary = {name for name in ready if not plan.nodes[name].defer}
    return Frontier(tuple(sorted(ordinary or ready)), sends, joins, tuple(sorted(deferred)))


def redirect(plan: Plan, old: Frontier, goto: Sequence[Target]) -> Frontier:
    """`old` with more targets added to the same step."""
    added = advance(plan, EMPTY, [(None, goto)])
    return old._replace(
        nodes=tuple(sorted({*old.nodes, *added.nodes})), sends=[*old.sends, *added.sends]
    )


def unknown_nodes(plan: Plan, frontier: Frontier, goto: Iterable[Target]) -> list[str]:
    targets = (*frontier.nodes, *frontier.deferred, *frontier.sends, *goto)
    named = {target if isinstance(target, str) else target.node for target in targets}
    return sorted(named - plan.nodes.keys())


def _is_full(plan: Plan, key: str, seen: Sequence[str]) -> bool:
    return key in plan.joins and len(seen) == len(plan.joins[key].sources)


EMPTY = Frontier((), (), NOTHING, ())
