"""Stores the events and the endings of a worker's runs, which share one commit at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing, suppress
from math import inf
from typing import Any, cast

from perdure._api import calls
from perdure._drive.run import Run
from perdure._io import aio, baton
from perdure._io.aio import ASYNC
from perdure._model.config import COORDINATES
from perdure._model.constants import CONF
from perdure._storage.log import RowLog
from perdure._storage.queue.events import Chunk, Event
from perdure._storage.queue.settling import RunEnding, Settled, settle
from perdure._storage.tables import Batch
from perdure._storage.writer import RowWriter
from perdure._threads.plain_json import dumps

_GATHER = 0.01  # seconds between two commits that end no run, at the least
_UNSENT = 2**20  # bytes of one run that may wait for the database

_Ending = tuple[RunEnding, "asyncio.Future[Settled]"]


class Recorder:
    def __init__(self, log: RowLog) -> None:
        self.log = log
        self._unsent: dict[Publisher, list[Event]] = {}
        self._endings: list[_Ending] = []
        self._committing: asyncio.Task[None] | None = None
        self._gathering: asyncio.Future[None] | None = None

    def send(self, publisher: Publisher, event: Event) -> None:
        self._unsent.setdefault(publisher, []).append(event)
        self._keep_committing()

    async def end(self, ending: RunEnding) -> Settled:
        """With or after the events sent so far."""
        stored: asyncio.Future[Settled] = asyncio.get_running_loop().create_future()
        self._endings.append((ending, stored))
        if self._gathering is not None and not self._gathering.done():
            self._gathering.set_result(None)
        self._keep_committing()
        return await stored

    def _keep_committing(self) -> None:
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit())

    async def _commit(self) -> None:
        loop = asyncio.get_running_loop()
        while self._unsent or self._endings:
            batch, endings, began = self._unsent, self._endings, loop.time()
            self._unsent, self._endings = {}, []
            chunks = [
                Chunk(one.run_id, one.thread_id, one.attempt, sent, one.closes, one.holder)
                for one, sent in batch.items()
            ]
            try:
                ended = await ASYNC.blocking(
                    baton.passed_on(settle), self.log, chunks, [one for one, _ in endings]
                )
            except BaseException as error:
                self._fail(batch, endings, error)
                if isinstance(error, asyncio.CancelledError):
                    raise
                continue
            for publisher, events in batch.items():
                publisher.settle(sum(len(event.data) for event in events), None)
            for (_, stored), settled in zip(endings, ended, strict=True):
                with suppress(asyncio.InvalidStateError):  # its worker has stopped waiting
                    stored.set_result(settled)
            if not self._endings:
                self._gathering = loop.create_future()
                await asyncio.wait([self._gathering], timeout=began + _GATHER - loop.time())

    def _fail(
        self, batch: dict[Publisher, list[Event]], endings: list[_Ending], error: BaseException
    ) -> None:
        """Later endings fail too, or a run would be over without all its events."""
        for publisher in batch:
            self._unsent.pop(publisher, None)
            publisher.settle(0, error)
        for _, stored in (*endings, *self._endings):
            with suppress(asyncio.InvalidStateError):
                stored.set_exception(error)
        self._endings = []


class Publisher:
    """The events of one attempt at a run. `attempt` is None for a run that is not in the queue."""

    def __init__(
        self,
        recorder: Recorder,
        run_id: str,
        thread_id: str,
        attempt: int | None,
        resumes: bool = False,
    ) -> None:
        self.run_id, self.thread_id, self.attempt = run_id, thread_id, attempt
        self.closes: int | None = None  # see `Chunk`
        self.holder: int | None = None  # see `Chunk`
        self._recorder = recorder
        self._last: int | None = None if resumes else 0  # the id of the run's last event
        self._held: list[tuple[str, bytes, Sequence[str]]] = []
        self._waiting = 0  # bytes
        self._failure: BaseException | None = None
        self._settled = asyncio.Event()

    async def follow(
        self, run: Run, work: Callable[[], Coroutine[Any, Any, None]], modes: list[str], deep: bool
    ) -> None:
        """Do `work`, which executes `run`, and publish its stream."""
        if not modes:
            return await work()
        take = calls.open_stream(run, modes, (), deep, "v1")
        async with aclosing(aio.drive_stream(work(), take)) as chunks:
            async for chunk in chunks:
                ns, mode, payload = chunk if deep else ((), chunk[0], chunk[1])
                await self.publish_of(run, mode, _without_config(mode, payload), ns)
        return None

    async def publish_of(
        self, run: Run | None, mode: str, payload: Any, ns: Sequence[str] = ()
    ) -> None:
        """Events are held back until the run is claimed, since another worker may get it, and
        while its last write is still to be made."""
        self._held.append((mode, dumps(payload), ns))
        if run and run.journal and run.journal.claimed and not last_batch_of(run):
            await self.send_held()

    async def send_held(self) -> None:
        while self._held:
            await self._ready(_UNSENT)
            self._send(*self._held.pop(0))

    async def end(self, ending: RunEnding) -> Settled:
        """Store it. Events that tell of its last batch share that one's fate."""
        if ending.last_batch is None:
            await self.drain(inf)
        else:
            await self._ready(inf)
            self.holder = ending.last_batch.run
            while self._held:
                self._send(*self._held.pop(0))
        return await self._recorder.end(ending)

    async def close(self, run: Run, token: int | None, status: str) -> None:
        """End the events of a run that is not in the queue."""
        await self.publish_of(run, "end", {"status": status})
        self.closes = token
        await self.drain()

    async def publish(self, mode: str, payload: Any) -> None:
        """Whether or not the run is claimed."""
        await self._ready(_UNSENT)
        self._send(mode, dumps(payload), ())

    async def _ready(self, unsent: float) -> None:
        await self.drain(unsent)
        if self._last is None:
            stored = await ASYNC.blocking(self._recorder.log.events.progress, [self.run_id])
            self._last = self._last or stored.get(self.run_id, 0)

    def _send(self, mode: str, data: bytes, ns: Sequence[str]) -> None:
        self._last = (self._last or 0) + 1
        self._waiting += len(data)
        self._recorder.send(self, Event(self._last, mode, data, ns))

    async def drain(self, leave: float = 0) -> None:
        """Wait until at most this many bytes are unsent. Raises if any could not be stored."""
        while self._waiting > leave and self._failure is None:
            self._settled.clear()
            await self._settled.wait()
        if self._failure is not None:
            raise self._failure

    def settle(self, size: int, failure: BaseException | None) -> None:
        self._waiting -= size
        self._failure = self._failure or failure
        self._settled.set()


def last_batch_of(run: Run | None) -> Batch | None:
    """The write that the run has left to its worker, unless that has been made."""
    writer = cast("RowWriter | None", run and run.journal and run.journal.writer)
    return None if writer is None or writer.is_closed else writer.last_batch


def _without_config(mode: str, payload: Any) -> Any:
    """A checkpoint's configs say where it is, and leave out the rest, which may be credentials."""
    if mode == "debug" and payload["type"] == "checkpoint":
        return {**payload, "payload": _without_config("checkpoints", payload["payload"])}
    if mode != "checkpoints":
        return payload
    given = {key: payload[key] and payload[key][CONF] for key in ("config", "parent_config")}
    return payload | {
        key: conf and {CONF: {name: conf[name] for name in COORDINATES if name in conf}}
        for key, conf in given.items()
    }
