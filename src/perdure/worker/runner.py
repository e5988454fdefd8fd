"""Takes one thread onward. A scheduler decides which thread, and when."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple, Protocol

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._drive.config_merging import merge
from perdure._drive.options import RunOptions
from perdure._drive.recovery import ConfigWithheld, NotDue
from perdure._io.aio import ASYNC
from perdure._io.driver import now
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
from perdure.worker.graphs import KnownGraphs
from perdure.worker.graphs import Maker as Maker
from perdure.worker.graphs import logger as logger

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
# "taken": another run has the thread, or has had it. "refused": this worker cannot go on with it.
Outcome = Literal["ran", "taken", "refused", "unreachable"]


class Scheduler(Protocol):
    async def serve(self, runner: Runner, stop: asyncio.Event) -> None:
        """Call `runner.advance` for each thread that is due, until `stop` is set.

        Then return once those calls have ended. If cancelled, cancel them. While the runner has a
        `timetable`, also call its `fire` for each cron that is due.
        """


class NextTick(NamedTuple):
    cron_id: str
    version: float  # another after every change to the cron
    at: float


class Timetable(Protocol):
    """Crons, as a scheduler sees them. Each method blocks, and may raise `StorageError`."""

    def upcoming(self, until: float) -> list[NextTick]:
        """The soonest first."""

    def ticks(self, cron_id: str, count: int) -> list[float]:
        """The time of its next tick, which may have passed, and of those that are yet to come."""

    def fire(self, cron_id: str) -> None:
        """If it is due, queue its run. Of any number of calls for one tick, one does."""


class Runner:
    def __init__(
        self,
        log: RowLog,
        graphs: Sequence[AnyGraph | Maker],
        context: Factory | None,
        config: Factory | None,
        max_crashes: int,
    ) -> None:
        self.log = log
        self.graphs = KnownGraphs(graphs)
        self.labels = set(self.graphs.labels)  # of the threads that it goes on with
        self.on_queued: Callable[[], None] | None = None  # a scheduler's; any thread may call it
        self.timetable: Timetable | None = None
        self.control = RunControl()  # drains every run
        self._context, self._config, self.max_crashes = context, config, max_crashes

    def due(self, limit: int) -> list[ThreadInfo]:
        """The threads that runs hold or have crashed in, and then the due ones. It blocks."""
        due = [thread for label in self.labels for thread in self._due(label, limit)]
        random.shuffle(due)  # so that workers seldom reach for the same thread
        return [*filter(self._may_be_ours, self.log.held(self.labels)), *due]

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

    def queued(self, limit: int) -> list[ThreadInfo]:
        """Those of `due` that `on_queued` tells of, which cost little to find. It blocks."""
        return []

    async def attend(self) -> None:
        """Do what belongs to no one thread, until cancelled."""
        await asyncio.Event().wait()

    async def advance(self, thread: ThreadInfo) -> Outcome:
        """If the thread is still due, run it from its last checkpoint to a pause or the end."""
        if (known := self.graphs.of(thread)) is None:
            return "refused"
        try:
            if thread.status == "crashed" and thread.crashes >= self.max_crashes:
                await self._park(thread, _KILLS_WORKERS.format(thread.crashes))
            else:
                await self._run(thread, known)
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
        return "ran"

    async def _run(self, thread: ThreadInfo, known: AnyGraph | Maker) -> None:
        given = self._config(thread) if self._config else None
        config = merge(given, {CONF: {"thread_id": thread.thread_id}})
        context = self._context(thread) if self._context and thread.context_withheld else None
        making = known.make(config, context) if isinstance(known, Maker) else nullcontext(known)
        async with making as graph:
            await self._execute(thread, graph, config, context)

    async def _execute(
        self, thread: ThreadInfo, graph: AnyGraph, config: dict[str, Any], context: Any
    ) -> None:
        options = RunOptions(context, control=Draining(self.control), started_by_worker=True)
        run = calls.new_run(graph, ASYNC, config, options, graph._plan.output)
        logger.debug("Going on with thread %r, which is %s.", thread.thread_id, thread.status)
        try:
            await run.execute(None)
        except EmptyInputError:
            await self._park(thread, _NOTHING_STORED)
        except GraphDrained as drained:
            logger.info("Thread %r stopped: %s.", thread.thread_id, drained.reason)
        except Exception as error:
            if not (run.journal and run.journal.claimed) or isinstance(error, StaleRunError):
                raise
            logger.error("Thread %r failed.", thread.thread_id, exc_info=error)
        else:
            logger.info(
                "Thread %r %s.", thread.thread_id, "paused" if run.step.tasks else "is done"
            )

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
