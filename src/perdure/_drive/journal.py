"""One run's hold on its thread: when its records reach the log, and how the hold ends."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast

from msgspec.structs import replace

from perdure._core.state import detached
from perdure._drive.readers import StreamReader
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, ThreadGroup
from perdure._model import ids
from perdure._model.crossings import RecordedCall
from perdure._model.errors import StaleRunError
from perdure._model.ports import IO, Clock, Log, QueueWriter, Storable, Writer
from perdure._model.records import Checkpoint, Durability, Ending, Saved, Status, TaskRecord

MAX_BACKLOG = 64  # records that may wait for the disk under durability="async"
_POLL = 0.002
_TURNS_TO_CLOSE = 20
_LOOK_EVERY = 0.1  # seconds between two looks at whether the run has been cancelled


@dataclass
class _Held:
    """Under durability="exit": a namespace's newest checkpoint, and the records of its tasks."""

    checkpoint: Checkpoint
    stored: bool
    parent: str | None = None  # its nearest stored ancestor
    records: dict[str, object] = field(default_factory=dict)  # encoded


def _detached(checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, values=detached(checkpoint.values))


class Journal:
    """Shared by a root run and all its subgraphs, on whatever threads they run."""

    writer: Writer
    new_thread: object = None

    def __init__(self, thread_id: str, durability: Durability, clock: Clock) -> None:
        self.thread_id = thread_id
        self.set_durability(durability)
        self.running: set[object] = set()  # tasks in flight, at any depth
        self.suspended: StreamReader | None = None  # set while a stream waits at a `yield`
        self.leaving = False  # the run was cancelled, and only waits for its tasks to end
        self.claimed = False
        self.released = False  # the writer has let the thread go
        self.missed_a_look = False  # a task paused without knowing whether its signal had come
        self.cancelled = False  # from outside, through the log
        self.receiving = threading.Lock()  # held while a task takes a signal
        self.opened_at = monotonic()
        self._look_at = self.opened_at + _LOOK_EVERY
        self._abandon: Callable[[IO], bool] | None = None
        self._rehearse: Callable[[Journal], Awaitable[None]] | None = None
        self._clock = clock
        self._ticks = 0  # of the newest id seen, so that ids ascend even if the clock does not
        self._tail = ids.id_tail(int(clock.random() * 2**53))
        self._lock = threading.Lock()
        self._closing = self._closed = False
        self._held: dict[str, _Held] = {}  # by namespace
        self._unstaged: dict[str, _Held] = {}  # those of them that have anything left to stage
        self._calls_under: dict[str | None, set[str]] = {}  # namespaces, by enclosing checkpoint
        self._held_calls: deque[object] = deque()
        self._background: ThreadGroup | None = None
        self._failure: Exception | None = None

    def set_durability(self, durability: Durability) -> None:
        self.durability, self.defers = durability, durability == "exit"

    async def open(
        self,
        io: Driver,
        log: Log,
        graph: Storable,
        abandon: Callable[[IO], bool],
        rehearse: Callable[[Journal], Awaitable[None]],
    ) -> None:
        """`abandon` tells the run that a later call takes over, and returns whether it may."""
        self._rehearse = rehearse
        self.writer = await log.writer(io, self.thread_id, graph, self)
        self._abandon, self._rehearse = abandon, None

    async def rehearse(self, writer: Writer) -> None:
        assert self._rehearse is not None
        spare = Journal(self.thread_id, self.durability, self._clock)
        spare.writer = writer
        await self._rehearse(spare)

    def next_id(self) -> str:
        ticks = ids.ticks_at(self._clock.time_ns())
        with self._lock:
            if ticks < self._ticks + 10:
                ticks = self._ticks + 10
            self._ticks = ticks
        return ids.checkpoint_id(ticks, self._tail)

    def _note(self, id: str | None) -> str | None:
        with self._lock:
            self._ticks = max(self._ticks, ids.ticks_of(id or ""))
        return id

    # Reading

    async def load(self, io: Driver, ns: str, id: str | None = None) -> Saved | None:
        held = self._held.get(ns)
        if held and not held.stored and id in (None, held.checkpoint.id):
            return Saved(_detached(held.checkpoint), self._decoded(held))
        await self._catch_up(io)
        saved = await self.writer.load(io, ns, id)
        self._note(saved and saved.checkpoint.id)
        if saved and held and held.checkpoint.id == saved.checkpoint.id:
            saved.records.update(self._decoded(held))
        return saved

    def _decoded(self, held: _Held) -> dict[str, TaskRecord]:
        decode = self.writer.decode_record
        return {key: decode(held.checkpoint, encoded) for key, encoded in [*held.records.items()]}

    def records_under(self, at: Checkpoint, key: str) -> dict[str, TaskRecord]:
        """Those of a task's children in an open step, whether or not they are stored yet."""
        encoded, held = cast(QueueWriter, self.writer).encoded_records(at), self._held.get(at.ns)
        encoded |= held.records if held and held.checkpoint.id == at.id else {}
        own = (name for name in encoded if name.startswith(f"{key}|"))
        return {name: self.writer.decode_record(at, encoded[name]) for name in own}

    async def newest(self, io: Driver, ns: str, before: str | None = None) -> str | None:
        held = self._held.get(ns)
        if held and (before is None or held.checkpoint.id < before):
            return held.checkpoint.id
        await self._catch_up(io)
        return self._note(await self.writer.newest(io, ns, before))

    def stored_parent(self, checkpoint: Checkpoint) -> str | None:
        """The parent that history will show, which is not the last step's if that is skipped."""
        held = self._held.get(checkpoint.ns)
        skips = held is not None and held.checkpoint.id == checkpoint.id and not held.stored
        return held.parent if held and skips else checkpoint.parent

    async def _catch_up(self, io: Driver) -> None:
        if self.claimed:
            await self.writer.flush(io)

    # Writing

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        self._check()
        if not self.defers:
            self.writer.stage_checkpoint(checkpoint, checkpoint.source == "loop")
            return
        with self._lock:
            old = self._held.get(checkpoint.ns)
            skipped = old is not None and not old.stored and old.checkpoint.id == checkpoint.parent
            parent = old.parent if old and skipped else checkpoint.parent
            # The subgraph calls of a closed step are over; only a stateful one lives on.
            for ns in self._calls_under.pop(checkpoint.parent, ()):
                self._held.pop(ns, None)
                self._unstaged.pop(ns, None)
            self._hold(_Held(checkpoint, False, parent))

    def _hold(self, held: _Held) -> _Held:
        ns = held.checkpoint.ns
        self._held[ns] = self._unstaged[ns] = held
        for id in held.checkpoint.lineage.parents.values() if ":" in ns else ():
            self._calls_under.setdefault(id, set()).add(ns)
        return held

    def record(
        self,
        at: Checkpoint,
        key: str,
        record: TaskRecord,
        now: bool = False,
        taken: int | None = None,
    ) -> None:
        """With `now`, it is staged under every durability. `taken` is a signal that it uses up."""
        self._check()
        encoded = self.writer.encode_record(at, record)
        if self.defers:
            with self._lock:
                held = self._held.get(at.ns) or self._hold(_Held(at, True))
                self._unstaged[at.ns] = held
                if held.checkpoint.id == at.id and taken is None:
                    held.records[key] = encoded
                if now:
                    self._stage(held)
        if taken is not None:
            self.writer.stage_taken(taken, at, key, encoded)
        elif not self.defers:
            self.writer.stage_record(at, key, encoded)

    def record_call(self, at: Checkpoint, call: RecordedCall) -> None:
        self._check()
        encoded = self.writer.encode_call(at, call)
        if not self.defers:
            self.writer.stage_call(at, encoded)
            return
        with self._lock:  # its own step may never be stored
            self._held_calls.append(encoded)
            if held := self._held.get("") or (not at.ns and self._hold(_Held(at, True))):
                self._unstaged[""] = held

    def _stage(self, held: _Held) -> None:
        if not held.stored:
            self.writer.stage_checkpoint(replace(held.checkpoint, parent=held.parent), False)
            held.stored = True
        for key, encoded in held.records.items():
            self.writer.stage_record(held.checkpoint, key, encoded)
        held.records.clear()
        while self._held_calls and not held.checkpoint.ns:
            self.writer.stage_call(held.checkpoint, self._held_calls.popleft())

    async def commit(self, io: IO, now: bool = False) -> None:
        """Make what is staged as durable as the run asked for or, with `now`, durable."""
        self._check()
        if (
            self.durability == "async"
            and self.claimed
            and not now
            and self.writer.background
            and self.writer.backlog < MAX_BACKLOG
        ):
            self.commit_in_background()
        else:
            await self.writer.flush(io)
            self.claimed = True
        if monotonic() > self._look_at:
            self._look_at = monotonic() + _LOOK_EVERY
            self.cancelled = self.cancelled or await self.writer.cancelled(io)

    def commit_in_background(self) -> None:
        self._background = self._background or ThreadGroup(1)
        self._background.start(self._flush_in_background, None)

    async def persist(self, io: IO) -> None:
        """Make all that has happened durable, whatever the run asked for."""
        self._stage_all()
        await self.commit(io, now=True)

    def _stage_all(self) -> None:
        with self._lock:
            for held in self._unstaged.values():
                self._stage(held)
            self._unstaged.clear()

    async def _flush_in_background(self, _: Any) -> None:
        try:
            await self.writer.flush(SYNC)
        except Exception as error:
            self._failure = error

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._closed:
            raise self.stale()

    def stale(self) -> StaleRunError:
        return StaleRunError(
            f"A later call by its reader took over thread {self.thread_id!r}, so this stream "
            "cannot go on. Finish or close a stream before using its thread again."
        )

    # Ending

    async def close(self, io: IO, ending: Ending | None, again: bool = False) -> None:
        """Wait for the tasks in flight, write what is left, and release the thread.

        `again` says that an earlier call may have been interrupted.
        """
        with self._lock:
            first, self._closing = not self._closing, True
        if self.released or not (first or again):
            return
        try:
            while self.running:
                await io.sleep(_POLL)
            if ending is not None:
                self._stage_all()
        except BaseException as error:
            status: Status = "error" if isinstance(error, Exception) else "stopped"
            ending = Ending(status) if self.claimed else None
            raise
        finally:
            try:
                await self.writer.close(io, ending)
                self.released = True
            finally:
                self._closed, self._abandon = True, None

    def suspend(self) -> None:
        self.suspended = StreamReader.current()

    def resume(self) -> None:
        with self._lock:
            self.suspended = None

    def cancel(self) -> None:
        self.cancelled = True

    async def surrender(self, io: IO, rehearse: Callable[[], Awaitable[None]]) -> bool:
        if not await self._gives_way(io):
            return False
        if not (self.leaving or self._closing):
            with suppress(Exception):  # the old run's trouble is not the new run's
                await self.persist(io)
            await rehearse()
        with self._lock:
            idle = self.suspended or self.leaving or self._closing
            if not idle or not (self._abandon is None or self._abandon(io)):
                return False
        with suppress(Exception):
            await self.close(io, Ending("stopped"))
        while not self._closed:
            await io.sleep(_POLL)
        return True

    async def _gives_way(self, io: IO) -> bool:
        reader = self.suspended
        if reader is not None and reader.is_current():
            return True
        # An async stream that has been collected is closed by a task of the loop, soon after.
        for _ in range(_TURNS_TO_CLOSE if reader and io.is_async else 0):
            await io.sleep(0)
        return self.leaving or self._closing
