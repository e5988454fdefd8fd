"""The scheduler that needs nothing but the database: it asks that what is due."""

from __future__ import annotations

import asyncio
from collections import deque
from math import inf
from time import monotonic

from perdure._io import baton
from perdure._io.aio import ASYNC
from perdure._io.driver import now
from perdure._io.periodic import Alarm
from perdure._model.errors import StorageError
from perdure._model.records import ThreadInfo
from perdure.worker.finding import is_awaiting
from perdure.worker.graphs import logger
from perdure.worker.jobs import Jobs
from perdure.worker.runner import Runner

_LEAVE_FOR = {"taken": 0.1, "unreachable": 1.0, "refused": 60.0}  # seconds
_GATHER = 0.02  # seconds between a busy worker's looks. Runs that begin together share commits
_TICKS = 500  # in one look


class EmbeddedScheduler:
    """The default scheduler, which finds due work in the database itself.

    Any number of workers on one machine may share a database.
    """

    def __init__(self, concurrency: int = 32, poll: float = 0.25) -> None:
        if concurrency < 1 or not poll > 0:
            raise ValueError("concurrency must be at least 1, and poll more than 0 seconds.")
        self._concurrency, self._poll = concurrency, poll
        self._jobs = Jobs()
        self._left: dict[str, tuple[float, float]] = {}  # until when, unless updated after when
        self._backlog = False  # the last look left threads that only a whole look finds
        self._took_at = self._looked_at = -inf  # when it last started a thread, and looked
        self._unreachable = False
        self._advanced = 0  # threads, not counting those whose run was only put off
        self._waiting: deque[ThreadInfo] = deque()  # those that it had no room for
        self._stop: asyncio.Event | None = None  # while it serves

    async def serve(self, runner: Runner, stop: asyncio.Event) -> None:
        """Finds due work in the database and gives it to `runner`, until `stop` is set."""
        news = Alarm()
        stopped, told = asyncio.ensure_future(stop.wait()), asyncio.ensure_future(news.wait(None))
        runner.on_queued = news.ring
        next_look, self._stop = 0.0, stop
        try:
            while not stop.is_set():
                if self._jobs and (early := self._looked_at + _GATHER - monotonic()) > 0:
                    await asyncio.sleep(early)
                    continue
                if whole := monotonic() >= next_look or (self._backlog and not told.done()):
                    next_look = monotonic() + self._poll
                if told.done():
                    told = asyncio.ensure_future(news.wait(None))
                if whole or len(self._waiting) <= self._concurrency // 4:  # or it has enough to do
                    await self._look(runner, whole)
                waits = [stopped, told, *(self._jobs.tasks() if self._backlog else ())]
                # Work comes in bursts, so it looks for queued runs more often after some.
                lull = monotonic() - self._took_at
                left = max(min(next_look - monotonic(), lull / 4), self._poll / 10)
                await asyncio.wait(waits, timeout=left, return_when=asyncio.FIRST_COMPLETED)
            await self._jobs.join()
        finally:
            runner.on_queued = self._stop = None
            stopped.cancel()
            told.cancel()
            await self._jobs.cancel()

    async def catch_up(self, runner: Runner) -> int:
        """Go on with threads until none is due. Returns how many runs that took."""
        before = self._advanced
        await ASYNC.blocking(self._find, runner)  # by which a runner may come by its timetable
        await _fire_crons(runner)  # once, since one might tick faster than its runs end
        while self._start(runner, await ASYNC.blocking(self._find, runner)):
            await self._jobs.join()
            if runner.control.drain_reason:  # a drained run is due again at once
                break
        return self._advanced - before

    async def _look(self, runner: Runner, whole: bool) -> None:
        self._looked_at = monotonic()
        try:
            if whole:
                await _fire_crons(runner)
            found = await ASYNC.blocking(baton.passed_on(self._find_own), runner, whole)
        except StorageError as error:
            if not self._unreachable:
                logger.error("The worker waits for its database. %s", error)
            self._unreachable, self._backlog = True, False
        else:
            self._unreachable = False
            self._start(runner, found, whole)

    def _find(self, runner: Runner, whole: bool = True) -> list[ThreadInfo]:
        return (runner.due if whole else runner.queued)(2 * self._concurrency + len(self._left))

    def _find_own(self, runner: Runner, whole: bool) -> list[ThreadInfo]:
        """It reserves no more than it can begin at once, or an idle worker would get none."""
        found, room = self._find(runner, whole), max(self._concurrency - len(self._jobs), 0)
        new = [one for one in found if one.thread_id not in self._jobs and not self._leaves(one)]
        return runner._finder.reserved(found, new[:room])

    def _leaves(self, thread: ThreadInfo) -> bool:
        until, updated_at = self._left.get(thread.thread_id, (0.0, 0.0))
        is_left = thread.updated_at == updated_at and monotonic() < until
        return is_left or thread.status == "running"

    def _start(self, runner: Runner, found: list[ThreadInfo], whole: bool = True) -> int:
        if whole:
            listed = {thread.thread_id for thread in found}
            self._left = {id: left for id, left in self._left.items() if id in listed}
        taken = [self._take(runner, thread) for thread in found]
        self._waiting = deque(one for one, was in zip(found, taken, strict=True) if was is None)
        self._backlog = not all(map(is_awaiting, self._waiting))  # a queued run's end is news
        return taken.count(True)

    def _take(self, runner: Runner, thread: ThreadInfo) -> bool | None:
        """Whether it has started the thread. None if that must wait for room."""
        if thread.thread_id in self._jobs:
            self._jobs.heed(thread)
            return False
        if self._leaves(thread):
            return False
        if len(self._jobs) >= self._concurrency or self._jobs.must_wait(thread, runner.max_crashes):
            return None
        job, self._took_at = self._jobs.start(thread, self._advance(runner, thread)), monotonic()
        job.add_done_callback(lambda _: self._start_next(runner))
        return True

    def _start_next(self, runner: Runner) -> None:
        """Without a new look, which takes long when many threads have crashed."""
        serves = self._stop is not None and not self._stop.is_set()
        while serves and self._waiting and len(self._jobs) < self._concurrency:
            self._take(runner, self._waiting.popleft())

    async def _advance(self, runner: Runner, thread: ThreadInfo) -> None:
        outcome = await runner.advance(thread)
        self._advanced += outcome != "put off"
        if pause := _LEAVE_FOR.get(outcome):
            self._left[thread.thread_id] = (monotonic() + pause, thread.updated_at)


async def _fire_crons(runner: Runner) -> None:
    if (timetable := runner.timetable) is not None:
        for cron in (await ASYNC.blocking(timetable.upcoming, now()))[:_TICKS]:
            await ASYNC.blocking(timetable.fire, cron.cron_id)
