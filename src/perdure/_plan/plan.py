"""A compiled graph as the engine reads it. Once built, a plan only gains memos."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure._model.cached import cached_property
from perdure._model.channels import BaseChannel, Reducer
from perdure._model.fingerprints import fingerprint
from perdure._model.ids import digest
from perdure._model.limits import Limit
from perdure._model.managed import ManagedValueSpec
from perdure._model.policies import CachePolicy, RetryPolicy, TimeoutPolicy, TracePolicy
from perdure._model.records import Frontier, GraphIdentity, Target, Write
from perdure._plan.actions import Action, hints_of
from perdure._plan.discovery import classes_in, subgraph_in


@dataclass(slots=True, eq=False, repr=False)
class View:
    """The part of the state that a node, a router or the caller sees."""

    keys: tuple[str, ...]
    bare: bool = False  # the value of its one key, not a dict
    managed: tuple[tuple[str, ManagedValueSpec], ...] = ()
    construct: Callable[[dict[str, Any]], Any] | None = None
    plain: bool = field(init=False)  # nothing is added to the values, or made of them

    def __post_init__(self) -> None:
        self.plain = not self.managed and self.construct is None


_NO_VIEW = View(())


@dataclass(slots=True, eq=False, repr=False)
class Router:
    name: str
    action: Action
    view: View
    ends: Mapping[Hashable, str] | None
    open: bool  # it names no schema, so it also sees what its node returned outside the state
    chosen: dict[str, list[Target]] = field(default_factory=dict)  # see `results.routed`


class Join(NamedTuple):
    key: str
    sources: frozenset[str]
    target: str


@dataclass(eq=False, repr=False)
class Node:
    name: str
    action: Action | None  # None for START, which passes the input on
    view: View = _NO_VIEW
    edges: tuple[str, ...] = ()
    joins: tuple[Join, ...] = ()  # those that it is a source of
    routers: tuple[Router, ...] = ()
    defer: bool = False
    triggers: tuple[str, ...] = ()  # LangGraph's names for what starts it, shown in streams
    metadata: Mapping[str, Any] | None = None
    retry: tuple[RetryPolicy, ...] = ()
    cache: CachePolicy | None = None
    timeout: TimeoutPolicy | None = None
    trace: TracePolicy | None = None
    limits: tuple[Limit, ...] = ()
    handler: Node | None = None
    writes_of: Callable[[Any], list[Write]] | None = None  # if it returns no state update
    unpacks: bool = False  # its input is (args, kwargs)
    hidden: bool = False  # it shows in no stream of tasks or updates
    successors: dict[Any, Frontier] = field(default_factory=dict)  # see `frontier.after`

    def __post_init__(self) -> None:
        self.plain = not (self.retry or self.handler or self.cache or self.limits)  # one attempt
        is_bare = not (self.unpacks or self.timeout)
        self.function = self.action.plain if self.action and is_bare else None  # of its input alone
        self.passive = self.action is None and not self.routers  # none of the user's code runs

    @property
    def is_graph(self) -> bool:
        return self.action is not None and hasattr(type(self.action.source), "_is_graph")

    @cached_property
    def identity(self) -> str:
        """Tells its callable from every other, as that was when first asked."""
        return fingerprint(self.action and self.action.source)

    @cached_property
    def subgraph(self) -> Any:
        """The graph that this node is, or visibly calls."""
        return subgraph_in(self.action.source) if self.action else None


@dataclass(eq=False, repr=False)
class Plan:
    name: str | None
    nodes: Mapping[str, Node]  # in the order added
    entry: str  # the node that takes the run's input
    state: View  # what snapshots and streams show
    output: View  # what `invoke` returns
    writable: frozenset[str]
    input_keys: frozenset[str] = frozenset()
    joins: Mapping[str, Join] = field(default_factory=dict)
    reducers: Mapping[str, Reducer] = field(default_factory=dict)
    empties: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    defaults: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    channels: Mapping[str, BaseChannel] = field(default_factory=dict)  # neither plain nor reduced
    untracked: frozenset[str] = frozenset()
    context_schema: Any = None
    input_type: Any = Any
    output_type: Any = Any
    schemas: tuple[Any, ...] = ()
    is_entrypoint: bool = False  # its tasks stream while the node that called them runs
    reach: Mapping[str, frozenset[str]] | None = None  # if it is eager: what can follow each node
    version: str | None = None
    migrations: Mapping[str | None, Callable[[Any], Any]] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)  # from old names to nodes
    former_labels: tuple[str, ...] = ()  # of its threads in format 1
    made_of: Any = None  # what tells it from other graphs, if that is not its nodes
    target: str | None = None  # what a command line or a server knows it as
    warned: set[tuple[str, Any]] = field(default_factory=set)  # unknown keys pointed out so far

    def node(self, name: str) -> Node:
        """The named node, or a stand-in, so that a thread of other code can still be read."""
        return self.nodes.get(self.renamed.get(name, name)) or Node(name, None)

    @cached_property
    def defers(self) -> bool:
        return any(node.defer for node in self.nodes.values())

    @cached_property
    def stamps(self) -> Mapping[str, Callable[[Any, bool], Any]]:
        return {key: r._stamp for key, r in self.reducers.items() if hasattr(r, "_stamp")}

    @cached_property
    def label(self) -> str:
        """What its threads are listed under: its name or, without one, its shape."""
        return self.name or self._shape(self.nodes)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """`label`, and what it has been."""
        return (*([self.name] if self.name else self.shapes), *self.former_labels)

    @cached_property
    def shapes(self) -> tuple[str, ...]:
        """A digest of its node names and state keys, now and before the nodes were renamed."""
        former = {new: old for old, new in self.renamed.items()}
        namings = (self.nodes, [former.get(name, name) for name in self.nodes])
        return tuple(dict.fromkeys(map(self._shape, namings)))

    def _shape(self, nodes: Iterable[str]) -> str:
        return "#" + digest(repr((sorted(nodes), sorted(self.writable))))[:12]

    @cached_property
    def identity(self) -> GraphIdentity:
        from perdure._plan.identity import identity_of

        return identity_of(self)

    def _identified_by(self) -> Any:
        return self.made_of or [
            (
                [part.action.source for part in (node, node.handler) if part and part.action],
                [node.name, node.edges, [join.key for join in node.joins]],
                [(router.action.source, router.ends) for router in node.routers],
            )
            for node in self.nodes.values()
        ]

    @cached_property
    def classes(self) -> Mapping[str, type]:
        annotations = [*self.schemas, self.context_schema]
        inner: dict[str, type] = {}
        for node in self.nodes.values():
            if node.action:
                annotations += hints_of(node.action.source).values()
                if node.is_graph:
                    inner |= node.action.source._plan.classes
        return inner | classes_in(annotations)
