"""Writes batches. Those that arrive while others are being committed share the next commit."""

from __future__ import annotations

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from perdure._io import baton, thread_pool
from perdure._storage.tables import Batch, Settle

_MOST_BATCHES = 256  # in one commit
_OVERTAKE_AFTER = 0.01  # seconds


class Split(Exception):
    """A commit of several batches was rolled back, perhaps for one of them alone."""


class Write:
    __slots__ = ("batch", "error", "future", "settle", "taken", "unsettled")

    def __init__(
        self, batch: Batch, settle: Settle | None, future: asyncio.Future[None] | None
    ) -> None:
        self.batch, self.settle, self.future = batch, settle, future
        self.error: BaseException | None = None
        self.taken = threading.Lock()  # by another thread to commit it, or its own to withdraw it
        self.unsettled = threading.Lock()
        self.unsettled.acquire()

    def wait(self) -> None:
        baton.give()  # whoever commits it needs that
        with self.unsettled:
            pass


class Committer(ABC):
    """A signal handler may interrupt a caller at any point, so callers never hold others' writes.

    When `write` or `submit` raises, its batch is no longer on its way: it has been settled, or will
    never be sent.
    """

    def __init__(self, lanes: int) -> None:
        self._most_lanes = lanes  # commits under way at once
        self._queue: list[Write] = []
        self._lanes: set[object] = set()
        self._lock = threading.RLock()
        self._here = threading.local()

    def write(self, batch: Batch) -> None:
        """A lone caller commits on its own thread."""
        write = Write(batch, None, None)
        try:
            # The garbage collector may close a stream in the middle of this thread's own commit.
            if batch.goes_alone or getattr(self._here, "committing", False):
                self._commit([write])
            elif self._takes_lane(write):
                self._commit([write])
                self._lanes.discard(write)
                self._start_lane()
            else:
                write.wait()
        except BaseException:
            self._withdraw(write)
            raise
        if write.error is not None:
            raise write.error

    def submit(self, batch: Batch, settle: Settle) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        write = Write(batch, settle, future := loop.create_future())
        try:
            if batch.goes_alone:
                self._start(self._commit_untaken, [write])
            else:
                with self._lock:
                    self._queue.append(write)
                    is_idle, is_first = not self._lanes, len(self._queue) == 1
                if is_idle:
                    self._start_lane()
                elif is_first:
                    loop.call_later(_OVERTAKE_AFTER, self._overtake, write)
        except BaseException:
            self._withdraw(write)
            raise
        return future

    def _overtake(self, write: Write) -> None:
        """Larger groups cost less, so an event loop opens another lane only if one is slow."""
        if not write.taken.locked():
            self._start_lane()

    def _withdraw(self, write: Write) -> None:
        """Its caller will write it again with what comes after it, which it must not overtake."""
        self._lanes.discard(write)
        withdrawn = write.taken.acquire(blocking=False)
        self._start_lane()
        if not withdrawn:
            write.wait()

    def _takes_lane(self, write: Write) -> bool:
        with self._lock:
            if len(self._lanes) < self._most_lanes:
                self._lanes.add(write)
                return True
            self._queue.append(write)
            return False

    def _start_lane(self) -> None:
        """On another thread, if writes are waiting and a lane is free."""
        lane = object()
        try:
            with self._lock:
                if not self._queue or len(self._lanes) >= self._most_lanes:
                    return
                self._lanes.add(lane)
            self._start(self._drain, lane)
        except BaseException:
            self._lanes.discard(lane)
            raise

    def _start(self, job: Callable[[Any], None], argument: Any) -> None:
        try:
            thread_pool.start(partial(baton.passed_on(job), argument))
        except RuntimeError:  # the interpreter is ending
            job(argument)

    def _drain(self, lane: object) -> None:
        while True:
            with self._lock:
                group, self._queue = self._queue[:_MOST_BATCHES], self._queue[_MOST_BATCHES:]
                if not group:
                    self._lanes.discard(lane)
                    return
            self._commit_untaken(group)

    def _commit_untaken(self, group: list[Write]) -> None:
        if group := [write for write in group if write.taken.acquire(blocking=False)]:
            self._commit(group)

    def _commit(self, group: list[Write]) -> None:
        """Settles every write, now or on another thread."""
        nested, self._here.committing = getattr(self._here, "committing", False), True
        try:
            self._send(group)
        except Split:
            for write in group:
                self._start(self._commit, [write])
            return
        except BaseException as error:
            for write in group:
                write.error = error
        finally:
            self._here.committing = nested
        _settle(group)

    @abstractmethod
    def _send(self, group: list[Write]) -> None:
        """Commit them together, and set the `error` of each that is refused."""


def _settle(group: list[Write]) -> None:
    """Each event loop is woken once, for all its runs."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Write]] = {}
    for write in group:
        try:
            if write.settle is not None:
                write.settle(write.error)
        finally:
            write.unsettled.release()
        if write.future is not None:
            by_loop.setdefault(write.future.get_loop(), []).append(write)
    for loop, writes in by_loop.items():
        with suppress(RuntimeError):  # it has closed
            loop.call_soon_threadsafe(_wake, writes)


def _wake(writes: list[Write]) -> None:
    for write in writes:
        if write.future is None or write.future.done():
            continue
        if write.error is None:
            write.future.set_result(None)
        else:
            write.future.set_exception(write.error)
