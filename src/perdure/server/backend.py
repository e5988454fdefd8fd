"""A project on a database: what the API and the worker share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from perdure._api.graph import AnyGraph
from perdure._io.driver import now
from perdure._plan.identity import owner_among
from perdure._project.graphs import Served, by_label
from perdure._project.project import Project
from perdure._storage.log import RowLog
from perdure._storage.stores.for_saver import store_beside
from perdure.server import orders, wire
from perdure.server.settings import KEEP_EVENTS, Settings, run_timeout
from perdure.server.streams import Streams
from perdure.server.tables.assistants import Assistant, Assistants, id_of_graph
from perdure.server.tables.base import Sql
from perdure.server.tables.crons import Crons
from perdure.server.tables.events import Events
from perdure.server.tables.graphs import offer
from perdure.server.tables.runs import Run, Runs
from perdure.server.tables.threads import Thread, Threads
from perdure.server.wire import Json
from perdure.worker import Worker


class Draft(NamedTuple):
    """A run that is yet to be queued."""

    run: Run
    work: Json  # see `orders`
    thread: Thread | None = None  # to create with it


class Backend:
    def __init__(self, saver: Any, project: Project, max_queue: int = Settings.max_queue) -> None:
        self.saver, self.project, self._max_queue = saver, project, max_queue
        self.run_timeout = run_timeout()
        self.log: RowLog = saver._log
        self.sql = sql = Sql(saver)
        self.assistants, self.threads, self.runs = Assistants(sql), Threads(sql), Runs(sql)
        self.crons, self.events = Crons(sql), Events(sql)
        self.streams = Streams(self.events)
        self.store = store_beside(saver, **project.store)
        self.store.setup()
        # Called, on any thread, once a run has been queued or asked to stop in this process.
        self.listeners: list[Callable[[Run], None]] = []
        self.outcomes: dict[str, int] = {}  # of the runs that ended in this process, by status
        for served in project.graphs.values():
            fields = {"graph_id": served.id, "name": served.id, "description": served.description}
            body = {**fields, "config": {}, "context": {}, "metadata": {"created_by": "system"}}
            self.assistants.create(id_of_graph(served.id), None, body)

    def worker(self, **options: Any) -> Worker:
        """One that also serves the queue, crons and webhooks. It takes `Worker`'s options."""
        from perdure.server.runner import QueueRunner

        return Worker(checkpointer=self.saver, runner=partial(QueueRunner, self), **options)

    # Graphs

    def offer_runs(self, to_targets: bool) -> None:
        """Say whether `perdure worker TARGET` may take them. It knows no langgraph.json."""
        served = self.project.graphs.values()
        offer(self.sql, {one.id: one.own_labels[0] if to_targets else None for one in served})

    def is_built_in(self, assistant: Assistant) -> bool:
        return assistant.assistant_id == id_of_graph(assistant.body["graph_id"])

    def served_for(self, thread: Thread) -> Served | None:
        """The graph that wrote the thread last or, if none has, the one that is meant to."""
        graphs = self.project.graphs
        if thread.label in graphs:
            return graphs[thread.label]
        alike = {s.graph._plan: s for s in graphs.values() if s.graph}
        if plans := [plan for plan in alike if thread.label in plan.labels]:
            info = self.log.thread(thread.thread_id) if len(plans) > 1 else None
            if (plan := owner_among(plans, info)) is not None:
                return alike[plan]
        return graphs.get(thread.graph_id or str(thread.metadata.get("graph_id")))

    def graph(
        self, served: Served, config: Json, purpose: str, context: Any = None, label: Any = None
    ) -> AbstractAsyncContextManager[AnyGraph]:
        """`label` is the thread's. One that a script gave stays, for the script's workers."""
        if label in served.own_labels and label in by_label(self.project.graphs.values()):
            served = served.unlabelled()
        return served.opened(self.saver, self.store, config, purpose, context)

    # Threads and runs. These block.

    def new_thread(self, thread_id: str | None, owner: str | None, metadata: Json) -> Thread:
        ttl = self.project.thread_ttl
        minutes, expiry = ttl.get("default_ttl"), ttl.get("strategy", "delete")
        thread = Thread(thread_id or str(uuid4()), owner, None, None, metadata)
        return thread._replace(ttl=60.0 * minutes, expiry=expiry) if minutes else thread

    def draft(
        self, assistant: Assistant, order: Json, thread_id: str | None, run_id: str | None = None
    ) -> Draft:
        """Without `thread_id`, the run gets a thread of its own."""
        id, graph_id, at, thread = assistant.assistant_id, assistant.body["graph_id"], now(), None
        work = orders.on_assistant(order, assistant.body)
        if thread_id is None:
            metadata = {**work["metadata"], "graph_id": graph_id, "assistant_id": id}
            thread = self.new_thread(None, orders.identity(work), metadata)
            if work.get("on_completion") != "keep":
                thread = thread._replace(temporary=1, ttl=KEEP_EVENTS, expiry="delete")
            thread_id = thread.thread_id
        strategy, due_at = work.get("multitask_strategy", "enqueue"), work.get("after_seconds")
        # Not `at`, so that replicas whose clocks differ agree on what is due.
        times = (at, at, at + due_at if due_at else 0.0)
        run = Run(run_id or str(uuid4()), thread_id, id, graph_id, strategy, *times)
        return Draft(run, work, thread)

    def enqueue(
        self, drafts: Sequence[Draft], only_if: Callable[[Callable[..., int]], bool] | None = None
    ) -> bool:
        """All of them or none, in one transaction with `only_if`. Raises `Refused`."""

        def work(execute: Callable[..., int]) -> bool:
            if only_if is not None and not only_if(execute):
                return False
            # In one order, so that two batches cannot deadlock.
            for run, order, thread in sorted(drafts, key=lambda draft: draft.run.thread_id):
                if thread is not None:
                    self.threads.insert(execute, thread)
                self.runs.insert(execute, run, orders.shown(order), order, self._max_queue)
            return True

        if queued := self.sql.atomically(work):
            for draft in drafts:
                self._announce(draft.run)
        return queued

    def cancel(self, run: Run, action: str) -> bool:
        """False if the run is over."""
        if asked := self.runs.cancel(run, action):
            self._announce(run._replace(cancel=action))
        return asked

    def _announce(self, run: Run) -> None:
        for listener in list(self.listeners):
            listener(run)

    def run_json(self, run: Run) -> Json:
        shown = self.runs.parts(run.run_id, "shown")[0]
        return describe(run, shown or {"metadata": {}, "kwargs": {}})

    def close(self) -> None:
        self.store.close()


def describe(run: Run, shown: Json) -> Json:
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
