"""A thread's state as clients see it: through its graph or, failing that, as it is stored."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any

from perdure._api.graph import AnyGraph
from perdure._drive import snapshots
from perdure._io.sync import SYNC, drive
from perdure._model import ids
from perdure._model.config import COORDINATES
from perdure._model.constants import CONF, END, ROOT
from perdure._model.errors import StorageError, UnknownCheckpointError, unknown_checkpoint
from perdure._model.records import NEVER, Saved, TaskRecord, matches, public_metadata
from perdure._model.snapshots import PregelTask, StateSnapshot
from perdure._model.users import User
from perdure._project.graphs import Served
from perdure._storage.catalog import ThreadEntry
from perdure._threads import inspection, run_requests
from perdure._threads.plain_json import plain
from perdure.server import headers, wire
from perdure.server.backend import Backend
from perdure.server.errors import Refused
from perdure.server.failures import ErrorMask, logger, refusal_of
from perdure.server.tables.assistants import id_of_graph
from perdure.server.thread_search import api_status
from perdure.server.wire import Json


class View:
    """Its methods block. `at` has any of `checkpoint_id` and `checkpoint_ns`."""

    def __init__(self, backend: Backend, thread: ThreadEntry, graph: AnyGraph | None) -> None:
        self.thread, self.graph, self._log = thread, graph, backend.log

    def config(self, at: Mapping[str, str]) -> Json:
        return {CONF: {"thread_id": self.thread.thread_id, "checkpoint_ns": "", **at}}

    def state(self, at: Mapping[str, str], subgraphs: bool = False) -> StateSnapshot:
        if self.graph is not None:
            with self._trying_the_graph():
                return self.graph.get_state(self.config(at), subgraphs=subgraphs)
        thread_id = self.thread.thread_id
        ns, id = at.get("checkpoint_ns", ""), at.get("checkpoint_id")
        saved = drive(self._log.reader(thread_id, None).load(SYNC, ns, id))
        if saved is None and id is not None:
            raise unknown_checkpoint(thread_id, ns, id)
        if saved is None:
            return snapshots.empty(self.config(at))
        return _as_stored(thread_id, saved, live=id is None)

    def history(
        self, at: Mapping[str, str], wanted: Json | None, before: str | None, limit: int
    ) -> list[StateSnapshot]:
        if self.graph is not None:
            older = {CONF: {"checkpoint_id": before}} if before else None
            options: Json = {"filter": wanted, "before": older, "limit": limit}
            with self._trying_the_graph():
                return list(self.graph.get_state_history(self.config(at), **options))
        if "checkpoint_id" in at:
            return [self.state(at)]
        thread_id = self.thread.thread_id
        entries = inspection.entries(self._log, thread_id, at.get("checkpoint_ns", ""), before)
        kept = islice((entry for entry in entries if matches(entry.metadata, wanted)), limit)
        return [_as_stored(thread_id, entry.read(), live=False) for entry in kept]

    @contextmanager
    def _trying_the_graph(self) -> Iterator[None]:
        """A reducer or a migration that raises must not hide what is stored."""
        try:
            yield
        except (StorageError, UnknownCheckpointError):
            raise
        except Exception as error:
            logger.warning("Thread %r is read without its graph: %r", self.thread.thread_id, error)


@asynccontextmanager
async def made(
    backend: Backend, served: Served, config: Json, purpose: str, label: str | None = None
) -> AsyncIterator[AnyGraph]:
    """The graph, for a request that is no run. Raises 409 if its factory fails."""
    async with AsyncExitStack() as stack:
        try:
            opening = backend.graph(served, config, purpose, label=label)
            graph = await stack.enter_async_context(opening)
        except Exception as error:
            what = f"Given no secrets, as outside any run, the factory of graph {served.id!r}"
            operator = "langgraph_auth_user" not in config[CONF]
            raise refusal_of(error, 409, what, operator) from None
        yield graph


@asynccontextmanager
async def opened(
    backend: Backend, thread: ThreadEntry, user: User | None, purpose: str, sent: Mapping[str, str]
) -> AsyncIterator[View]:
    """`sent` has those of the request's headers that a factory may see."""
    if (served := backend.served_for(thread)) is None:
        yield View(backend, thread, None)
        return
    request: Json = {"user": user}
    if served.factory is not None:  # which needs the config that it made the graph from
        last = await to_thread(backend.last_request, thread.thread_id)
        request = headers.added(last | request, sent)
    located = {"thread_id": thread.thread_id, "graph_id": served.id}
    assistant_id = str(thread.metadata.get("assistant_id") or id_of_graph(served.id))
    config = run_requests.config_of(request, assistant_id=assistant_id, **located)
    async with AsyncExitStack() as stack:
        graph, label = None, None if thread.status == "new" else thread.graph
        with suppress(Refused) if purpose == "threads.read" else nullcontext():
            graph = await stack.enter_async_context(made(backend, served, config, purpose, label))
        yield View(backend, thread, graph)


