"""The buffer between a run and the caller who streams it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from perdure._drive import namespaces
from perdure._drive.driver import Driver, Group, hand_over
from perdure._drive.journal import Journal

if TYPE_CHECKING:
    from concurrent.futures import Future

MODES = ("values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools")
LIVE_MODES = frozenset({"messages", "custom", "tools"})  # emitted while a node runs
CAPACITY = 256  # chunks that may wait for the caller before their producers wait too

Chunk = tuple[tuple[str, ...], str, Any]  # namespace, mode, payload


class Outlet:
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
        self._room: Future[None] | None = None
        self._lock = threading.Lock()

    def put(self, chunk: Chunk) -> None:
        if self._open:
            self.chunks.append(chunk)
            if self.group is not None:
                self.group.ring()

    def room(self) -> Future[None] | None:
        """If the buffer is full, a future that is done once the caller has emptied it."""
        if len(self.chunks) < CAPACITY:
            return None
        from concurrent.futures import Future

        with self._lock:
            if self._bounded and self.chunks and self._room is None:
                self._room = Future()
            return self._room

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


class Audience:
    """The outlets that hear one run: its caller's, and those of enclosing graphs that asked."""

    def __init__(self, own: Outlet | None, outer: Audience | None, io: Driver) -> None:
        self.own = own
        self.inherited: list[Outlet] = [o for o in outer.outlets if o.subgraphs] if outer else []
        self.outlets: list[Outlet] = [own, *self.inherited] if own else self.inherited
        self.modes = frozenset[str]().union(*(outlet.modes for outlet in self.outlets))
        self.unsent: list[Chunk] = []
        # A sync subgraph called on the event loop keeps the very caller it would wait for waiting.
        self._may_wait: bool = (outer is None or outer._may_wait) and (
            io.is_async or all(o.thread != threading.get_ident() for o in self.inherited)
        )

    def emit(self, ns: str, mode: str, payload: Any, later: bool) -> None:
        chunk = (namespaces.segments(ns), mode, payload)
        if later:
            self.unsent.append(chunk)
        else:
            self._put(chunk)

    def _put(self, chunk: Chunk) -> None:
        for outlet in self.outlets:
            if chunk[1] in outlet.modes:
                outlet.put(chunk)

    def publish(self) -> None:
        unsent, self.unsent = self.unsent, []
        for chunk in unsent:
            self._put(chunk)

    def throttle(self) -> None:
        """Block a thread that writes faster than the caller reads."""
        for outlet in self.outlets:
            if (
                self._may_wait
                and outlet.thread != threading.get_ident()
                and (room := outlet.room())
            ):
                room.result()

    async def deliver(self, io: Driver, journal: Journal | None) -> None:
        """Hand the waiting chunks over. The run goes on only when the caller asks for more."""
        if self.own is not None and self.own.chunks:
            if journal is not None:
                journal.suspended = True
            try:
                await hand_over()
            finally:
                if journal is not None:
                    journal.resume()
        for outlet in self.inherited:
            if self._may_wait and (room := outlet.room()):
                await io.wait(room)
