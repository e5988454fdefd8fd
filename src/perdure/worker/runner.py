"""Takes one thread onward. A scheduler decides which thread, and when."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any
from uuid import uuid4

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._drive.config_merging import merge
from perdure._drive.options import RunOptions
from perdure._drive.recovery import ConfigWithheld, NotDue
from perdure._io.aio import ASYNC
from perdure._io.periodic import Alarm, every
from perdure._model.budgets import Budget
from perdure._model.constants import CONF
from perdure._model.errors import (
    EmptyInputError,
    GraphDrained,
    StaleRunError,
    StorageError,
    ThreadBusyError,
)
from perdure._model.policies import RetryPolicy
from perdure._model.records import ThreadInfo
from perdure._model.runtime import RunControl
from perdure._model.withheld import WITHHELD_CONTEXT
from perdure._storage.log import RowLog
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.queue.settling import RunOutcome
from perdure._threads import run_requests
from perdure.worker import children, outcomes
from perdure.worker.attempt import Attempt
from perdure.worker.finding import Finder, Found
from perdure.worker.graphs import KnownGraphs, Maker, logger
from perdure.worker.ports import Host, Outcome, Timetable
from perdure.worker.recording import Publisher, Recorder

_WATCH = 0.1  # seconds between looks for runs that another process has cancelled
_SWEEP = 5.0  # seconds between removals of the queue's old events
_KILLS_WORKERS = (
    "Its worker died {} times in a row before it finished a task, so it is parked. Look for a "
    "node that exhausts memory or ends the process; then continue the thread with "
    "invoke(None, config) or `perdure run`."
)
_NOTHING_STORED = (
    "Its process died before anything was stored, as durability='exit' allows. "
    "Send its input again."
)

Factory = Callable[[ThreadInfo], Any]


class Runner:
    """Performs a thread's next queued run or, if it has none, goes on from its crash or waking."""

    def __init__(
        self,
        log: RowLog,
        graphs: Sequence[AnyGraph | Maker],
        context: Factory | None,
        config: Factory | None,
        max_crashes: int,
        host: Host | None = None,
        retry_errors: tuple[RetryPolicy, ...] = (),
    ) -> None:
        self.log, self._host, self._retry_errors = log, host, retry_errors
        self.on_queued: Callable[[], None] | None = None  # a scheduler's; any thread may call it
        self.control = RunControl()  # drains every run
        self._context, self._config, self.max_crashes = context, config, max_crashes
        self._finder, self._recorder = Finder(log, graphs, host), Recorder(log)
        self._live: dict[asyncio.Task[Any], Callable[[], int | None]] = {}  # with their tokens
        self._cancelled: set[asyncio.Task[Any]] = set()

    @property
    def graphs(self) -> KnownGraphs:
        """The graphs whose threads this runner takes."""
        return self._finder.graphs

    @property
    def labels(self) -> set[str]:
        """Those of the threads that it goes on with."""
        return self._finder.labels

    @property
    def timetable(self) -> Timetable | None:
        """The server's crons, or None if this runner does no work for a server."""
        return self._host.timetable if self._host else None

    def due(self, limit: int) -> list[ThreadInfo]:
        """The threads that runs hold or have crashed in, and then the due ones. It blocks."""
        return self._finder.due(limit)

    def queued(self, limit: int) -> list[ThreadInfo]:
        """Those of `due` that `on_queued` tells of, which cost little to find. It blocks."""
        return self._finder.queued(limit)

    # Attending

    async def attend(self) -> None:
        """Do what belongs to no one thread, until cancelled."""
        cancels = Alarm()

        def listen(run: QueuedRun | None) -> None:
            if run is None or run.strategy in ("interrupt", "rollback"):
                cancels.ring()
            if self.on_queued is not None:
                self.on_queued()

        self.log.listeners.append(listen)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(every(_WATCH, "A look for cancelled runs", self._heed, cancels))
                group.create_task(every(_SWEEP, "A chore", partial(ASYNC.blocking, self._sweep)))
                if self._host is not None:
                    group.create_task(self._host.attend())
        finally:
            self.log.listeners.remove(listen)

    async def _heed(self) -> None:
        """A run looks for its cancellation between steps. This also stops an async node at once."""
        tokens = await ASYNC.blocking(self.log.tables.cancelling) if self._live else []
        for task, token in self._live.items():
            if token() in tokens and task not in self._cancelled:
                self._cancelled.add(task)
                task.cancel()

    def _sweep(self) -> None:
        if "queue" in vars(self.log):  # it has been used here
            self.log.queue.forget_old()
        if self.log.tables.database is not None:
            self.log.events.forget_old()

    async def _watched(
        self, work: Coroutine[Any, Any, Any], token: Callable[[], int | None], timeout: float | None
    ) -> Any:
        """Raises `GraphDrained` if the run is cancelled, or the worker gives up on its drain."""
        self._live[task := asyncio.create_task(work)] = token
        try:
            return await outcomes.in_time(task, timeout)
        except asyncio.CancelledError:
            if task in self._cancelled or not self.control.drain_requested:
                raise outcomes.Cancelled("cancelled") from None
            raise GraphDrained("the worker is shutting down") from None
        finally:
            del self._live[task]
            self._cancelled.discard(task)

    # Going on

    async def advance(self, thread: ThreadInfo) -> Outcome:
        """If the thread is still due, take it to a pause or its end."""
        try:
            if thread.uses_queue and (outcome := await self._advance_in_queue(thread)):
                return outcome
            return await self._continue(thread)
        except (NotDue, ThreadBusyError, StaleRunError):
            return "taken"
        except ConfigWithheld as withheld:
            logger.warning(
                "Thread %r is left for its caller: %s, which was not stored. To have it finished "
                "here, give the worker a context or config factory.",
                *(thread.thread_id, withheld),
            )
            return "refused"
        except Exception as error:
            logger.error("Thread %r cannot go on here: %s", thread.thread_id, error)
            return "unreachable" if type(error) is StorageError else "refused"
        finally:
            if thread.uses_queue and self.on_queued is not None:  # its next run may be ready now
                self.on_queued()

    async def _advance_in_queue(self, thread: ThreadInfo) -> Outcome | None:
        """None if no queued run stands for what the thread has to do."""
        finder, thread_id = self._finder, thread.thread_id
        found: Found | Outcome | None = finder.offered(thread_id)
        if found is None:
            found = await ASYNC.blocking(finder.next_run, thread_id)
        if isinstance(found, tuple):
            if (outcome := await self._perform(Attempt(self._recorder, *found))) == "taken":
                finder.note_rival()
            return outcome
        if thread.status != "crashed" and thread.wake_at is None:
            return found or "taken"
        if found is not None:
            return found if found == "taken" else None
        if not await ASYNC.blocking(finder.queue_waking, thread):
            return None
        woken = await self._advance_in_queue(thread._replace(status="stopped", wake_at=None))
        after = await ASYNC.blocking(self.log.thread, thread_id)
        return "refused" if after is not None and after.failed_to_start else woken

    async def _perform(self, attempt: Attempt) -> Outcome:
        timeout = self._host.run_timeout if self._host and attempt.queued.assistant_id else None

        def token() -> int | None:
            return attempt.writer.run if attempt.writer else None

        def work() -> Coroutine[Any, Any, RunOutcome]:
            perform = self._as_served if attempt.queued.assistant_id else self._as_started
            return self._watched(perform(attempt), token, timeout)

        return await outcomes.settle(self.log, attempt, work, self.control)

    def _options(self, context: Any, **more: Any) -> RunOptions:
        return RunOptions(
            context, control=Draining(self.control), retry_errors=self._retry_errors, **more
        )

    async def _as_served(self, attempt: Attempt) -> RunOutcome:
        assert self._host is not None
        queued, request, thread = attempt.queued, attempt.request, attempt.thread
        config = run_requests.config_of_run(queued, request)
        label = "" if thread.status == "new" else thread.graph
        async with self._host.opened(
            queued.graph_id, config, request.get("context"), label
        ) as graph:
            options = self._options(run_requests.context_of(request, graph._plan.context_schema))
            return await attempt.execute(graph, config, options, self.max_crashes)

    async def _as_started(self, attempt: Attempt) -> RunOutcome:
        queued, request = attempt.queued, attempt.request
        thread, given = self._finder.thread_of(queued, attempt.thread), request.get("context")
        lacks_context = request.get("context_withheld", False)
        if "input" in request:
            thread = thread._replace(context_withheld=lacks_context)
        own = merge(request.get("config"), {CONF: {"run_id": queued.run_id}})
        async with self._opened(thread, own, given) as (graph, config, context):
            if request.get("record") and graph.record is None:
                graph = graph.copy({"record": True})
            budget = request.get("budget") and Budget(**request["budget"])
            if request.get("budgeted"):
                budget = await ASYNC.blocking(children.budget_of, self.log, queued, graph.budget)
                if budget is None:
                    return RunOutcome("pending", token=attempt.thread.run)
            context = WITHHELD_CONTEXT if context is None and lacks_context else context
            return await attempt.execute(
                graph, config, self._options(context, budget=budget), self.max_crashes
            )

    async def _continue(self, thread: ThreadInfo) -> Outcome:
        if self.graphs.of(thread) is None:
            return "refused"
        if thread.status == "crashed" and thread.crashes >= self.max_crashes:
            await self._park(thread, _KILLS_WORKERS.format(thread.crashes))
            return "ran"
        async with self._opened(thread) as (graph, config, context):
            await self._execute(thread, graph, config, context)
        return "ran"

    @asynccontextmanager
    async def _opened(
        self, thread: ThreadInfo, config: Any = None, context: Any = None
    ) -> AsyncIterator[tuple[AnyGraph, dict[str, Any], Any]]:
        """The thread's graph, with a run's config and context and what could not be stored."""
        known, made = self.graphs.of(thread), self._config(thread) if self._config else None
        assert known is not None
        config = merge(made, config, {CONF: {"thread_id": thread.thread_id}})
        if context is None and self._context and thread.context_withheld:
            context = self._context(thread)
        making = known.make(config, context) if isinstance(known, Maker) else nullcontext(known)
        async with making as graph:
            yield graph, config, context

    async def _execute(
        self, thread: ThreadInfo, graph: AnyGraph, config: dict[str, Any], context: Any
    ) -> None:
        options = self._options(context, started_by_worker=True)
        run = calls.new_run(graph, ASYNC, config, options, graph._plan.output)
        logger.debug("Going on with thread %r, which is %s.", thread.thread_id, thread.status)

        def token() -> int | None:
            return getattr(run.journal and run.journal.writer, "run", None)

        publisher = Publisher(self._recorder, str(uuid4()), thread.thread_id, None)
        modes, deep = run_requests.streamed(None) if self.log.tables.database else ([], False)
        following = publisher.follow(run, lambda: run.execute(None), modes, deep)
        try:
            await self._watched(following, token, None)
        except EmptyInputError:
            return await self._park(thread, _NOTHING_STORED)
        except GraphDrained as drained:
            logger.info("Thread %r stopped: %s.", thread.thread_id, drained.reason)
            if outcomes.is_handed_back(drained, self.control):
                return None
            status = "cancelled"
        except Exception as error:
            if not (run.journal and run.journal.claimed) or isinstance(error, StaleRunError):
                raise
            logger.error("Thread %r failed.", thread.thread_id, exc_info=error)
            if isinstance(error, StorageError):
                return None
            status = "error"
        else:
            status = "paused" if run.step.tasks else "done"
            logger.info("Thread %r is %s.", thread.thread_id, status)
        return await publisher.close(run, token(), status) if modes else None

    async def _park(self, thread: ThreadInfo, reason: str) -> None:
        await ASYNC.blocking(self.log.park, thread.thread_id, reason)
        logger.error("Thread %r: %s", thread.thread_id, reason)


class Draining(RunControl):
    """One run's control: it hears of the worker's drain, and its own reaches no other run."""

    def __init__(self, worker: RunControl) -> None:
        super().__init__()
        self._worker = worker

    @property
    def drain_reason(self) -> str | None:
        return self._reason or self._worker.drain_reason
