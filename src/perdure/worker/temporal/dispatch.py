"""Starts a workflow for each thread that the database says is due.

A workflow's id names the thread and the state that it was found in. So while one is open, any
process may ask for it again to no effect, and nobody has to remember across a crash what it asked.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from hashlib import sha256
from time import monotonic
from typing import NamedTuple

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy

from perdure._io.driver import now
from perdure._model.records import ThreadInfo
from perdure.worker.temporal.connection import Temporal, TemporalClient
from perdure.worker.temporal.workflow import DECISION, Advance

# Seconds before a thread that is still due is asked for again. They double from one to the other.
_SOON, _SELDOM = 2.0, 60.0


class _Asked(NamedTuple):
    again_at: float
    pause: float


class Dispatcher:
    def __init__(self, temporal: Temporal) -> None:
        self._client, self._queue = TemporalClient(temporal, "Runs wait"), temporal.task_queue
        self._asked: dict[str, _Asked] = {}  # by workflow id

    @property
    def stuck(self) -> int:
        """How many threads stay due although they were asked for long ago."""
        return sum(asked.pause == _SELDOM for asked in list(self._asked.values()))

    async def reconcile(self, threads: Sequence[ThreadInfo], whole: bool) -> bool:
        """`whole` says that no other thread is due. False if Temporal did not take them all."""
        wanted = {self._id_of(thread): thread for thread in threads}
        if whole:
            self._asked = {id: asked for id, asked in self._asked.items() if id in wanted}
        moment, never = monotonic(), _Asked(0.0, _SOON / 2)
        new = [id for id in wanted if self._asked.get(id, never).again_at <= moment]

        async def ask(client: Client, id: str) -> None:
            await self._start(client, wanted[id])
            pause = min(2 * self._asked.get(id, never).pause, _SELDOM)
            self._asked[id] = _Asked(monotonic() + _delay(wanted[id]) + pause, pause)

        return await self._client.each(ask, new)

    async def start(self, thread: ThreadInfo) -> bool:
        """False if Temporal is not there to take it. The database still has it."""
        return await self._client.each(self._start, [thread])

    async def _start(self, client: Client, thread: ThreadInfo) -> None:
        await client.start_workflow(
            Advance.run,
            thread.thread_id,
            id=self._id_of(thread),
            task_queue=self._queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            task_timeout=DECISION,
            start_delay=timedelta(seconds=delay) if (delay := _delay(thread)) else None,
        )

    def _id_of(self, thread: ThreadInfo) -> str:
        """It begins with the thread's id, as far as that is short and plain, to be searched for."""
        queue, state = self._queue, (thread.updated_at, thread.wake_at)
        plain = "".join(c if " " <= c <= "~" else "?" for c in thread.thread_id[:100])
        digest = sha256(ascii((queue, thread.thread_id, state)).encode()).hexdigest()
        return f"{plain}/{digest[:24]}"


@contextmanager
def announcing(temporal: Temporal) -> Iterator[Callable[[ThreadInfo], object]]:
    """For a process without a worker: a function that tells Temporal of a thread, and never waits.

    It only spares the thread the wait for a worker's next pass, so what it loses is not lost.
    """
    dispatcher, stop = Dispatcher(temporal), asyncio.Event()
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()

    def serve() -> None:
        with runner:
            runner.run(stop.wait())

    threading.Thread(target=serve, name="perdure-temporal", daemon=True).start()
    try:
        yield lambda thread: asyncio.run_coroutine_threadsafe(dispatcher.start(thread), loop)
    finally:
        loop.call_soon_threadsafe(stop.set)


def _delay(thread: ThreadInfo) -> float:
    return max((thread.wake_at or 0.0) - now(), 0.0)
