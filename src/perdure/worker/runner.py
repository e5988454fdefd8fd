"""Takes one thread onward. A scheduler decides which thread, and when."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._drive.aio import ASYNC
from perdure._drive.config import merge
from perdure._drive.driver import now
from perdure._drive.waking import ConfigWithheld, NotDue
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

logger = logging.getLogger("perdure.worker")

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


class Maker(NamedTuple):
    """A graph that is made anew for each run, from the worker's config and context for it."""

    label: str
    make: Callable[[dict[str, Any], Any], AbstractAsyncContextManager[AnyGraph]]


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
        self.graphs = _by_label(graphs)
        self.labels = set(self.graphs)  # of the threads that it goes on with
        self.on_queued: Callable[[], None] | None = None  # a scheduler's; any thread may call it
        self.timetable: Timetable | None = None
        self.control = RunControl()  # drains every run
        self._context, self._config, self.max_crashes = context, config, max_crashes

    def due(self, limit: int) -> list[ThreadInfo]:
        """The threads that runs hold or have crashed in, and then the due ones. It blocks."""
        due = [thread for label in self.labels for thread in self.log.due(label, now(), limit)]
        random.shuffle(due)  # so that workers seldom reach for the same thread
        return self.log.held(self.labels) + due

    def queued(self, limit: int) -> list[ThreadInfo]:
        """Those of `due` that `on_queued` tells of, which cost little to find. It blocks."""
        return []

    async def attend(self) -> None:
        """Do what belongs to no one thread, until cancelled."""
        await asyncio.Event().wait()

    async def advance(self, thread: ThreadInfo) -> Outcome:
        """If the thread is still due, run it from its last checkpoint to a pause or the end."""
        if thread.graph not in self.graphs:
            return "refused"
        try:
            if thread.status == "crashed" and thread.crashes >= self.max_crashes:
                await self._park(thread, _KILLS_WORKERS.format(thread.crashes))
            else:
                await self._run(thread)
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

    async def _run(self, thread: ThreadInfo) -> None:
        given = self._config(thread) if self._config else None
        config = merge(given, {CONF: {"thread_id": thread.thread_id}})
        context = self._context(thread) if self._context and thread.context_withheld else None
        known = self.graphs[thread.graph]
        making = known.make(config, context) if isinstance(known, Maker) else nullcontext(known)
        async with making as graph:
            await self._execute(thread, graph, config, context)

    async def _execute(
        self, thread: ThreadInfo, graph: AnyGraph, config: dict[str, Any], context: Any
    ) -> None:
        run = calls.new_run(graph, ASYNC, config, graph._plan.output, context)
        run.waking, run.control = True, Draining(self.control)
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


def _by_label(graphs: Sequence[AnyGraph | Maker]) -> Mapping[str, AnyGraph | Maker]:
    found: dict[str, AnyGraph] = {}
    for graph in (one for one in graphs if not isinstance(one, Maker)):
        for label in graph._plan.labels:
            if found.setdefault(label, graph)._plan is not graph._plan:
                raise ValueError(
                    f"Two graphs go by {label!r}, so their threads cannot be told apart. "
                    "Give each a name of its own with compile(name=...)."
                )
    return {**{one.label: one for one in graphs if isinstance(one, Maker)}, **found}
