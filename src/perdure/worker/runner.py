"""Takes one thread onward. A scheduler decides which thread, and when."""

from __future__ import annotations

import asyncio
import random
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
from perdure._io.driver import now
from perdure._io.periodic import Alarm, every
from perdure._model.constants import CONF
from perdure._model.errors import (
    EmptyInputError,
    GraphDrained,
    StaleRunError,
    StorageError,
    ThreadBusyError,
)
from perdure._model.records import ThreadInfo
from perdure._model.runtime import RunControl
from perdure._storage.log import RowLog
from perdure._storage.queue import ending
from perdure._storage.queue.adding import Draft
from perdure._storage.queue.runs import QueuedRun
from perdure._threads import run_requests
from perdure._threads.submitting import submit
from perdure.worker import outcomes
from perdure.worker.attempt import Attempt
from perdure.worker.graphs import KnownGraphs, Maker, logger
from perdure.worker.ports import Host, Outcome, Timetable
from perdure.worker.publishing import EventWriter

_WATCH = 0.1  # seconds between looks for runs that another process has cancelled
_SWEEP = 5.0  # seconds between removals of the queue's old events
_LOOKED_AT = 100  # due threads of each graph, before a worker starts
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
    ) -> None:
        self.log, self._given, self._host = log, graphs, host
        self.on_queued: Callable[[], None] | None = None  # a scheduler's; any thread may call it
        self.control = RunControl()  # drains every run
        self._context, self._config, self.max_crashes = context, config, max_crashes
        self._events = EventWriter()
        self._live: dict[asyncio.Task[Any], Callable[[], int | None]] = {}  # with their tokens
        self._cancelled: set[asyncio.Task[Any]] = set()
        self._note_graphs()

    def _note_graphs(self) -> None:
        self.graphs = KnownGraphs([*self._given, *(self._host.graphs if self._host else ())])
        self._served = set(self._host.served if self._host else ())
        self.labels = {*self.graphs.labels, *self._served}  # of the threads that it goes on with

    @property
    def timetable(self) -> Timetable | None:
        return self._host.timetable if self._host else None

    # What is due

    def due(self, limit: int) -> list[ThreadInfo]:
        """The threads that runs hold or have crashed in, and then the due ones. It blocks."""
        if self._host is not None and self._host.refresh():
            self._note_graphs()
        due = [thread for label in self.labels for thread in self._due(label, limit)]
        random.shuffle(due)  # so that workers seldom reach for the same thread
        held = [*filter(self._may_be_ours, self.log.held(self.labels))]
        if not self.log.awaits_queue():
            return [*held, *due]
        listed = {thread.thread_id for thread in held}
        begun = (run for run in self.log.queue.running() if run.thread_id not in listed)
        orphans = [run for run in begun if self._takes(run) and not ending.is_held(self.log, run)]
        return [*held, *due, *map(awaiting, orphans), *self.queued(limit)]

    def queued(self, limit: int) -> list[ThreadInfo]:
        """Those of `due` that `on_queued` tells of, which cost little to find. It blocks."""
        if not (self._served or self.log.awaits_queue()):
            return []
        return [*map(awaiting, self.log.queue.ready(self._served, self.graphs.labels, limit))]

    def _takes(self, run: QueuedRun) -> bool:
        return run.graph_id in (self._served if run.assistant_id else self.graphs.labels)

    def look_for_lookalikes(self) -> None:
        """Have `graphs` note the crashed and due threads that it cannot place. It blocks."""
        for thread in self.log.threads("crashed"):
            if thread.graph in self.labels:
                self._may_be_ours(thread)
        for label in self.labels:
            self._due(label, _LOOKED_AT)

    def _due(self, label: str, limit: int) -> list[ThreadInfo]:
        """It looks past the threads of other graphs with the same shape."""
        wanted = limit
        while True:
            found = self.log.due(label, now(), wanted)
            ours = [*filter(self._may_be_ours, found)]
            if len(ours) >= limit or len(found) < wanted:
                return ours[:limit]
            wanted *= 4

    def _may_be_ours(self, thread: ThreadInfo) -> bool:
        if not thread.graph.startswith("#") or self.graphs.of(thread) is not None:
            return True
        if thread.status != "running":
            self.graphs.leave(thread)
        return False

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
                asyncio.get_running_loop().call_later(0.001, self.on_queued)

    async def _advance_in_queue(self, thread: ThreadInfo) -> Outcome | None:
        """None if no queued run stands for what the thread has to do."""
        found = await ASYNC.blocking(self._next_run, thread.thread_id)
        if isinstance(found, tuple):
            return await self._perform(*found)
        if thread.status != "crashed" and thread.wake_at is None:
            return found or "taken"
        if found is not None:
            return found if found == "taken" else None
        if not await ASYNC.blocking(self._queue_waking, thread):
            return None
        outcome = await self._advance_in_queue(thread._replace(status="stopped", wake_at=None))
        after = await ASYNC.blocking(self.log.thread, thread.thread_id)
        return "refused" if after is not None and after.failed_to_start else outcome

    def _next_run(self, thread_id: str) -> tuple[Attempt, ThreadInfo] | Outcome | None:
        log = self.log
        if (row := log.tables.thread(thread_id)) is None or (
            run := log.queue.head(thread_id)
        ) is None:
            return None
        info = log.info(row)
        if info.status == "running" or ending.is_held(log, run):
            return "taken"
        known = None if run.assistant_id else self.graphs.of(info)
        if not (self._takes(run) and (run.assistant_id or known)):
            return "refused"
        classes = {} if known is None or isinstance(known, Maker) else known._plan.classes
        if (request := log.queue.request(run.run_id, classes)) is None:
            return "taken"
        return Attempt(log, run, request, row.queue_revision, self._events), info

    def _queue_waking(self, thread: ThreadInfo) -> bool:
        """A thread that a server's run left goes on in a run like it, which clients can follow."""
        last = self.log.queue.last_kept(thread.thread_id, begun=True)
        if last is None or not (last.assistant_id and self._takes(last)):
            return False
        # A script that has used the thread since has left its own label and options.
        if thread.graph != last.graph_id and thread.updated_at > last.updated_at:
            return False
        if (request := self.log.queue.request(last.run_id)) is None:
            return False
        run = QueuedRun(str(uuid4()), *last[1:4], "reject", at := now(), at, 0.0, last.user_id)
        return bool(submit(self.log, [Draft(run, run_requests.waking(request))]))

    async def _perform(self, attempt: Attempt, thread: ThreadInfo) -> Outcome:
        timeout = self._host.run_timeout if self._host and attempt.queued.assistant_id else None

        def token() -> int | None:
            return attempt.writer.run if attempt.writer else None

        def work() -> Coroutine[Any, Any, Any]:
            return self._watched(self._attempt(attempt, thread), token, timeout)

        return await outcomes.settle(self.log, attempt, work, self.control)

    async def _attempt(self, attempt: Attempt, thread: ThreadInfo) -> Any:
        queued, request = attempt.queued, attempt.request
        running = (Draining(self.control), self.max_crashes)
        if not queued.assistant_id:
            async with self._opened(thread) as (graph, config, context):
                return await attempt.execute(graph, config, context, *running)
        assert self._host is not None
        config = run_requests.config_of_run(queued, request)
        label = "" if thread.status == "new" else thread.graph
        async with self._host.opened(
            queued.graph_id, config, request.get("context"), label
        ) as graph:
            context = run_requests.context_of(request, graph._plan.context_schema)
            return await attempt.execute(graph, config, context, *running)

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
        self, thread: ThreadInfo
    ) -> AsyncIterator[tuple[AnyGraph, dict[str, Any], Any]]:
        """The thread's graph, with the config and the context that could not be stored."""
        known, given = self.graphs.of(thread), self._config(thread) if self._config else None
        assert known is not None
        config = merge(given, {CONF: {"thread_id": thread.thread_id}})
        context = self._context(thread) if self._context and thread.context_withheld else None
        making = known.make(config, context) if isinstance(known, Maker) else nullcontext(known)
        async with making as graph:
            yield graph, config, context

    async def _execute(
        self, thread: ThreadInfo, graph: AnyGraph, config: dict[str, Any], context: Any
    ) -> None:
        options = RunOptions(context, control=Draining(self.control), started_by_worker=True)
        run = calls.new_run(graph, ASYNC, config, options, graph._plan.output)
        logger.debug("Going on with thread %r, which is %s.", thread.thread_id, thread.status)

        def token() -> int | None:
            return getattr(run.journal and run.journal.writer, "run", None)

        try:
            await self._watched(run.execute(None), token, None)
        except EmptyInputError:
            await self._park(thread, _NOTHING_STORED)
        except GraphDrained as drained:
            logger.info("Thread %r stopped: %s.", thread.thread_id, drained.reason)
        except Exception as error:
            if not (run.journal and run.journal.claimed) or isinstance(error, StaleRunError):
                raise
            logger.error("Thread %r failed.", thread.thread_id, exc_info=error)
        else:
            how = "paused" if run.step.tasks else "is done"
            logger.info("Thread %r %s.", thread.thread_id, how)

    async def _park(self, thread: ThreadInfo, reason: str) -> None:
        await ASYNC.blocking(self.log.park, thread.thread_id, reason)
        logger.error("Thread %r: %s", thread.thread_id, reason)


def awaiting(run: QueuedRun) -> ThreadInfo:
    """As much of a queued run's thread as a scheduler needs."""
    times = (run.created_at, run.created_at)
    return ThreadInfo(run.thread_id, "stopped", run.graph_id, *times, uses_queue=True)


class Draining(RunControl):
    """One run's control: it hears of the worker's drain, and its own reaches no other run."""

    def __init__(self, worker: RunControl) -> None:
        super().__init__()
        self._worker = worker

    @property
    def drain_reason(self) -> str | None:
        return self._reason or self._worker.drain_reason
