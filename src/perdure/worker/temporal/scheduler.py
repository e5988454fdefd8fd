"""A worker's side of Temporal: the pass over the database, and the activities."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import timedelta
from time import monotonic

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from perdure import __version__
from perdure._io.aio import ASYNC
from perdure._io.driver import now
from perdure._io.periodic import Alarm
from perdure._model.errors import StorageError
from perdure._model.records import ThreadInfo
from perdure._storage.postgres.tables import PostgresTables
from perdure.worker.graphs import logger
from perdure.worker.jobs import Jobs
from perdure.worker.ports import Outcome
from perdure.worker.runner import Runner
from perdure.worker.temporal.connection import Temporal
from perdure.worker.temporal.dispatch import Dispatcher
from perdure.worker.temporal.schedules import Schedules
from perdure.worker.temporal.workflow import ADVANCE, FIRE, HEARTBEAT, Advance, Tick

NEEDS_POSTGRES = (
    "Temporal needs Postgres as the database. Its workers may be on any machine, and a SQLite "
    "file and its locks are safe on only one."
)

_BATCH = 500  # due threads of each graph in one pass
_AHEAD = 10.0  # seconds before its time that a sleep becomes a timer of Temporal's
_TRIES = 15  # at a thread that is held, after its worker fell silent: about 40 s, past any lease
_AGAIN = 1.0  # seconds between tries to reach Temporal
_GOODBYE = 2.0  # seconds for telling Temporal of the last runs


class TemporalScheduler:
    """Workers on one task queue share one database, and should serve the same graphs.

    Every `poll` seconds each looks there for due threads that Temporal has not been told of.
    """

    def __init__(self, temporal: Temporal, concurrency: int = 32, poll: float = 0.5) -> None:
        if concurrency < 1 or not poll > 0:
            raise ValueError("concurrency must be at least 1, and poll more than 0 seconds.")
        self._temporal, self._concurrency, self._poll = temporal, concurrency, poll

    async def serve(self, runner: Runner, stop: asyncio.Event) -> None:
        if not isinstance(runner.log.tables, PostgresTables):
            raise ValueError(NEEDS_POSTGRES)
        jobs = Jobs()
        polling = asyncio.create_task(self._take_tasks(_Activities(runner, jobs, stop)))
        looking = asyncio.create_task(self._keep_reconciled(runner, jobs))
        timing = asyncio.create_task(self._keep_scheduled(runner))
        tasks = [polling, looking, timing, asyncio.create_task(stop.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            polling.cancel()
            await jobs.join()
        finally:
            for task in tasks:
                if not task.cancelling():  # a second time would cut Temporal's shutdown short
                    task.cancel()
            await jobs.cancel()
            await asyncio.wait(tasks, timeout=_GOODBYE)

    async def _take_tasks(self, activities: _Activities) -> None:
        failing = False
        while not activities.stop.is_set():
            try:
                await Worker(
                    await self._temporal.connect(),
                    task_queue=self._temporal.task_queue,
                    workflows=[Advance, Tick],
                    activities=[activities.advance, activities.fire],
                    build_id=__version__,  # or it would hash every module, and block the loop
                    max_concurrent_activities=self._concurrency,
                    max_cached_workflows=0,  # or a workflow would wait for its dead worker
                    max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT),
                ).run()
            except Exception as error:
                if not failing:
                    said = str(error) or "It does not answer."
                    logger.error("The worker waits for Temporal. %s", said)
                failing = True
                await asyncio.sleep(_AGAIN)

    async def _keep_reconciled(self, runner: Runner, jobs: Jobs) -> None:
        dispatcher, news, next_pass = Dispatcher(self._temporal), Alarm(), 0.0
        runner.on_queued = news.ring
        try:
            while True:
                if whole := monotonic() >= next_pass:
                    next_pass = monotonic() + self._poll
                with suppress(StorageError):  # the runs that it holds up say so
                    found = await ASYNC.blocking(_find, runner, _BATCH + dispatcher.stuck, whole)
                    if not await dispatcher.reconcile(_unattended(found, jobs), whole):
                        next_pass = min(next_pass, monotonic() + _AGAIN)
                await news.wait(next_pass - monotonic())
        finally:
            runner.on_queued = None

    async def _keep_scheduled(self, runner: Runner) -> None:
        while runner.timetable is None:
            await asyncio.sleep(self._poll)
        await Schedules(self._temporal, runner.timetable).keep_reconciled()


def _not_now() -> ApplicationError:
    """In place of the error itself, whose text would go into the workflow's history."""
    return ApplicationError("not now", category=ApplicationErrorCategory.BENIGN)


def _find(runner: Runner, limit: int, whole: bool) -> list[ThreadInfo]:
    if not whole:
        return runner.queued(limit)
    soon = (runner.log.due(label, now() + _AHEAD, limit) for label in runner.labels)
    return [*runner.due(limit), *(thread for threads in soon for thread in threads)]


def _unattended(found: list[ThreadInfo], jobs: Jobs) -> list[ThreadInfo]:
    for thread in found:
        if thread.thread_id in jobs:
            jobs.heed(thread)
    held = {thread.thread_id for thread in found if thread.status == "running"}
    return [one for one in found if one.thread_id not in held and one.thread_id not in jobs]


class _Activities:
    def __init__(self, runner: Runner, jobs: Jobs, stop: asyncio.Event) -> None:
        self._runner, self._jobs, self.stop = runner, jobs, stop

    @activity.defn(name=FIRE)
    async def fire(self, cron_id: str) -> None:
        if (timetable := self._runner.timetable) is None:
            raise _not_now()
        try:
            for at in await ASYNC.blocking(timetable.ticks, cron_id, 1):
                if 0 < (early := at - now()) <= HEARTBEAT:  # Temporal's clock is ahead of ours
                    await asyncio.sleep(early)
            await ASYNC.blocking(timetable.fire, cron_id)
            return
        except StorageError:
            pass
        raise _not_now()

    @activity.defn(name=ADVANCE)
    async def advance(self, thread_id: str) -> str:
        work = asyncio.create_task(self._advance(thread_id, activity.info().attempt))
        while not work.done():
            activity.heartbeat()
            # Temporal cancels what it has given up on, but only the database ends a live run.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work], timeout=HEARTBEAT)
        if work.cancelled() or (error := work.exception()) is not None:
            if not work.cancelled() and not isinstance(error, StorageError):
                logger.error("Thread %r cannot go on here.", thread_id, exc_info=error)
        elif (outcome := work.result()) is not None:
            return outcome
        raise _not_now()

    async def _advance(self, thread_id: str, attempt: int) -> Outcome | None:
        """None if Temporal should try again."""
        runner, jobs = self._runner, self._jobs
        if (thread := await ASYNC.blocking(runner.log.thread, thread_id)) is None:
            return "taken"
        if (early := (thread.wake_at or 0.0) - now()) > HEARTBEAT:
            thread = thread._replace(wake_at=None)  # so it is here for a queued run, if anything
        elif early > 0:  # Temporal's clock is ahead of ours
            await asyncio.sleep(early)
        if self.stop.is_set() or jobs.must_wait(thread, runner.max_crashes):
            return None
        if thread.status == "running" or thread_id in jobs:
            # After a worker has fallen silent, its lease has yet to run out.
            return None if 1 < attempt <= _TRIES else "taken"
        outcome = await jobs.start(thread, runner.advance(thread))
        return None if outcome == "unreachable" or self.stop.is_set() else outcome
