"""Turns what a node or a router returned into writes and targets."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from perdure._core import handoffs
from perdure._model.constants import END, INTERRUPT, ROOT, START
from perdure._model.control import Command, Send
from perdure._model.errors import InvalidUpdateError, ParentCommand, UnknownNodeError, nearest
from perdure._model.records import Target, Write
from perdure._plan.plan import Node, Plan, Router
from perdure._plan.schema import annotations_of, is_pydantic

INPUT_COMMAND = Node("Command", None)  # who writes, when a Command is the run's input


def interpret(plan: Plan, node: Node, returned: Any) -> tuple[list[Write], list[Target]]:
    """Raises `ParentCommand` if the result is meant for the calling graph."""
    if node.writes_of is not None:
        return node.writes_of(returned), []
    if type(returned) is dict and not plan.state.bare:
        allowed = plan.writable if node.action else plan.input_keys
        if allowed.issuperset(returned):
            return list(returned.items()), []
    mixed = isinstance(returned, list | tuple) and any(isinstance(r, Command) for r in returned)
    parts = returned if mixed else (returned,)
    if leaving := [p for p in parts if isinstance(p, Command) and p.graph == Command.PARENT]:
        raise ParentCommand(handoffs.joined(leaving))
    writes: list[Write] = []
    goto: list[Target] = []
    for part in parts:
        if isinstance(part, Send):
            goto += targets(plan, node.name, part)
        elif not isinstance(part, Command):
            writes += _known(plan, node, _pairs(plan, node, part))
        else:
            writes += command_writes(plan, node, part)
            goto += targets(plan, node.name, part.goto)
    return writes, goto


def command_writes(plan: Plan, node: Node, command: Command[Any]) -> list[Write]:
    if parts := handoffs.parts_of(command):
        writes = [write for part in parts for write in command_writes(plan, node, part)]
        return handoffs.last_wins(plan, writes)
    update = command.update
    if isinstance(update, dict) and plan.state.bare and ROOT in update:
        update = list(update.items())
    is_pairs = isinstance(update, list | tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in update
    )
    return _known(plan, node, update if is_pairs else _pairs(plan, node, update))


def _pairs(plan: Plan, node: Node, update: Any) -> Iterable[Write]:
    if update is None:
        return ()
    if plan.state.bare:
        return [(ROOT, update)]
    if isinstance(update, dict):
        return update.items()
    if fields := annotations_of(type(update)):
        # Fields of other schemas are no typos, so they are dropped without a warning.
        names = [name for name in fields if name in plan.writable and hasattr(update, name)]
        return [(name, getattr(update, name)) for name in names if not _unset(update, name)]
    who = "The input is" if node.name == START else f"Node {node.name!r} returned"
    raise InvalidUpdateError(
        f"Expected dict, got {update!r:.200}. {who} a {type(update).__name__}; it must be a dict "
        "of state keys, a state object, a Command or None."
    )


def _unset(update: Any, name: str) -> bool:
    """Whether a pydantic field holds None only because nobody gave it a value."""
    return (
        is_pydantic(type(update))
        and getattr(update, name) is None
        and type(update).model_fields[name].default is None
        and name not in update.model_fields_set
    )


def _known(plan: Plan, node: Node, pairs: Iterable[Write]) -> list[Write]:
    allowed = plan.input_keys if node.name == START else plan.writable
    writes = []
    for pair in pairs:
        if pair[0] in allowed:
            writes.append(pair)
        elif node.name != START:
            _point_out(plan, node, pair[0])
    return writes


def _point_out(plan: Plan, node: Node, key: Any) -> None:
    expected = key == INTERRUPT or any(key == name for name, _ in node.view.managed)
    # A subgraph returns its private keys too, by design.
    if expected or node.is_graph or (node.name, key) in plan.warned:
        return
    plan.warned.add((node.name, key))
    warnings.warn(
        f"Node {node.name!r} wrote to {key!r}, which is no key of the state, so the write is "
        f"dropped. {nearest(key, plan.writable)}",
        stacklevel=2,
    )


def targets(plan: Plan, source: str, given: Any) -> list[Target]:
    """The nodes and Sends in `given`, checked against the graph."""
    found: list[Target] = []
    for target in handoffs.listed(given):
        is_send = isinstance(target, Send)
        name = target.node if is_send else target
        if isinstance(name, str) and name in plan.nodes and name != plan.entry:
            found.append(target if is_send else plan.nodes[name].name)
        elif is_send and name == END:
            raise InvalidUpdateError(f"{source!r} cannot Send to END. Return END itself instead.")
        elif name != END:
            known = [*(n for n in plan.nodes if n != plan.entry), END]
            raise UnknownNodeError(
                f"{source!r} routes to {name!r}, which is not a valid destination in this graph. "
                + nearest(name, known)
            )
    return found


def routed(plan: Plan, node: Node, router: Router, choice: Any) -> Sequence[Target]:
    if type(choice) is str:
        if choice not in router.chosen:
            name = _mapped(node, router, choice) if router.ends else choice
            router.chosen[choice] = targets(plan, node.name, name)
        return router.chosen[choice]
    if router.ends:
        choices = choice if isinstance(choice, list | tuple) else (choice,)
        choice = [c if isinstance(c, Send) else _mapped(node, router, c) for c in choices]
    return targets(plan, node.name, choice)


class _UnmappedRouteError(UnknownNodeError, KeyError):
    __str__ = Exception.__str__


def _mapped(node: Node, router: Router, choice: Any) -> str:
    assert router.ends is not None
    try:
        return router.ends[choice]
    except KeyError:
        raise _UnmappedRouteError(
            f"Router {router.name!r} of {node.name!r} returned {choice!r}, which its path map "
            f"lacks. {nearest(choice, map(str, router.ends))}"
        ) from None
