"""The graphs that are served, each either made once or made by a factory for every use."""

from __future__ import annotations

import asyncio
import inspect
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from perdure._api.builder import StateGraph
from perdure._api.graph import AnyGraph, Pregel
from perdure._api.wrappers import wraps_a_graph
from perdure._model.constants import CONF
from perdure._model.hints import signature_of
from perdure._project.errors import UsageError
from perdure._project.tracebacks import cause_of


@dataclass
class Served:
    id: str
    graph: AnyGraph | None  # as it was compiled
    factory: Callable[..., Any] | None = None
    description: str | None = None

    def __post_init__(self) -> None:
        self.labelled = None if self.graph is None else self._labelled(self.graph)

    @property
    def own_labels(self) -> tuple[str, ...]:
        """What it goes by outside the server, the present label first. All factories look alike."""
        return ("",) if self.graph is None else (self.graph._plan.label, *self.graph._plan.labels)

    def unlabelled(self) -> Served:
        """The same, for threads that go by the graph's own label."""
        plain = copy(self)
        plain.labelled = self.graph
        return plain

    @classmethod
    def of(cls, id: str, found: Any, target: str = "", description: Any = None) -> Served:
        text = None if description is None else str(description)
        try:
            if (graph := _compiled(found)) is not None:
                if target and not graph._plan.target:
                    graph._plan.target = _spelled_alike(target)
                return cls(id, graph, None, text)
        except Exception as error:
            raise UsageError(f"{target or id} does not compile: {cause_of(error)}") from None
        if not callable(found) or len(_parameters(found)) > 2:
            raise UsageError(
                f"{target or id} is of type {type(found).__name__}, and neither a graph nor a "
                "function that makes one from a config, a runtime, both or nothing."
            )
        return cls(id, None, found, text)

    def _labelled(self, graph: AnyGraph) -> AnyGraph:
        """Its threads go by its id, which outlasts any change to its nodes."""
        if graph._plan.name == self.id:
            return graph
        return graph.copy({"_plan": replace(graph._plan, name=self.id)})

    @asynccontextmanager
    async def opened(
        self, saver: Any, store: Any, config: dict[str, Any], purpose: str, context: Any = None
    ) -> AsyncIterator[AnyGraph]:
        """The graph on the server's saver and store. `purpose` is the SDK's `access_context`."""
        async with AsyncExitStack() as stack:
            graph = self.labelled
            if graph is None:
                graph = self._labelled(await self._made(stack, config, store, purpose, context))
            yield graph.copy({"checkpointer": saver, "store": store})

    async def _made(self, stack: AsyncExitStack, config: dict[str, Any], *rest: Any) -> AnyGraph:
        assert self.factory is not None
        call = signature_of(self.factory).bind_partial()
        for one in _parameters(self.factory):
            wants_runtime = "Runtime" in str(one.annotation) or one.name == "runtime"
            call.arguments[one.name] = _runtime(config, *rest) if wants_runtime else config
        made = await asyncio.to_thread(self.factory, *call.args, **call.kwargs)
        if inspect.isawaitable(made):
            made = await made
        if hasattr(made, "__aenter__"):
            made = await stack.enter_async_context(made)
        elif hasattr(made, "__enter__"):
            made = stack.enter_context(made)
        if (graph := _compiled(made)) is None:
            raise TypeError(f"The factory of graph {self.id!r} returned {made!r:.100}, no graph.")
        return graph


def by_label(served: Iterable[Served]) -> dict[str, AnyGraph]:
    """By the labels that scripts and the server give. One that two graphs share tells neither."""
    found: dict[str, dict[int, AnyGraph]] = {}
    for graph in (graph for one in served for graph in (one.graph, one.labelled) if graph):
        for label in graph._plan.labels:
            found.setdefault(label, {})[id(graph._plan)] = graph
    return {label: graphs.popitem()[1] for label, graphs in found.items() if len(graphs) == 1}


def _spelled_alike(target: str) -> str:
    """The same for `./shop/app.py:graph` and `shop.app:graph`."""
    source, _, name = target.rpartition(":")
    module = os.path.relpath(source).removesuffix(".py") if source.endswith(".py") else source
    return f"{module.replace(os.sep, '.')}:{name}"


def _compiled(found: Any) -> AnyGraph | None:
    if isinstance(found, StateGraph):
        return found.compile()
    if isinstance(found, Pregel):
        return found
    return found.graph if wraps_a_graph(found) else None


def _parameters(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that the server fills in."""
    every = signature_of(factory).parameters.values()
    named = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return [one for one in named if _is_filled(one, alone=len(named) == 1)]


def _is_filled(parameter: inspect.Parameter, alone: bool) -> bool:
    """One with a default is left to it, unless it can be meant for a config or a runtime."""
    if parameter.default is parameter.empty or parameter.name in ("config", "runtime"):
        return True
    hint = "Any" if parameter.annotation is parameter.empty else str(parameter.annotation)
    if re.search("RunnableConfig|Runtime", hint):
        return True
    may_be_config = re.search("Any|[Dd]ict|Mapping", hint) is not None
    return alone and may_be_config and parameter.default in (None, {})


def _runtime(config: dict[str, Any], store: Any, purpose: Any, context: Any) -> Any:
    from langgraph_sdk.runtime import _ExecutionRuntime, _ReadRuntime

    user = config[CONF].get("langgraph_auth_user")
    if purpose == "threads.create_run":
        return _ExecutionRuntime(access_context=purpose, user=user, store=store, context=context)
    return _ReadRuntime(access_context=purpose, user=user, store=store)
