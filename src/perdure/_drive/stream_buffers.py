"""The buffer between a run and the caller who streams it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure._drive.journal import Journal
from perdure._io import thread_pool
from perdure._io.driver import Driver, Group, hand_over
from perdure._model import namespaces

if TYPE_CHECKING:
    from concurrent.futures import Future

MODES = ("values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools")
LIVE_MODES = frozenset({"messages", "custom", "tools"})  # emitted while a node runs
_NO_MODES = frozenset[str]()
CAPACITY = 256  # chunks that may wait for the caller before their producers wait too

Chunk = tuple[tuple[str, ...], str, Any]  # namespace, mode, payload


class StreamBuffer:
    def __init__(self, modes: frozenset[str], subgraphs: bool, eager: bool) -> None:
        self.modes = modes
        self.subgraphs = subgraphs
        # Whether tasks must leave the caller's thread free, so that chunks flow while they run.
        self.live = eager or subgraphs or not modes.isdisjoint(LIVE_MODES)
        self.chunks: deque[Chunk] = deque()
        self.group: Group | None = None
        self.thread = threading.get_ident()
        self.seen_messages: set[str] = set()
        self._bounded = self.live
        self._open = True
        self._pauses: list[Chunk] | None = None  # while they are held back
        self._room: Future[None] | None = None
        self._lock = threading.Lock()

    def put(self, chunk: Chunk, pause: bool = False) -> None:
        if pause and self._pauses is not None:
            self._pauses.append(chunk)
        elif self._open:
            self.chunks.append(chunk)
            if self.group is not None:
                self.group.ring()

    def hold_pauses(self) -> None:
        self._pauses = []

    def release_pauses(self) -> None:
        pauses, self._pauses = self._pauses, None
        for chunk in pauses or ():
            self.put(chunk)

    def room(self) -> Future[None] | None:
        """If the buffer is full, a future that is done once the caller has emptied it."""
        if len(self.chunks) < CAPACITY:
            return None
        with self._lock:
            if self._bounded and self.chunks and self._room is None:
                self._room = thread_pool.new_future()
            return self._room

    def wait_for_room(self) -> None:
        # It looks again now and then, in case an interrupt or the exit has taken its reader away.
        while not thread_pool.exiting and (room := self.room()):
            with suppress(TimeoutError):
                room.result(0.1)

    def take(self, shape: Callable[[Chunk], Iterator[Any]]) -> Iterator[Any]:
        while self.chunks:
            yield from shape(self.chunks.popleft())
        self._make_room()

    def unbound(self) -> None:
        """Let producers go on without the caller."""
        self._bounded = False
        self._make_room()

    def close(self) -> None:
        self._open = False
        self.unbound()

    def _make_room(self) -> None:
        with self._lock:
            room, self._room = self._room, None
        if room is not None:
            room.set_result(None)


class StreamFanout:
    """The outlets that hear one run: its caller's, and those of enclosing graphs that asked."""

    def __init__(self, own: StreamBuffer | None, outer: StreamFanout | None, io: Driver) -> None:
        self.own = own
        self.inherited: list[StreamBuffer] = (
            [o for o in outer.buffers if o.subgraphs] if outer else []
        )
        self.buffers: list[StreamBuffer] = [own, *self.inherited] if own else self.inherited
        self.modes = _NO_MODES.union(*(buffer.modes for buffer in self.buffers))
        self.unsent: list[tuple[Chunk, bool]] = []
        # A sync subgraph called on the event loop keeps the very caller it would wait for waiting.
        self._may_wait: bool = (outer is None or outer._may_wait) and (
            io.is_async or all(o.thread != threading.get_ident() for o in self.inherited)
        )

    def emit(self, ns: str, mode: str, payload: Any, later: bool, pause: bool) -> None:
        chunk = (namespaces.segments(ns), mode, payload)
        if later:
            self.unsent.append((chunk, pause))
        else:
            self._put(chunk, pause)

    def _put(self, chunk: Chunk, pause: bool) -> None:
        for buffer in self.buffers:
            if chunk[1] in buffer.modes:
                buffer.put(chunk, pause)

    def publish(self) -> None:
        unsent, self.unsent = self.unsent, []
        for chunk, pause in unsent:
            self._put(chunk, pause)

    def throttle(self) -> None:
        """Block a thread that writes faster than the caller reads."""
        for buffer in self.buffers:
            if self._may_wait and buffer.thread != threading.get_ident():
                buffer.wait_for_room()

    async def deliver(self, io: Driver, journal: Journal | None) -> None:
        """Hand the waiting chunks over. The run goes on only when the caller asks for more."""
        if self.own is not None and self.own.chunks:
            if journal is not None:
                journal.suspend()
            try:
                await hand_over()
            finally:
                if journal is not None:
                    journal.resume()
        for buffer in self.inherited:
            if self._may_wait and (room := buffer.room()):
                await (io.wait(room) if io.is_async else io.blocking(buffer.wait_for_room))
