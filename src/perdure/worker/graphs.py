"""Which of a worker's graphs a thread belongs to."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from itertools import chain
from typing import Any, NamedTuple

from perdure._api.graph import AnyGraph
from perdure._model.records import ThreadInfo
from perdure._plan.discovery import subgraphs_in
from perdure._plan.identity import owner_among
from perdure._threads.spawning import as_child_of

logger = logging.getLogger("perdure.worker")

_LOOKALIKE = (
    "Thread {!r} is due, and was begun by a graph without a name that has the same nodes and keys "
    "as one of this worker's. That may be another graph or an earlier version, so the thread was "
    "left as it is. Give each graph a name with compile(name=...) or Agent(name=...). If the "
    "thread is this graph's, continue it once with invoke(None, config) or `perdure run`."
)


class Maker(NamedTuple):
    """A graph that is made anew for each run, from the worker's config and context for it."""

    label: str
    make: Callable[[dict[str, Any], Any], AbstractAsyncContextManager[AnyGraph]]


class KnownGraphs:
    """The worker's own and, for child threads alone, those that they name or have `spawned`."""

    def __init__(self, graphs: Iterable[AnyGraph | Maker], spawned: Mapping[str, AnyGraph]) -> None:
        self.given = list(graphs)
        parents = (one for one in self.given if not isinstance(one, Maker))
        self._of_children = {**dict(chain.from_iterable(map(_named_in, parents))), **spawned}
        self._makers = {one.label: one for one in self.given if isinstance(one, Maker)}
        self._graphs: dict[str, list[AnyGraph]] = {}
        for graph in (one for one in self.given if not isinstance(one, Maker)):
            # A graph that has been given a name goes on with the threads that it began without.
            for label in {*graph._plan.labels, *graph._plan.shapes}:
                self._graphs.setdefault(label, []).append(graph)
        self.labels = {*self._makers, *self._graphs, *self._of_children}
        self.has_unnamed = any(map(_is_unnamed, chain(*self._graphs.values())))
        self._told: set[str] = set()
        self._in_doubt: str | None = None

    def check_distinct(self) -> None:
        for label, graphs in self._graphs.items():
            plans = [graph._plan for graph in graphs if label in graph._plan.labels]
            seen: dict[str, Any] = {}
            for plan in plans:
                mark = (plan.target or plan.identity.digest) if label.startswith("#") else label
                if seen.setdefault(mark, plan.nodes) is not plan.nodes:
                    raise ValueError(
                        f"Two graphs go by {label!r}, so their threads cannot be told apart. "
                        "Give each a name of its own with compile(name=...)."
                    )

    def of(self, thread: ThreadInfo) -> AnyGraph | Maker | None:
        graphs = self._graphs.get(thread.graph, [])
        plan = owner_among([graph._plan for graph in graphs], thread)
        known = next((one for one in graphs if one._plan is plan), self._makers.get(thread.graph))
        return known or (self._of_children.get(thread.graph) if thread.parent else None)

    def owns(self, thread: ThreadInfo) -> bool:
        """Whether retention may delete it. That takes more than a shape."""
        if isinstance(known := self.of(thread), Maker | None):
            return known is not None
        return thread.identity is not None or thread.graph in known._plan.labels

    def leave(self, thread: ThreadInfo) -> None:
        """Say, once for each graph, that a thread with a known shape is not known to be ours."""
        if any(map(_is_unnamed, self._graphs.get(thread.graph, ()))):
            self._in_doubt = thread.thread_id
        if (kind := thread.identity.digest if thread.identity else thread.graph) not in self._told:
            self._told.add(kind)
            logger.warning(_LOOKALIKE.format(thread.thread_id))

    def raise_if_in_doubt(self) -> None:
        thread_id, self._in_doubt = self._in_doubt, None
        if thread_id is not None:
            raise ValueError(_LOOKALIKE.format(thread_id))


def _is_unnamed(graph: AnyGraph) -> bool:
    return not (graph._plan.name or graph._plan.target)


def _named_in(parent: AnyGraph) -> Iterator[tuple[str, AnyGraph]]:
    """The graphs with a name that its code refers to, at any depth."""
    queue, seen = [parent], {id(parent._plan)}
    for graph in queue:
        for action in (node.action for node in graph._plan.nodes.values() if node.action):
            for found in subgraphs_in(action.source, deep=True):
                if id(found._plan) not in seen:
                    seen.add(id(found._plan))
                    queue.append(found)
                    if found._plan.name and found is not action.source:
                        yield (
                            found._plan.name,
                            as_child_of(parent.checkpointer, parent.store, found),
                        )
