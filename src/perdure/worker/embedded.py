"""The scheduler that needs nothing but the database: it asks that what is due."""

from __future__ import annotations

import asyncio
import random
from functools import partial
from time import monotonic
from typing import NamedTuple

from perdure._drive.aio import ASYNC
from perdure._drive.driver import now
from perdure._model.errors import StorageError
from perdure._model.records import ThreadInfo
from perdure.worker.runner import Runner, logger

_LEAVE_FOR = {"taken": 0.1, "unreachable": 1.0, "refused": 60.0}  # seconds
# A thread that has been in this many crashes runs beside no other such thread, so that one that
# kills workers does not get its neighbours parked with it.
_SUSPECT = 2


class _Job(NamedTuple):
    thread: ThreadInfo
    task: asyncio.Task[None]


class EmbeddedScheduler:
    """Any number of workers on one machine may share a database."""

    def __init__(self, concurrency: int = 32, poll: float = 0.25) -> None:
        if concurrency < 1 or not poll > 0:
            raise ValueError("concurrency must be at least 1, and poll more than 0 seconds.")
        self._concurrency, self._poll = concurrency, poll
        self._jobs: dict[str, _Job] = {}
        self._left: dict[str, tuple[float, float]] = {}  # until when, unless updated after when
        self._backlog = False  # more was due at the last look than there was room for
        self._unreachable = False

    async def serve(self, runner: Runner, stop: asyncio.Event) -> None:
        stopped = asyncio.ensure_future(stop.wait())
        try:
            while not stop.is_set():
                await self._look(runner)
                waits = [stopped, *(self._tasks() if self._backlog else ())]
                await asyncio.wait(waits, timeout=self._poll, return_when=asyncio.FIRST_COMPLETED)
            await self._join()
        finally:
            stopped.cancel()
            for task in self._tasks():
                task.cancel()
            await self._join()

    async def catch_up(self, runner: Runner) -> int:
        """Go on with threads until none is due. Returns how many runs that took."""
        started = 0
        while count := self._start(runner, await ASYNC.blocking(self._find, runner)):
            started += count
            await self._join()
        return started

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [job.task for job in self._jobs.values()]

    async def _join(self) -> None:
        if self._jobs:
            await asyncio.wait(self._tasks())

    async def _look(self, runner: Runner) -> None:
        try:
            found = await ASYNC.blocking(self._find, runner)
        except StorageError as error:
            if not self._unreachable:
                logger.error("The worker waits for its database. %s", error)
            self._unreachable, self._backlog = True, False
        else:
            self._unreachable = False
            self._start(runner, found)

    def _find(self, runner: Runner) -> list[ThreadInfo]:
        """The threads that runs hold or have crashed in, and then the due ones."""
        limit = 2 * self._concurrency + len(self._left)
        due = [thread for label in runner.graphs for thread in runner.log.due(label, now(), limit)]
        random.shuffle(due)  # so that workers seldom reach for the same thread
        return runner.log.held(runner.graphs) + due

    def _start(self, runner: Runner, found: list[ThreadInfo]) -> int:
        self._backlog, started, moment = False, 0, monotonic()
        listed = {thread.thread_id for thread in found}
        self._left = {id: left for id, left in self._left.items() if id in listed}
        for thread in found:
            until, updated_at = self._left.get(thread.thread_id, (0.0, 0.0))
            if (job := self._jobs.get(thread.thread_id)) is not None:
                if thread.status == "running" and not thread.crashes:  # it is above suspicion now
                    self._jobs[thread.thread_id] = job._replace(thread=thread)
                if thread.cancelling and not job.task.cancelling():
                    job.task.cancel()
            elif thread.status == "running" or (moment < until and thread.updated_at == updated_at):
                continue
            elif len(self._jobs) >= self._concurrency or self._must_wait(thread):
                self._backlog = True
            else:
                task = asyncio.create_task(self._advance(runner, thread))
                self._jobs[thread.thread_id] = _Job(thread, task)
                task.add_done_callback(partial(self._forget, thread.thread_id))
                started += 1
        return started

    def _must_wait(self, thread: ThreadInfo) -> bool:
        suspects = (job.thread.crashes >= _SUSPECT for job in self._jobs.values())
        return thread.crashes >= _SUSPECT and any(suspects)

    async def _advance(self, runner: Runner, thread: ThreadInfo) -> None:
        if pause := _LEAVE_FOR.get(await runner.advance(thread)):
            self._left[thread.thread_id] = (monotonic() + pause, thread.updated_at)

    def _forget(self, thread_id: str, _task: object) -> None:
        del self._jobs[thread_id]
