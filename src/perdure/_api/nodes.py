"""`graph.nodes`: a compiled graph's nodes, to inspect or to try one by one."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING, Any

from perdure._model.constants import END
from perdure._model.records import Write
from perdure._model.snapshots import Config
from perdure._plan.actions import action_of, is_runnable
from perdure._plan.plan import Node, Plan, View

if TYPE_CHECKING:
    from perdure._api.graph import AnyGraph


class PregelNode:
    def __init__(self, node: Node, graph: AnyGraph) -> None:
        self._node, self._graph = node, graph
        self.channels = list(node.view.keys)
        self.triggers = list(node.triggers)
        self.metadata = node.metadata
        self.retry_policy = node.retry or None
        self.cache_policy = node.cache
        self.timeout = node.timeout

    @property
    def bound(self) -> Any:
        """The node as a Runnable that returns what the node does."""
        from perdure._api.graph import Pregel

        action = self._node.action or action_of(lambda input: input)
        if is_runnable(action.source):
            return action.source
        name, whole = self._node.name, View((END,), bare=True)
        alone = Node(name, action, writes_of=_returned)
        schema = self._graph.context_schema
        plan = Plan(
            name, {name: alone}, name, whole, whole, frozenset([END]), context_schema=schema
        )
        graph: AnyGraph = Pregel(plan=plan, store=self._graph.store)
        return graph.copy({"func": action.func, "afunc": action.afunc})

    @property
    def subgraphs(self) -> list[AnyGraph]:
        return [self._node.subgraph] if self._node.subgraph else []

    def copy(self, update: dict[str, Any]) -> PregelNode:
        twin = copy(self)
        twin.__dict__.update(update)
        return twin

    def invoke(self, input: Any, config: Config | None = None, **kwargs: Any) -> Any:
        """Run this node alone, with no checkpoints and no edges."""
        return self.bound.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: Config | None = None, **kwargs: Any) -> Any:
        return await self.bound.ainvoke(input, config, **kwargs)


def _returned(value: Any) -> list[Write]:
    return [(END, value)]
