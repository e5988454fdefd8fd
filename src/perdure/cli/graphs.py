"""Targets as `serve` reads them, and their graphs on a database, for the other commands."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import cached_property, partial
from typing import Any

from perdure._api.graph import AnyGraph
from perdure._model.constants import CONF
from perdure._model.errors import nearest
from perdure._model.extras import install_command
from perdure._plan.schema import is_record
from perdure._project import project as projects
from perdure._project import targets
from perdure._project.environment import PROJECT_FILE
from perdure._project.errors import UsageError
from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure._project.tracebacks import cause_of
from perdure._storage import contexts
from perdure._storage.codec.thaw import Thawer
from perdure._storage.log import RowLog
from perdure._storage.stores.base import BaseStore
from perdure._storage.stores.for_saver import store_beside
from perdure._storage.stores.items import Op, Result
from perdure._storage.stores.memory import InMemoryStore
from perdure._threads import run_requests
from perdure.cli import driving, service
from perdure.cli.terminal import stderr
from perdure.server.tables.assistants import id_of_graph
from perdure.worker.graphs import Maker

Config = dict[str, Any]


def of_project(given: Sequence[str] | None = None, config: str | None = None) -> Project:
    with service.needing_the_extra():
        return projects.load(given or (), config)


def of_targets(given: Sequence[str]) -> list[Served]:
    """As `serve` reads them, except that several may have one name."""
    loaded: dict[str, Any] = {}  # by source, so that a builder is compiled once
    found: dict[str, tuple[str, Any]] = {}
    served = []
    for name, source in dict.fromkeys(map(projects.named, given)):
        meant = loaded.get(source) or targets.find(source, "graph")
        served.append(one := Served.of(name, meant, source))
        graph = loaded.setdefault(source, one.graph)
        labels, identity = (graph._plan.labels, graph._plan) if graph else ([name], one.factory)
        for label in (label for label in labels if not label.startswith("#")):
            other, known = found.setdefault(label, (source, identity))
            if known != identity:
                how = "with compile(name=...)" if graph else f"as in one={source}"
                raise UsageError(
                    f"{other} and {source} both go by {label!r}, so their threads cannot be told "
                    f"apart. Give each a name of its own, {how}."
                )
    return served


def of_target(target: str) -> tuple[Served, Project | None]:
    """A target, or a graph of langgraph.json by its name and with that project."""
    if ":" in target or target.endswith(".py") or not os.path.isfile(PROJECT_FILE):
        return of_targets([target])[0], None
    project = of_project()
    if target not in project.graphs:
        raise UsageError(
            f"{PROJECT_FILE} has no graph {target!r}. {nearest(target, project.graphs)} "
            "For any other, write file.py:name or module:name."
        )
    return project.graphs[target], project


def compiled(served: Iterable[Served]) -> list[AnyGraph]:
    return list({id(one.graph): one.graph for one in served if one.graph}.values())


def for_reading(target: str) -> AnyGraph:
    """The graph of a target, for a command that runs none of it."""
    served, project = of_target(target)
    return (served.labelled if project else served.graph) or made_for_reading(served)


def made_for_reading(served: Served, given: Config | None = None, context: Any = None) -> AnyGraph:
    """A factory's graph, with the name that it was compiled with. Raises `UsageError`."""

    @asynccontextmanager
    async def making() -> AsyncIterator[AnyGraph]:
        async with AsyncExitStack() as stack:
            config = _factory_config(served, given or {}, context)
            yield await served._made(stack, config, InMemoryStore(), "threads.read", None)

    with asyncio.Runner() as runner, entered(runner, served, making()) as graph:
        return graph


def for_running(
    served: Served, saver: Any, store: BaseStore, given: Config, context: Any
) -> AbstractAsyncContextManager[AnyGraph]:
    """A factory's graph. `given` is the call's `configurable`."""
    config = _factory_config(served, given, context)
    return served.opened(saver, store, config, "threads.create_run", _plain(context))


@contextmanager
def entered(runner: asyncio.Runner, served: Served, making: Any) -> Iterator[AnyGraph]:
    """A factory's graph, for sync code. Raises `UsageError` if the factory fails."""
    stack = ExitStack()
    try:
        graph = stack.enter_context(driving.entered(runner.get_loop(), making))
    except (Exception, SystemExit) as error:
        cause = cause_of(error)
        if isinstance(error, ModuleNotFoundError) and error.name == "langgraph_sdk":
            cause += f". Its `runtime` needs: {install_command('server')}"
        raise UsageError(f"Called as a factory, {served.id} failed: {cause}") from None
    try:
        yield graph
    finally:
        try:
            stack.close()
        except Exception as error:  # which takes nothing from what the graph has done
            stderr().warning(f"{served.id} did not close: {cause_of(error)}")


def with_store(graph: AnyGraph, store: BaseStore) -> AnyGraph:
    """A graph keeps a store of its own that lasts, or that its module has filled."""
    own = graph.store
    lacks = own is None or (isinstance(own, InMemoryStore) and not own.list_namespaces(limit=1))
    return graph.copy({"store": store}) if lacks else graph


def store_of(saver: Any, project: Project | None = None) -> BaseStore:
    return store_beside(saver, **project.store) if project else _StoreOnDemand(saver)


class _StoreOnDemand(BaseStore):
    """The database's store. A graph that never uses it adds no table."""

    supports_ttl, _reserved_characters = True, "."

    def __init__(self, saver: Any) -> None:
        self._saver = saver

    @cached_property
    def _store(self) -> BaseStore:
        return store_beside(self._saver)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return self._store.batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(ops)


def last_call(log: RowLog, thread_id: str) -> tuple[Config, Any]:
    """The `configurable` and the context that the thread keeps. Neither has secrets."""
    if (row := log.tables.thread(thread_id)) is None:
        return {}, None
    settings, context = (
        contexts.load(b, Thawer({}), log.serde) for b in (row.settings, row.context)
    )
    return dict((settings or {}).get(CONF, {})), context


def _factory_config(served: Served, given: Config, context: Any) -> Config:
    """As the server would give it."""
    context = _plain(context)
    order = {"config": {CONF: given}, "context": context if isinstance(context, dict) else None}
    ids = {"graph_id": served.id, "assistant_id": id_of_graph(served.id)}
    ids |= {key: given[key] for key in ("thread_id", "assistant_id") if key in given}
    return run_requests.config_of(order, **ids)


def makers(served: Iterable[Served], saver: Any, store: BaseStore) -> list[Maker]:
    """With which a worker goes on with the threads that `perdure run` began from factories."""
    factories = {one.id: one for one in served if one.factory}
    return [Maker(id, partial(_made, one, saver, store)) for id, one in factories.items()]


@asynccontextmanager
async def _made(
    served: Served, saver: Any, store: BaseStore, given: Config, context: Any
) -> AsyncIterator[AnyGraph]:
    stored, kept = await asyncio.to_thread(last_call, saver._log, given[CONF]["thread_id"])
    if {"run_id", "assistant_id"} <= stored.keys():  # another project's graph may have this name
        raise LookupError("it is in a run of the server, and this worker does not take that.")
    context = kept if context is None else context
    async with for_running(served, saver, store, stored | given[CONF], context) as graph:
        yield graph


def _plain(context: Any) -> Any:
    """A factory gets the context as a client sends it, since the schema is yet to be made."""
    return dict(vars(context)) if is_record(type(context)) else context