def _as_stored(thread_id: str, saved: Saved, live: bool) -> StateSnapshot:
    """Without the reducers, its values lack the writes of a step that is still open."""
    at, records, tasks = saved.checkpoint, inspection.records_of(saved), []
    for key, node in inspection.tasks_due(saved):
        record = records.get(key) or TaskRecord(node)
        asked = tuple(q.interrupt for q in (record.pending() if live else record.questions))
        error, result = record.error and record.error.summary, inspection.result_of(record.writes)
        tasks.append(PregelTask(ids.task_id(at.id, key), node, (), error, asked, None, result))
    return StateSnapshot(
        values=next((at.values[key] for key in (ROOT, END) if key in at.values), at.values),
        next=tuple(inspection.next_nodes(saved) if live else (task.name for task in tasks)),
        config=snapshots.config_of(thread_id, at, at.id),
        metadata=public_metadata(at),
        created_at=at.created_at or ids.created_at(at.id),
        parent_config=snapshots.config_of(thread_id, at, at.parent) if at.parent else None,
        tasks=tuple(tasks),
        interrupts=tuple(asked for task in tasks for asked in task.interrupts),
    )


def checkpoint_json(config: Mapping[str, Any] | None) -> Json | None:
    if config is None:
        return None
    found = {key: config[CONF][key] for key in COORDINATES if key in config[CONF]}
    return {"checkpoint_id": None, **found}


def state_json(shot: StateSnapshot, mask: ErrorMask) -> Json:
    here, parent = checkpoint_json(shot.config), checkpoint_json(shot.parent_config)
    return {
        "values": plain(shot.values),
        "next": shot.next,
        "tasks": [_task_json(task, mask) for task in shot.tasks],
        "interrupts": shot.interrupts,
        "metadata": shot.metadata or {},
        "created_at": shot.created_at,
        "checkpoint": here,
        "parent_checkpoint": parent,
        "checkpoint_id": here and here["checkpoint_id"],
        "parent_checkpoint_id": parent and parent["checkpoint_id"],
    }


def _task_json(task: PregelTask, mask: ErrorMask) -> Json:
    inner = task.state if isinstance(task.state, StateSnapshot) else None
    return {
        **task._asdict(),
        "error": None if task.error is None else mask.text(str(task.error)),
        "checkpoint": None if inner else checkpoint_json(task.state),
        "state": inner and state_json(inner, mask),
    }


def thread_json(
    backend: Backend, thread: ThreadEntry, shot: StateSnapshot | None, mask: ErrorMask
) -> Json:
    """Without `shot`, it has no values and no interrupts. It blocks."""
    info = backend.log.thread(thread.thread_id)
    served, written = backend.served_for(thread), shot is not None and shot.created_at is not None
    failure = info.error if info else None
    return {
        "thread_id": thread.thread_id,
        "created_at": wire.moment(thread.created_at),
        "updated_at": wire.moment(max(thread.updated_at, thread.touched_at or 0)),
        "state_updated_at": wire.moment(thread.updated_at),
        "metadata": thread.metadata,
        "status": api_status(thread),
        "config": {},
        "values": plain(shot.values) if shot and written else None,
        "interrupts": {t.id: t.interrupts for t in shot.tasks if t.interrupts} if shot else {},
        "error": failure and mask.summary(failure),
        "ttl": thread.ttl and _ttl_json(thread),
        "user_id": thread.owner,
        "graph_id": served.id if served else thread.served_as or thread.graph or None,
        "log_status": None if info is None or info.status == "new" else info.status,
        "wake_at": wire.moment(info.wake_at) if info and 0 < (info.wake_at or 0) < NEVER else None,
    }


def _ttl_json(thread: ThreadEntry) -> Json:
    minutes, expires_at = (thread.ttl or 0) / 60, wire.moment(thread.expires_at)
    return {"strategy": thread.expiry, "ttl_minutes": minutes, "expires_at": expires_at}
