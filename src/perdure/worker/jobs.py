"""The threads that a worker has in hand, whichever scheduler gave them to it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

from perdure._model.records import ThreadInfo

T = TypeVar("T")

# For this many tries before it would be parked, a thread runs beside no other such thread, so
# that one that kills workers does not get its neighbours parked with it.
_LAST_TRIES = 2


class _Job(NamedTuple):
    thread: ThreadInfo
    task: asyncio.Task[Any]


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, thread_id: str) -> bool:
        return thread_id in self._jobs

    def start(self, thread: ThreadInfo, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._jobs[thread.thread_id] = _Job(thread, task)
        task.add_done_callback(lambda _: self._jobs.pop(thread.thread_id))
        return task

    def heed(self, thread: ThreadInfo) -> None:
        """Act on what the database now says of a thread that is in hand."""
        job = self._jobs[thread.thread_id]
        if thread.status == "running" and not thread.crashes:  # it is above suspicion now
            self._jobs[thread.thread_id] = job._replace(thread=thread)

    def must_wait(self, thread: ThreadInfo, max_crashes: int) -> bool:
        def is_suspect(one: ThreadInfo) -> bool:
            return one.status == "crashed" and one.crashes >= max_crashes - _LAST_TRIES

        return is_suspect(thread) and any(is_suspect(job.thread) for job in self._jobs.values())

    def tasks(self) -> list[asyncio.Task[Any]]:
        return [job.task for job in self._jobs.values()]

    async def join(self) -> None:
        if self._jobs:
            await asyncio.wait(self.tasks())

    async def cancel(self) -> None:
        for task in self.tasks():
            task.cancel()
        await self.join()
