"""`StateGraph`: declares a graph's nodes and edges."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, Self

from perdure._api import calls, hook
from perdure._api.graph import Breakpoints, CompiledStateGraph
from perdure._model.channels import DeltaChannel
from perdure._model.constants import END, START
from perdure._model.deprecation import (
    LangGraphDeprecatedSinceV10,
    ignored_arguments,
    renamed_argument,
)
from perdure._model.generics import ContextT, InputT, OutputT, StateT
from perdure._model.limits import Limits
from perdure._model.policies import CachePolicy, RetryPolicy, Timeout, TimeoutPolicy, TracePolicy
from perdure._plan import actions, compiler
from perdure._plan.reach import reach_of
from perdure._plan.specs import Blueprint, BranchSpec, StateNodeSpec

if TYPE_CHECKING:
    from perdure._model.budgets import Budget


class StateGraph(Blueprint, Generic[StateT, ContextT, InputT, OutputT]):
    """A graph whose nodes read a shared state and return updates to it.

    A schema is a TypedDict, a dataclass or a pydantic model. A key annotated as
    `Annotated[T, reducer]` combines its writes with `reducer(value, write)`.
    """

    def __init__(
        self,
        state_schema: type[StateT],
        context_schema: type[ContextT] | None = None,
        *,
        input_schema: type[InputT] | None = None,
        output_schema: type[OutputT] | None = None,
        **legacy: Any,
    ) -> None:
        since = LangGraphDeprecatedSinceV10
        super().__init__(
            state_schema,
            renamed_argument(legacy, "config_schema", "context_schema", context_schema, since),
            renamed_argument(legacy, "input", "input_schema", input_schema),
            renamed_argument(legacy, "output", "output_schema", output_schema),
        )
        ignored_arguments("StateGraph", legacy)
        self.compiled = False

    def add_node(
        self,
        node: Any,
        action: Any = None,
        *,
        defer: bool = False,
        metadata: dict[str, Any] | None = None,
        input_schema: Any = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Any = None,
        destinations: dict[str, str] | Sequence[str] | None = None,
        timeout: Timeout = None,
        trace_policy: TracePolicy | None = None,
        limit: Limits = None,
        **legacy: Any,
    ) -> Self:
        """Add `action` under the name `node`, or the callable `node` under its own name.

        A deferred node waits until no other node is left to run. `destinations` lists where the
        node's Commands may go, for drawings. Each attempt of the node is one call under `limit`.
        """
        retry_policy = renamed_argument(legacy, "retry", "retry_policy", retry_policy)
        input_schema = renamed_argument(legacy, "input", "input_schema", input_schema)
        ignored_arguments("add_node", legacy)
        if not isinstance(node, str):
            node, action = actions.name_of(node), node
        name = self._new_name(_plain(node))
        if action is None:
            raise ValueError(f"Node {name!r} has nothing to run. Call add_node(name, function).")
        schema = input_schema or actions.input_schema_of(action) or self.state_schema
        self._add_schema(schema)
        if destinations is None:
            destinations = actions.command_targets(action)
        self.nodes[name] = StateNodeSpec(
            runnable=_runnable(action),
            input_schema=schema,
            metadata=metadata,
            ends=destinations if isinstance(destinations, dict) else tuple(destinations),
            defer=defer,
            retry_policy=retry_policy,
            cache_policy=cache_policy,
            timeout=TimeoutPolicy.coerce(timeout),
            error_handler=error_handler and _runnable(error_handler),
            trace_policy=trace_policy,
            limits=calls.checked_limits(limit),
        )
        return self

    def _new_name(self, name: str) -> str:
        if name in self.nodes:
            raise ValueError(f"Node `{name}` already present. Give each node a name of its own.")
        if name in (START, END, ""):
            raise ValueError(f"Node `{name}` is reserved. Choose another name.")
        for character in "|:":
            if character in name:
                raise ValueError(
                    f"{character!r} is a reserved character, so {name!r} cannot name a node."
                )
        return name

    def set_node_defaults(
        self,
        *,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        error_handler: Any = None,
        timeout: Timeout = None,
    ) -> Self:
        """Policies for every node that has none of its own. Subgraphs do not inherit them."""
        defaults = self.node_defaults
        defaults.retry_policy = retry_policy or defaults.retry_policy
        defaults.cache_policy = cache_policy or defaults.cache_policy
        defaults.timeout = TimeoutPolicy.coerce(timeout) or defaults.timeout
        if error_handler is not None:
            defaults.error_handler = _runnable(error_handler)
        return self

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """Run `end_key` after `start_key` or, given a list, once all of them have run."""
        starts = tuple(map(_plain, [start_key] if isinstance(start_key, str) else start_key))
        if END in starts:
            raise ValueError("END cannot be a start node.")
        if end_key == START:
            raise ValueError("START cannot be an end node.")
        if isinstance(start_key, str):
            self.edges.add((starts[0], _plain(end_key)))
            return self
        for name in (*starts, end_key):
            if name not in self.nodes and name != END:
                raise ValueError(f"Need to add_node `{name}` first, before a join names it.")
        self.waiting_edges.add((starts, _plain(end_key)))
        return self

    def add_conditional_edges(
        self, source: str, path: Any, path_map: Mapping[Any, str] | Sequence[str] | None = None
    ) -> Self:
        """After `source`, run what `path(state)` returns: names, Sends, or keys of `path_map`."""
        source, name = _plain(source), actions.name_of(path)
        name = "condition" if name == "<lambda>" else name
        if name in self.branches.get(source, ()):
            raise ValueError(f"Branch with name `{name}` already exists for node `{source}`.")
        if path_map is None:
            path_map = actions.literal_returns(path) or None
        ends: dict[Hashable, str] | None = None
        if isinstance(path_map, Mapping):
            ends = {choice: _plain(end) for choice, end in path_map.items()}
        elif path_map is not None:
            ends = {end: _plain(end) for end in path_map}
        if (schema := actions.input_schema_of(path)) is not None:
            self._add_schema(schema)
        self.branches[source][name] = BranchSpec(_runnable(path), ends, schema)
        return self

    def add_sequence(self, nodes: Sequence[Any]) -> Self:
        """Add callables or (name, callable) pairs, each with an edge to the next."""
        if not nodes:
            raise ValueError("Sequence requires at least one node.")
        previous = None
        for node in nodes:
            name, action = node if isinstance(node, tuple) else (actions.name_of(node), node)
            self.add_node(name, action)
            if previous is not None:
                self.add_edge(previous, name)
            previous = name
        return self

    def set_entry_point(self, key: str) -> Self:
        """Makes this node run first, as `add_edge(START, key)` does."""
        return self.add_edge(START, key)

    def set_conditional_entry_point(
        self, path: Any, path_map: Mapping[Any, str] | Sequence[str] | None = None
    ) -> Self:
        """Lets a router choose the first nodes: `add_conditional_edges(START, ...)`."""
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        """Ends a branch after this node, as `add_edge(key, END)` does."""
        return self.add_edge(key, END)

    def validate(self, interrupt: Sequence[str] | None = None) -> Self:
        """Checks the nodes, edges and breakpoints as `compile` does, and raises on a fault."""
        compiler.validate(self, interrupt or ())
        self.compiled = True
        return self

    def compile(
        self,
        checkpointer: Any = None,
        *,
        cache: Any = None,
        store: Any = None,
        interrupt_before: Breakpoints | None = None,
        interrupt_after: Breakpoints | None = None,
        debug: bool = False,
        name: str | None = None,
        transformers: Any = None,
        budget: Budget | None = None,
        eager: bool = False,
        record: bool | None = None,
        version: str | None = None,
        migrations: Mapping[Any, Callable[[dict[str, Any]], dict[str, Any]]] | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> CompiledStateGraph[StateT, ContextT, InputT, OutputT]:
        """Check the graph, and make it runnable.

        With a saver as `checkpointer` every step is stored. For a subgraph, None uses the
        caller's saver afresh for each call, True keeps its state across calls, and False stores
        nothing. `transformers` serve only version 3 of `stream_events`, and are ignored.

        With `eager`, each parallel branch goes on without waiting for its siblings. With
        `record`, the calls of models, tools, effects and stores are kept, for replays.
        `version` is stored with each checkpoint. `migrations` upgrades the values of threads
        from earlier versions, and `renamed` maps the old names of nodes to their new ones.
        """
        self.validate()
        plan = compiler.versioned(compiler.compile_plan(self, name), version, migrations, renamed)
        plan.reach = reach_of(self, plan) if eager else None
        graph: CompiledStateGraph[StateT, ContextT, InputT, OutputT] = CompiledStateGraph(
            plan=plan,
            budget=budget,
            record=record,
            checkpointer=checkpointer,
            store=store,
            cache=cache,
            interrupt_before_nodes=interrupt_before or (),
            interrupt_after_nodes=interrupt_after or (),
            debug=debug,
        )
        for channel in self.channels.values():
            if isinstance(channel, DeltaChannel):
                vars(channel)["with_ids"] = hook.with_message_ids
        graph.builder = self
        graph.channels = {**self.channels, **self.managed}
        return graph


def _plain(name: Any) -> Any:
    return name.value if isinstance(name, Enum) else name


def _runnable(action: Any) -> Any:
    if actions.is_runnable(action):
        return action
    generates = inspect.isgeneratorfunction(action) or inspect.isasyncgenfunction(action)
    if generates or isinstance(action, dict):
        return hook.langchain().coerce_to_runnable(action)
    return actions.action_of(action)
