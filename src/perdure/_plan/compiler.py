"""Checks a blueprint, and resolves it into a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeGuard

from perdure._model.channels import (
    BaseChannel,
    BinaryOperatorAggregate,
    LastValue,
    UntrackedValue,
    empty_value,
)
from perdure._model.constants import END, MISSING, ROOT, START
from perdure._model.errors import nearest
from perdure._model.policies import TimeoutPolicy, retry_policies
from perdure._plan.actions import Action, action_of
from perdure._plan.plan import Join, Node, Plan, Router, View
from perdure._plan.schema import constructor_of, defaults_of
from perdure._plan.specs import Blueprint, StateNodeSpec

DEFAULT_HANDLER = "__default_error_handler__"


def validate(graph: Blueprint, breakpoints: Iterable[str] = ()) -> None:
    edges = [*graph.edges, *((s, end) for starts, end in graph.waiting_edges for s in starts)]
    sources = {start for start, _ in edges} | set(graph.branches)
    _require(graph, sources - {START}, "Found edge starting at unknown node {!r}.")
    if START not in sources:
        raise ValueError("Graph must have an entrypoint: add an edge from START to a node.")
    for start, branches in graph.branches.items():
        for name, branch in branches.items():
            where = f"At {start!r} node, {name!r} branch".replace("{", "{{").replace("}", "}}")
            ends = set((branch.ends or {}).values()) - {END}
            _require(graph, ends, where + " found unknown target {!r}.")
    targets = {end for _, end in edges}.union(*(spec.ends for spec in graph.nodes.values()))
    _require(graph, targets - {END}, "Found edge ending at unknown node `{}`.")
    _require(graph, breakpoints, "Interrupt node `{}` not found.")
    if graph.node_defaults.error_handler is not None and DEFAULT_HANDLER in graph.nodes:
        raise ValueError(f"The node name `{DEFAULT_HANDLER}` is taken by the default handler.")


def _require(graph: Blueprint, names: Iterable[str], problem: str) -> None:
    for name in sorted(names, key=str):
        if name not in graph.nodes:
            raise ValueError(f"{problem.format(name)} {nearest(name, graph.nodes)}")


def compile_plan(graph: Blueprint, name: str | None) -> Plan:
    joins = [
        Join(f"join:{'+'.join(starts)}:{end}", frozenset(starts), end)
        for starts, end in sorted(graph.waiting_edges)
        if end != END
    ]
    reduced = {k: c for k, c in graph.channels.items() if _only_reduces(c)}
    channels = {
        key: channel
        for key, channel in graph.channels.items()
        if key not in reduced and type(channel) is not LastValue
    }
    empties = {key: _empty_factory(channel.typ) for key, channel in reduced.items()}
    defaults = {k: f for schema in reversed(graph.schemas) for k, f in defaults_of(schema).items()}
    output_keys = tuple(key for key in graph.schemas[graph.output_schema] if key in graph.channels)
    return Plan(
        name=name,
        nodes={name: _node(graph, name, joins) for name in (START, *graph.nodes)},
        entry=START,
        state=_shown(tuple(graph.channels), graph.state_schema),
        output=_shown(output_keys, graph.output_schema),
        writable=frozenset(graph.channels),
        input_keys=frozenset(graph.schemas[graph.input_schema]).intersection(graph.channels),
        joins={join.key: join for join in joins},
        reducers={key: channel.operator for key, channel in reduced.items()},
        empties={key: factory for key, factory in empties.items() if factory},
        defaults={key: factory for key, factory in defaults.items() if key in reduced},
        channels=channels,
        untracked=frozenset(k for k, c in channels.items() if isinstance(c, UntrackedValue)),
        context_schema=graph.context_schema,
        input_type=graph.input_schema,
        output_type=graph.output_schema,
        schemas=tuple(graph.schemas),
    )


def versioned(plan: Plan, version: Any, migrations: Any, renamed: Any) -> Plan:
    """`plan`, with what it needs to go on with the threads of its earlier versions."""
    plan.version = None if version is None else str(version)
    plan.migrations = {k if k is None else str(k): f for k, f in (migrations or {}).items()}
    if plan.migrations and (version is None or plan.version in plan.migrations):
        raise ValueError(
            "`migrations` is keyed by the versions that threads come from, and needs a `version` "
            "that is none of them, as in compile(version='2', migrations={'1': function})."
        )
    if not all(map(callable, plan.migrations.values())):
        raise TypeError("Each migration must be a function from the old values to the new.")
    plan.renamed = {old: _renamed_to(plan, renamed, old) for old in renamed or ()}
    return plan


def _renamed_to(plan: Plan, renamed: Mapping[str, str], old: str) -> str:
    if old in plan.nodes:
        raise ValueError(f"`renamed` says that {old!r} is an old name, but a node still has it.")
    new = old
    for _ in renamed:  # it may have been renamed more than once
        new = renamed.get(new, new)
    if new not in plan.nodes:
        raise ValueError(
            f"`renamed` leads to {new!r}, which is no node. {nearest(new, plan.nodes)}"
        )
    return new


def _only_reduces(channel: BaseChannel) -> TypeGuard[BinaryOperatorAggregate[Any]]:
    """Whether the engine may call the channel's reducer, and skip the channel."""
    kind = type(channel)
    return kind is BinaryOperatorAggregate or "_only_reduces" in vars(kind)


