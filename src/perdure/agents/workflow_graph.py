"""Compiles a workflow to a state graph that has the same nodes and edges.

A node leaves its value on each edge that it takes, and the edge's target takes it from there. A
join is a deferred node: it wakes when nothing else can run, which is how it knows that the
branches that have not arrived were skipped.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextlib import suppress
from contextvars import copy_context
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Annotated, Any, NamedTuple, NotRequired

from typing_extensions import TypedDict

from perdure._api.builder import StateGraph
from perdure._api.graph import AnyGraph
from perdure._drive import children, task_config
from perdure._drive.scope import current_scope
from perdure._io import background
from perdure._io.driver import Driver
from perdure._langchain.pair import both_forms
from perdure._model.constants import END, MISSING, START
from perdure._model.control import Command, Overwrite, overwritten
from perdure._model.errors import GraphRecursionError, nearest
from perdure._plan.actions import Action
from perdure.agents.context import RUN_KEY
from perdure.agents.events import EventKind, emit
from perdure.agents.state import USAGE_KEY, add_usage
from perdure.agents.workflow_wiring import Edge, Wiring

Step = Callable[..., Coroutine[Any, Any, Any]]  # whose first parameter is the driver

GATHER = "__output__"  # the join in front of END, if branches can reach END side by side


class Input(TypedDict):
    input: Any
    run_options: NotRequired[dict[str, Any]]


class Output(TypedDict):
    output: Any


class State(Input, Output):
    run_context: dict[str, Any]
    model_usage: Annotated[dict[str, Any], add_usage]
    visited: Annotated[list[str], operator.add]
    per_step: Annotated[dict[str, Any], operator.or_]  # what each node last returned
    # By edge. A value waits until its step's number is in `taken`; a newer one replaces it.
    sent: Annotated[dict[str, tuple[int, Any]], operator.or_]
    taken: Annotated[dict[str, int], operator.or_]


class Router(NamedTuple):
    action: Action
    routes: Mapping[Hashable, str]
    default: str | None

    @property
    def ends(self) -> dict[Hashable, str]:
        return {**self.routes, **({"(default)": self.default} if self.default else {})}


@dataclass
class Design:
    """What a workflow has been told."""

    name: str
    max_steps: int
    is_named: bool
    nodes: dict[str, Callable[[], Action]] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)  # those that are always taken
    routers: dict[str, Router] = field(default_factory=dict)
    declared: list[Edge] = field(default_factory=list)  # edges and routes, in order


def compile_design(design: Design, **options: Any) -> AnyGraph:
    flow = _Flow(design)
    builder = StateGraph(State, input_schema=Input, output_schema=Output)
    for name in (*design.nodes, *([GATHER] if flow.gathers else ())):
        builder.add_node(name, flow.visit, input_schema=State, defer=name in flow.wiring.joins)
        builder.nodes[name].runnable = flow.action(name, partial(flow.visit, name))
    for source, target in flow.edges:
        builder.add_edge(source, target)
    for source, router in design.routers.items():
        ends = {_label(choice): flow.renamed(end) for choice, end in router.ends.items()}
        builder.add_conditional_edges(source, _chosen, ends)
    graph = builder.compile(name=design.name if design.is_named else None, **options)
    graph.name, graph._plan.made_of = design.name, design
    graph._plan.former_labels = () if design.is_named else (design.name,)
    # As in an entrypoint, START runs code: it clears what an earlier run of the session left.
    graph._plan.nodes[START].action = flow.action(START, flow.begin)
    graph._plan.nodes[START].passive = False
    return graph


def _chosen(state: Any) -> Any:
    """The user's router has run in the node, which had to know where to leave its value."""
    return []


def _label(choice: Any) -> str:
    return str(choice.value if isinstance(choice, Enum) else choice)


def _literal(value: Any) -> Any:
    """A dict that happens to spell an `Overwrite` is still only a value."""
    return value if overwritten(value) is MISSING else Overwrite(value)


