"""Carries a run's events from the worker that has it to its followers, in any process.

An event is stored before anyone sees it, so its id means the same after a crash and on every
replica. All runs of a process share one commit at a time. Followers in that process are then
handed the chunk; others find it by polling. A follower that falls behind reads from the database,
so it holds up no run and keeps nothing waiting in memory.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from time import monotonic

from perdure._io.aio import ASYNC
from perdure._model.errors import StorageError
from perdure.server.settings import HEARTBEAT
from perdure.server.tables.events import Event, Events
from perdure.server.tables.runs import Run

_POLL = 0.05  # seconds between looks at the runs of other processes
_GATHER = 0.01  # seconds between two commits, at the least
_UNSENT = 2**20  # bytes of one run that may wait for the database
_MAILBOX = 4  # chunks


class _Follower:
    def __init__(self, after: int) -> None:
        self.after = after  # the last id that it has passed on
        self.mail: deque[Sequence[Event]] = deque(maxlen=_MAILBOX)
        self.behind = False  # the database has what its mail does not
        self.over = False
        self.news = asyncio.Event()


class Streams:
    def __init__(self, events: Events) -> None:
        self._events = events
        # On the API's event loop.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._followers: dict[str, set[_Follower]] = {}
        self._polling: asyncio.Task[None] | None = None
        # On the worker's.
        self._unsent: dict[Publisher, list[Event]] = {}
        self._committing: asyncio.Task[None] | None = None

    @property
    def following(self) -> int:
        return sum(map(len, list(self._followers.values())))

    # Publishing

    async def publisher(self, run: Run) -> Publisher:
        if run.attempts == 1:
            return Publisher(self, run, 0)
        progress = await ASYNC.blocking(self._events.progress, [run.run_id])
        return Publisher(self, run, progress.get(run.run_id, 0))

    def _send(self, publisher: Publisher, event: Event) -> None:
        self._unsent.setdefault(publisher, []).append(event)
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit())

    async def _commit(self) -> None:
        while self._unsent:
            batch, self._unsent, began = self._unsent, {}, monotonic()
            chunks = [(publisher.run, events) for publisher, events in batch.items()]
            try:
                kept = await ASYNC.blocking(self._events.append, chunks)
            except Exception as error:
                for publisher in batch:
                    self._unsent.pop(publisher, None)
                    publisher.settle(0, error)
                continue
            self._tell([(r.run_id, e) for (r, e), ok in zip(chunks, kept, strict=True) if ok])
            for publisher, events in batch.items():
                publisher.settle(sum(len(event.data) for event in events), None)
            await asyncio.sleep(began + _GATHER - monotonic())

    def ended(self, run_id: str) -> None:
        """Spares this process's followers the wait for a poll. Any thread may call it."""
        self._tell([(run_id, ())])

    def _tell(self, chunks: list[tuple[str, Sequence[Event]]]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(self._deliver, chunks)

    # Following

    def _deliver(self, chunks: list[tuple[str, Sequence[Event]]]) -> None:
        for run_id, events in chunks:
            for follower in self._followers.get(run_id, ()):
                if events:
                    follower.mail.append(events)
                else:
                    follower.over = follower.behind = True
                follower.news.set()

    async def follow(self, run_id: str, after: int) -> AsyncGenerator[Sequence[Event], None]:
        """The events after this id, until the run is over. An empty chunk is a heartbeat."""
        self._loop, follower = asyncio.get_running_loop(), _Follower(after)
        self._followers.setdefault(run_id, set()).add(follower)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            while True:
                follower.news.clear()
                if events := await self._next(run_id, follower):
                    follower.after = events[-1].id
                    yield events
                elif follower.over and not follower.behind:
                    return
                elif not await _within(HEARTBEAT, follower.news):
                    yield ()
        finally:
            self._followers[run_id].discard(follower)
            if not self._followers[run_id]:
                del self._followers[run_id]

    async def _next(self, run_id: str, follower: _Follower) -> Sequence[Event]:
        while follower.mail:
            events = follower.mail.popleft()
            if events[0].id == follower.after + 1:
                return events
            follower.behind = follower.behind or events[-1].id > follower.after
        if not follower.behind:
            return ()
        follower.behind = False
        events = await asyncio.to_thread(self._events.after, run_id, follower.after)
        follower.behind = follower.behind or bool(events)
        return events

    async def _poll(self) -> None:
        while run_ids := list(self._followers):
            began = monotonic()
            with suppress(StorageError):  # followers wait for the database to come back
                progress = await asyncio.to_thread(self._events.progress, run_ids)
                for run_id in run_ids:
                    for follower in self._followers.get(run_id, ()):
                        _note(follower, progress.get(run_id))
            await asyncio.sleep(max(_POLL, 4 * (monotonic() - began)))


def _note(follower: _Follower, last: int | None) -> None:
    known = max(follower.after, follower.mail[-1][-1].id if follower.mail else 0)
    if not follower.over and (last is None or last > known):
        follower.over, follower.behind = last is None, True
        follower.news.set()


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class Publisher:
    """The events of one attempt at a run."""

    def __init__(self, streams: Streams, run: Run, last: int) -> None:
        self.run, self._streams, self._last = run, streams, last
        self._waiting = 0  # bytes
        self._failure: Exception | None = None
        self._settled = asyncio.Event()

    async def publish(self, name: str, data: bytes) -> None:
        await self.drain(_UNSENT)
        self._last += 1
        self._waiting += len(data)
        self._streams._send(self, Event(self._last, name, data))

    async def drain(self, leave: int = 0) -> None:
        while self._waiting > leave and self._failure is None:
            self._settled.clear()
            await self._settled.wait()
        if self._failure is not None:
            raise self._failure

    def settle(self, size: int, failure: Exception | None) -> None:
        self._waiting -= size
        self._failure = self._failure or failure
        self._settled.set()
