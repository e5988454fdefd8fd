"""Carries a queued run's events to those who follow it, in any process.

An event is stored before anyone sees it, so its id means the same after a crash and on every
replica. Followers in the worker's process are handed each chunk, and others find it by polling. A
follower that falls behind reads from the database, so it holds up no run and fills no memory.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from contextvars import Context
from time import monotonic
from weakref import WeakValueDictionary

from perdure._io.aio import ASYNC, is_set_within
from perdure._model.errors import StorageError
from perdure._storage.log import RowLog
from perdure._storage.queue.events import Chunk, Event, Events, ThreadEvents

HEARTBEAT = 5.0  # seconds
BEYOND = 2**62  # every event's id, for one who waits only for the end

_FIRST_POLL, _POLL = 0.01, 0.05  # seconds between looks at the runs of other processes
_MAILBOX = 4  # chunks


_shared: WeakValueDictionary[object, Followers] = WeakValueDictionary()


class _Follower:
    def __init__(self, after: int) -> None:
        self.after = after  # the last id that it has passed on
        self.mail: deque[Sequence[Event]] = deque(maxlen=_MAILBOX)
        self.behind = False  # the database has what its mail does not
        self.over = False
        self.news = asyncio.Event()


class Followers:
    """Those on one event loop. With `ThreadEvents` they follow threads, by polling alone."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._loop: asyncio.AbstractEventLoop | None = None
        self._followers: dict[str, set[_Follower]] = {}
        self._polling: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return sum(map(len, list(self._followers.values())))

    def _tell(self, chunks: Sequence[Chunk]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(self._deliver, chunks)

    def _deliver(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            for follower in self._followers.get(chunk.run_id, ()):
                if chunk.events:
                    follower.mail.append(chunk.events)
                else:
                    follower.over = follower.behind = True
                follower.news.set()

    async def follow(self, run_id: str, after: int) -> AsyncGenerator[Sequence[Event], None]:
        """The events after this id, until the run is over. An empty chunk is a heartbeat."""
        self._loop, follower = asyncio.get_running_loop(), _Follower(after)
        if not self._followers:
            self._events.listeners.append(self._tell)
        self._followers.setdefault(run_id, set()).add(follower)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll(), context=Context())
        try:
            while True:
                follower.news.clear()
                if events := await self._next(run_id, follower):
                    follower.after = events[-1].id
                    yield events
                elif follower.over and not follower.behind:
                    return
                elif not await is_set_within(follower.news, HEARTBEAT):
                    yield ()
        finally:
            self._followers[run_id].discard(follower)
            if not self._followers[run_id]:
                del self._followers[run_id]
            if not self._followers:
                self._events.listeners.remove(self._tell)

    async def _next(self, run_id: str, follower: _Follower) -> Sequence[Event]:
        while follower.mail:
            events = follower.mail.popleft()
            if events[0].id == follower.after + 1:
                return events
            follower.behind = follower.behind or events[-1].id > follower.after
        if not follower.behind:
            return ()
        follower.behind = False
        if follower.after == BEYOND:
            return ()
        events = await ASYNC.blocking(self._events.after, run_id, follower.after)
        follower.behind = follower.behind or bool(events)
        return events

    async def _poll(self) -> None:
        pause = _FIRST_POLL
        while run_ids := list(self._followers):
            began = monotonic()
            with suppress(StorageError):  # followers wait for the database to come back
                progress = await ASYNC.blocking(self._events.progress, run_ids)
                for run_id in run_ids:
                    for follower in self._followers.get(run_id, ()):
                        _note(follower, progress.get(run_id))
            await asyncio.sleep(max(pause, 4 * (monotonic() - began)))
            pause = min(1.5 * pause, _POLL)


def followers_of(log: RowLog, by_thread: bool) -> Followers:
    """For the running event loop. They last for as long as any of them follows."""
    key = (log, asyncio.get_running_loop(), by_thread)
    if (found := _shared.get(key)) is None:
        found = _shared[key] = Followers(ThreadEvents(log.rows) if by_thread else log.events)
    return found


def _note(follower: _Follower, last: int | None) -> None:
    known = max(follower.after, follower.mail[-1][-1].id if follower.mail else 0)
    if not follower.over and (last is None or last > known):
        follower.over, follower.behind = last is None, True
        follower.news.set()