def _empty_factory(annotation: Any) -> Callable[[], Any] | None:
    empty = empty_value(annotation)
    if type(empty) in (list, dict, set, int, str) and not empty:
        return type(empty)
    return None if empty is MISSING else partial(empty_value, annotation)


def _shown(keys: tuple[str, ...], schema: Any) -> View:
    return View(keys, bare=keys == (ROOT,), construct=constructor_of(schema))


def _view(graph: Blueprint, schema: Any) -> View:
    keys = graph.schemas[schema]
    return View(
        keys=tuple(name for name, key in keys.items() if isinstance(key, BaseChannel)),
        bare=list(keys) == [ROOT],
        managed=tuple((n, key) for n, key in keys.items() if not isinstance(key, BaseChannel)),
        construct=constructor_of(schema),
    )


def _action(runnable: Any) -> Action:
    return runnable if isinstance(runnable, Action) else action_of(runnable)


def _node(graph: Blueprint, name: str, joins: list[Join]) -> Node:
    spec = graph.nodes.get(name)
    schema = spec.input_schema if spec else graph.state_schema
    wiring: dict[str, Any] = {
        "view": _view(graph, schema),
        "edges": tuple(sorted(end for start, end in graph.edges if start == name and end != END)),
        "joins": tuple(join for join in joins if name in join.sources),
        "routers": tuple(
            Router(label, _action(path), _view(graph, own or schema), ends, own is None)
            for label, (path, ends, own) in graph.branches.get(name, {}).items()
        ),
    }
    if spec is None:
        return Node(START, None, triggers=(START,), hidden=True, **wiring)
    defaults, action = graph.node_defaults, _action(spec.runnable)
    return Node(
        name,
        action,
        defer=spec.defer,
        triggers=(f"branch:to:{name}", *(join.key for join in joins if join.target == name)),
        metadata=spec.metadata,
        retry=retry_policies(
            defaults.retry_policy if spec.retry_policy is None else spec.retry_policy
        ),
        cache=spec.cache_policy or defaults.cache_policy,
        timeout=checked_timeout(name, action, spec.timeout or defaults.timeout),
        trace=spec.trace_policy,
        limits=spec.limits,
        handler=_handler(graph, name, spec),
        **wiring,
    )


def _handler(graph: Blueprint, name: str, spec: StateNodeSpec) -> Node | None:
    defaults = graph.node_defaults
    handler = spec.error_handler or defaults.error_handler
    if handler is None:
        return None
    action = _action(handler)
    return Node(
        f"__error_handler__{name}" if spec.error_handler else DEFAULT_HANDLER,
        action,
        view=_view(graph, spec.input_schema),
        retry=retry_policies(defaults.retry_policy),
        timeout=defaults.timeout if action.afunc else None,
    )


def checked_timeout(
    name: str, action: Action, timeout: TimeoutPolicy | None
) -> TimeoutPolicy | None:
    if timeout is not None and action.afunc is None:
        raise ValueError(
            f"Timeouts are only supported for async nodes, because a thread cannot be stopped "
            f"safely. Make {name!r} an `async def`, or remove its timeout."
        )
    return timeout
