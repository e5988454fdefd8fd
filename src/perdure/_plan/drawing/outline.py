"""The arrows of a plan: those that LangGraph draws for the same graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from perdure._model.constants import END, START
from perdure._plan.drawing.figure import Arrow
from perdure._plan.plan import Node, Plan

Destinations = Mapping[str, Sequence[str] | Mapping[str, str]]

_STEPS = 251  # how far LangGraph follows a loop that has no way out


def arrows_of(plan: Plan, destinations: Destinations) -> list[Arrow]:
    """One arrow for each pair of nodes that a run could pass between."""
    if plan.entry != START:
        return [Arrow(START, plan.entry), Arrow(plan.entry, END, True)]
    found, last = _walk(plan, destinations)
    by_pair: dict[tuple[str, str], Arrow] = {}
    for arrow in sorted(found, key=lambda a: (a[:3], a.label or "")):
        named = arrow._replace(label=None) if arrow.label == arrow.target else arrow
        by_pair.setdefault(arrow[:2], named)
    arrows = list(by_pair.values())
    sources, targets = {a.source for a in arrows}, {a.target for a in arrows}
    if dead_ends := targets - sources - {END}:
        arrows += [Arrow(name, END) for name in sorted(dead_ends)]
    elif END not in targets and len(last) == 1:
        arrows.append(Arrow(last.pop(), END, True))
    return arrows


def _walk(plan: Plan, destinations: Destinations) -> tuple[set[Arrow], set[str]]:
    """Step through the graph, taking every choice once. Also returns the nodes of the last step."""
    found: set[Arrow] = set()
    implied: set[Arrow] = set()
    seen: set[str] = set()
    waiting: set[str] = set()
    arrived: dict[str, set[str]] = {key: set() for key in plan.joins}
    step = last = {START}
    for _ in range(max(_STEPS, 2 * len(plan.nodes))):
        reached: set[str] = set()
        for node in map(plan.nodes.__getitem__, step):
            arrows = [Arrow(node.name, end) for end in node.edges]
            if node.name not in seen:
                arrows += _choices(node, destinations.get(node.name, ()))
            found.update(arrows)
            reached |= {arrow.target for arrow in arrows} - {END}
            for join in node.joins:
                arrived[join.key].add(node.name)
        for key, join in plan.joins.items():
            if arrived[key] == join.sources:
                reached.add(join.target)
                arrived[key] = set()
        seen |= step
        waiting |= {name for name in reached if plan.nodes[name].defer}
        last, step = step, reached - waiting or waiting
        waiting = waiting - step
        for join in plan.joins.values():
            if join.target in step:
                found.update(Arrow(source, join.target) for source in join.sources & seen)
        # A deferred node follows whatever ran last, even without an edge from it.
        led_to = {arrow.target for arrow in found if arrow.source in last}
        implied.update(Arrow(source, target, True) for source in last for target in step - led_to)
        if not step:
            break
    return found | implied, last


def _choices(node: Node, destinations: Sequence[str] | Mapping[str, str]) -> Iterator[Arrow]:
    for end in destinations:
        label = destinations[end] if isinstance(destinations, Mapping) else None
        yield Arrow(node.name, getattr(end, "value", end), True, label)
    for router in node.routers:
        for choice, end in (router.ends or {}).items():
            yield Arrow(node.name, end, True, str(choice))
