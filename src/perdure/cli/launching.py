"""Readies a target for `perdure run`, with what the server would give it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from perdure._api.graph import AnyGraph
from perdure._drive.opening import coerce_context
from perdure._model.budgets import Budget
from perdure._model.constants import CONF
from perdure._model.errors import StorageError
from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure._threads import diagnosis
from perdure.cli import budgeting, driving, graphs


@dataclass
class Launch:
    served: Served
    project: Project | None  # if the target is one of its graphs
    saver: Any
    thread_id: str
    continues: bool  # there is no new input

    @contextmanager
    def opened(
        self, context: Any, user_id: str | None, budget: Budget | None, is_async: bool | None
    ) -> Iterator[tuple[AnyGraph, driving.Drive]]:
        """The graph on the database, and what runs it. The arguments are the command's."""
        given, kept = self._last_call()
        with closing(asyncio.Runner()) as runner, ExitStack() as stack:
            if self.served.factory is None:
                graph = self._compiled()
            else:
                known, store = kept if context is None else context, self._store()
                making = graphs.for_running(self.served, self.saver, store, given, known)
                graph = stack.enter_context(graphs.entered(runner, self.served, making))
            if is_async is None:  # what a factory has opened may need its loop to turn
                is_async = self.served.factory is not None or driving.needs_async(graph)
            if context is None and not self.continues:
                context = _default_context(graph)
            budget = budget and budgeting.over(self._budget() or graph.budget, budget)
            call = {"config": {CONF: given}, "context": context, "user_id": user_id}
            loop = runner.get_loop() if is_async else None
            yield graph, driving.driver(graph, loop, **call, budget=budget)

    def _last_call(self) -> tuple[graphs.Config, Any]:
        """A command line has no config to give, so a thread goes on with the one that it had."""
        given: graphs.Config = {}
        context = None
        with suppress(StorageError):  # the run says so, if it needs what cannot be read
            if self.continues:
                given, context = graphs.last_call(self.saver._log, self.thread_id)
        given.pop("run_id", None)  # this is no run of the server's
        return {**given, "thread_id": self.thread_id}, context

    def _store(self) -> Any:
        return graphs.store_of(self.saver, self.project)

    def _compiled(self) -> AnyGraph:
        """A thread keeps its label, be that the graph's own or the name that it is served under."""
        served, info = self.served, self.saver._log.thread(self.thread_id)
        label = info and info.graph
        by_name = label == served.id or (self.project and label not in served.own_labels)
        graph = served.labelled if by_name else served.graph
        assert graph is not None
        graph = graph.copy({"checkpointer": self.saver})
        if self.project:
            return graph.copy({"store": self._store()})
        return graphs.with_store(graph, self._store())

    def _budget(self) -> Budget | None:
        spending = diagnosis.spending(self.saver._log, self.thread_id) if self.continues else {}
        return Budget(**stored) if (stored := spending.get("budget")) else None


def _default_context(graph: AnyGraph) -> Any:
    """The schema's defaults, if it has one for every field."""
    with suppress(TypeError, ValueError):
        if (schema := graph._plan.context_schema) is not None:
            return coerce_context(schema, {})
    return None
