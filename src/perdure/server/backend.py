"""A project on a database: what the API and the worker share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cache, partial
from typing import Any
from uuid import uuid4

from perdure._api.graph import AnyGraph
from perdure._io.driver import now
from perdure._io.gathering import Gatherer, outcome_of
from perdure._plan.identity import owner_among
from perdure._project.graphs import Served, by_label
from perdure._project.project import Project
from perdure._storage.catalog import Catalog, ThreadEntry
from perdure._storage.log import RowLog
from perdure._storage.migrations import clear_credentials
from perdure._storage.queue import ending
from perdure._storage.queue.adding import MAX_QUEUE, Draft
from perdure._storage.queue.events import KEEP_EVENTS
from perdure._storage.queue.runs import Patience, Queue, QueuedRun
from perdure._storage.stores.for_saver import store_beside
from perdure._threads import run_requests
from perdure._threads.following import Followers
from perdure._threads.service import Threads
from perdure._threads.submitting import submit_each
from perdure.server import wire
from perdure.server.hosting import ServerHost
from perdure.server.settings import run_timeout
from perdure.server.tables.assistants import Assistant, Assistants, id_of_graph
from perdure.server.tables.crons import Crons
from perdure.server.tables.graphs import offer
from perdure.server.wire import Json
from perdure.worker import Worker

FindAssistant = Callable[[str], Assistant | None]
Drafting = Callable[[FindAssistant], Sequence[Draft]]

_LANES = 4  # of Postgres's connections, for accepting runs, and as many for reading their ends


class Backend:
    def __init__(self, saver: Any, project: Project, max_queue: int = MAX_QUEUE) -> None:
        self.saver, self.project, self.max_queue = saver, project, max_queue
        self.run_timeout = run_timeout()
        self.log: RowLog = saver._log
        self.threads = Threads(saver)
        self.queue: Queue = self.log.queue
        self.catalog: Catalog = self.queue.catalog
        self.followers = Followers(self.queue.events)
        lanes = _LANES if self.log.rows.database.file is None else 1  # SQLite has one connection
        self._intake, self._reads = Gatherer(self._enqueue_each, lanes), Gatherer(_make_each, lanes)
        self.assistants, self.crons = Assistants(self.log.rows), Crons(self.log.rows)
        clear_credentials.catch_up(self.log.rows.database, self.log.serde)
        self.store = store_beside(saver, **project.store)
        self.store.setup()
        for served in project.graphs.values():
            fields = {"graph_id": served.id, "name": served.id, "description": served.description}
            body = {**fields, "config": {}, "context": {}, "metadata": {"created_by": "system"}}
            self.assistants.create(id_of_graph(served.id), None, body)

    def worker(self, **options: Any) -> Worker:
        """One that also serves the queue, crons and webhooks. It takes `Worker`'s options."""
        return Worker(checkpointer=self.saver, _host=ServerHost(self.saver, self), **options)

    # Graphs

    def offer_runs(self, to_targets: bool) -> None:
        """Say whether `perdure worker TARGET` may take them. It knows no langgraph.json."""
        served = self.project.graphs.values()
        offer(self.log.rows, {one.id: one.own_labels[0] if to_targets else None for one in served})

    def served_for(self, thread: ThreadEntry) -> Served | None:
        """The graph that wrote the thread last or, if none has, the one that is meant to."""
        graphs = self.project.graphs
        if thread.graph in graphs:
            return graphs[thread.graph]
        alike = {s.graph._plan: s for s in graphs.values() if s.graph}
        if plans := [plan for plan in alike if thread.graph in plan.labels]:
            info = self.log.thread(thread.thread_id) if len(plans) > 1 else None
            if (plan := owner_among(plans, info)) is not None:
                return alike[plan]
        return graphs.get(thread.served_as or str(thread.metadata.get("graph_id")))

    def graph(
        self, served: Served, config: Json, purpose: str, context: Any = None, label: Any = None
    ) -> AbstractAsyncContextManager[AnyGraph]:
        """`label` is the thread's. One that a script gave stays, for the script's workers."""
        if label in served.own_labels and label in by_label(self.project.graphs.values()):
            served = served.unlabelled()
        return served.opened(self.saver, self.store, config, purpose, context)

    # What each run asks of the database. Requests that come together share the trip.

    async def enqueue(self, make: Drafting) -> Sequence[Draft]:
        """Queue all that `make`, which may block, returns, or none of them."""
        return await self._intake.ask(make)

    async def parts(self, run: QueuedRun, *columns: str) -> Any:
        return await self._reads.ask(partial(self.queue.parts, run.run_id, *columns))

    # Threads and runs. These block.

    def new_thread(self, thread_id: str | None, owner: str | None, metadata: Json) -> ThreadEntry:
        ttl = self.project.thread_ttl
        minutes, expiry = ttl.get("default_ttl"), ttl.get("strategy", "delete")
        thread = ThreadEntry(thread_id or str(uuid4()), owner, metadata)
        return thread._replace(ttl=60.0 * minutes, expiry=expiry) if minutes else thread

    def draft(
        self, assistant: Assistant, order: Json, thread_id: str | None, run_id: str | None = None
    ) -> Draft:
        """Without `thread_id`, the run gets a thread of its own."""
        id, graph_id, at, thread = assistant.assistant_id, assistant.body["graph_id"], now(), None
        request = run_requests.on_assistant(order, assistant.body)
        if thread_id is None:
            metadata = {**request["metadata"], "graph_id": graph_id, "assistant_id": id}
            thread = self.new_thread(None, run_requests.identity(request), metadata)
            if request.get("on_completion") != "keep":
                thread = thread._replace(temporary=1, ttl=KEEP_EVENTS, expiry="delete")
            thread_id = thread.thread_id
        strategy, delay = request.get("multitask_strategy", "enqueue"), request.get("after_seconds")
        # Not `at`, so that replicas whose clocks differ agree on what is due.
        times = (at, at, at + delay if delay else 0.0)
        sender = run_requests.caller(request)
        run = QueuedRun(run_id or str(uuid4()), thread_id, id, graph_id, strategy, *times, sender)
        if request.get("input") is not None:
            run = run._replace(patience=Patience.PARKED_RUNS.value)
        return Draft(run, request, thread)

    def _enqueue_each(self, makers: list[Drafting]) -> list[Sequence[Draft] | Exception]:
        find = cache(self.assistants.get)
        made = [outcome_of(self._storable, make, find) for make in makers]
        drafted = [one for one in made if not isinstance(one, Exception)]
        queued = iter(submit_each(self.log, drafted, self.max_queue))
        return [one if isinstance(one, Exception) else next(queued) for one in made]

    def _storable(self, make: Drafting, find: FindAssistant) -> Sequence[Draft]:
        for draft in (drafts := make(find)):
            self.log.rows.check_may_store(draft.request)
        return drafts

    def cancel(self, run: QueuedRun, action: str) -> bool:
        """False if the run is over."""
        return ending.cancel(self.log, run, action)

    def last_run(self, thread_id: str) -> QueuedRun | None:
        return next(iter(self.queue.of_thread(thread_id, None, 1, 0)), None)

    def last_request(self, thread_id: str) -> Json:
        """The config and context of the thread's last run, without their secrets."""
        return run_requests.like(self.queue, self.last_run(thread_id))

    def run_json(self, run: QueuedRun) -> Json:
        shown = self.queue.parts(run.run_id, "shown")[0]
        return describe(run, shown or {"metadata": {}, "kwargs": {}})

    def close(self) -> None:
        self.store.close()


def _make_each(makers: Sequence[Callable[[], Any]]) -> list[Any]:
    return [outcome_of(make) for make in makers]


def describe(run: QueuedRun, shown: Json) -> Json:
    return {
        "run_id": run.run_id,
        "thread_id": run.thread_id,
        "assistant_id": run.assistant_id,
        "created_at": wire.moment(run.created_at),
        "updated_at": wire.moment(run.updated_at),
        "status": run.status,
        "multitask_strategy": run.strategy,
        "cancel_reason": run.cancel if run.status == "interrupted" else None,
        **shown,
    }