class _Flow:
    def __init__(self, design: Design) -> None:
        self.name, self.max_steps = design.name, design.max_steps
        self.nodes = {name: make() for name, make in design.nodes.items()}
        self.routers = dict(design.routers)
        leaving = {source for source, _ in design.declared}
        last = [(name, END) for name in design.nodes if name not in leaving]
        declared = list(dict.fromkeys([*design.declared, *last]))
        _check(design, Wiring(declared))
        branches = [*(source for source, _ in design.edges), *design.routers]
        forks = len(set(branches)) < len(branches)
        self.gathers = forks and sum(target == END for _, target in declared) > 1
        final = [(GATHER, END)] if self.gathers else []
        self.edges = [*((s, self.renamed(t)) for s, t in [*design.edges, *last]), *final]
        self.wiring = Wiring([*((s, self.renamed(t)) for s, t in declared), *final])

    def renamed(self, target: str) -> str:
        return GATHER if target == END and self.gathers else target

    def action(self, name: str, step: Step) -> Action:
        """Sync or async, as the user's code for this node is."""
        router = self.routers.get(name)
        parts = [part for part in (self.nodes.get(name), router and router.action) if part]
        return sync_or_async(parts[0].source if parts else step, step, *parts)

    async def begin(self, io: Driver, given: Any) -> Command[Any]:
        given = given if isinstance(given, dict) and "input" in given else {"input": given}
        value, scope = given["input"], current_scope(START)
        context = {**(given.get("run_options") or {}), "run_id": scope.effect_key}
        scope.send([(RUN_KEY, context)])  # now, for a router at START to see
        sent, goto, output = await self._leave(io, START, value, 0)
        fresh = {"visited": [], "per_step": {}, "sent": sent, "taken": {}, USAGE_KEY: {}}
        update: dict[str, Any] = {key: Overwrite(start) for key, start in fresh.items()}
        update |= {"input": _literal(value), "output": None}
        scope.send((update | output).items())  # what START returns may hold only input keys
        return Command(goto=goto)

    async def visit(self, name: str, io: Driver, state: State) -> Command[Any] | None:
        arrived, is_join = self._waiting(name, state), name in self.wiring.joins
        if not arrived:  # an earlier run of the session left it triggered
            return None
        if is_join:
            holding = [join for join in self.wiring.joins if self._waiting(join, state)]
            if name not in self.wiring.ready(holding):
                return Command(goto=name)
        values = [value for _, value in arrived.values()]
        taken = {edge: number for edge, (number, _) in arrived.items()}
        given = values if len(values) > 1 or (is_join and name != GATHER) else values[0]
        if name == GATHER:
            return Command(update={"output": _literal(given), "taken": taken})
        if (number := len(state["visited"]) + 1) > self.max_steps:
            raise GraphRecursionError(
                f"Workflow {self.name!r} has run {self.max_steps} nodes without ending, and is at "
                f"{name!r}. Check the routers of its loops, or pass Workflow a larger max_steps."
            )
        await emit(io, EventKind.WORKFLOW_STEP_STARTED, node=name, input=given)
        value = await self._run(io, name, given)
        await emit(io, EventKind.WORKFLOW_STEP_COMPLETED, node=name, output=value)
        sent, goto, output = await self._leave(io, name, value, number)
        update = {"visited": [name], "per_step": {name: value}, "sent": sent, "taken": taken}
        return Command(update=update | output, goto=goto)

    def _waiting(self, name: str, state: State) -> dict[str, tuple[int, Any]]:
        sent, taken = state["sent"], state["taken"]
        edges = (f"{source}:{name}" for source in self.wiring.sources[name])
        return {e: sent[e] for e in edges if e in sent and sent[e][0] != taken.get(e)}

    async def _run(self, io: Driver, name: str, given: Any) -> Any:
        node = self.nodes[name]
        if name not in self.routers:
            return await call(node, io, given)
        # Recorded on its own, so that a router that fails or asks does not make it run again.
        alone = sync_or_async(node.source, partial(call, node, value=given), node)
        scope = current_scope(name)
        return (await children.gather(scope, io, scope.config(), [(name, alone)]))[0]

    async def _leave(
        self, io: Driver, name: str, value: Any, number: int
    ) -> tuple[dict[str, tuple[int, Any]], list[str], dict[str, Any]]:
        """The values for its edges, where its router goes, and the output if it reaches END."""
        chosen = [self.renamed(await self._route(io, name, value))] if name in self.routers else []
        targets = [*(target for source, target in self.edges if source == name), *chosen]
        sent = {f"{name}:{target}": (number, value) for target in targets if target != END}
        goto = [target for target in chosen if target != END]
        return sent, goto, {"output": _literal(value)} if END in targets else {}

    async def _route(self, io: Driver, name: str, value: Any) -> str:
        action, routes, default = self.routers[name]
        choice = await call(action, io, value)
        by_label = {_label(key): target for key, target in routes.items()}
        target = routes.get(choice) if isinstance(choice, Hashable) else None
        if (target := target or by_label.get(_label(choice)) or default) is None:
            raise ValueError(
                f"The router after {name!r} in workflow {self.name!r} returned {choice!r:.100}, "
                f"which is none of its routes. {nearest(_label(choice), by_label)} "
                "add_router takes a `default` for other values."
            )
        return target


def _check(design: Design, wiring: Wiring) -> None:
    where = f"Workflow {design.name!r}"
    for name in (name for edge in wiring.edges for name in edge):
        if name not in design.nodes and name not in (START, END):
            raise ValueError(f"{where} has no node {name!r}. {nearest(name, design.nodes)}")
    if wiring.reached == {START}:
        raise ValueError(f"{where} has no first node. Call add_edge(START, name).")
    if lost := [name for name in design.nodes if name not in wiring.reached]:
        raise ValueError(f"{where} never reaches {lost} from START. Add an edge or a route there.")


def sync_or_async(source: Any, step: Step, *parts: Action) -> Action:
    """`step` for each driver that the `parts` that it calls can run under."""
    func, afunc = both_forms(step)
    is_sync = all(part.func for part in parts)
    is_async = not parts or any(part.afunc for part in parts)
    return Action(source, func if is_sync else None, afunc if is_async else None)


async def call(action: Action, io: Driver, value: Any) -> Any:
    """With `runtime`, `config`, `store` or `writer`, if it has such parameters."""
    injected = (
        task_config.injected(current_scope("a workflow's node"), action, 1) if action.wants else {}
    )
    # A copy, since other branches and `per_step` hold the value too.
    with suppress(TypeError, RecursionError):
        value = deepcopy(value)
    result = await io.call(action, copy_context(), (value,), injected, None)
    if not inspect.isawaitable(result):  # as it is from a lambda around an async function
        return result
    return await result if io.is_async else background.block_on(result)
