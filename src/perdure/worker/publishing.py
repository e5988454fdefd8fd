"""Stores the events of the queued runs that a worker is on. They share one commit at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from time import monotonic

from perdure._io.aio import ASYNC
from perdure._storage.queue.events import Chunk, Event, Events

_GATHER = 0.01  # seconds between two commits, at the least
_UNSENT = 2**20  # bytes of one run that may wait for the database


class EventWriter:
    def __init__(self) -> None:
        self._unsent: dict[Publisher, list[Event]] = {}
        self._committing: asyncio.Task[None] | None = None

    def send(self, publisher: Publisher, event: Event) -> None:
        self._unsent.setdefault(publisher, []).append(event)
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit(publisher.table))

    async def _commit(self, table: Events) -> None:
        while self._unsent:
            batch, self._unsent, began = self._unsent, {}, monotonic()
            chunks = [Chunk(one.run_id, one.attempt, events) for one, events in batch.items()]
            try:
                await ASYNC.blocking(table.append, chunks)
            except Exception as error:
                for publisher in batch:
                    self._unsent.pop(publisher, None)
                    publisher.settle(0, error)
                continue
            for publisher, events in batch.items():
                publisher.settle(sum(len(event.data) for event in events), None)
            await asyncio.sleep(began + _GATHER - monotonic())


class Publisher:
    """The events of one attempt at a run. `last` is the id of the last that is stored already."""

    def __init__(
        self, writer: EventWriter, table: Events, run_id: str, attempt: int, last: int
    ) -> None:
        self.table, self.run_id, self.attempt = table, run_id, attempt
        self._writer, self._last = writer, last
        self._waiting = 0  # bytes
        self._failure: Exception | None = None
        self._settled = asyncio.Event()

    async def publish(self, mode: str, data: bytes, ns: Sequence[str]) -> None:
        await self.drain(_UNSENT)
        self._last += 1
        self._waiting += len(data)
        self._writer.send(self, Event(self._last, mode, data, ns))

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
