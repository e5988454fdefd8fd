"""Runs an event loop's blocking calls on a few threads, which users' nodes cannot fill."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from threading import Thread
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from perdure._io import thread_pool
from perdure._io.sync import SYNC, ThreadGroup

T = TypeVar("T")

_THREADS = 16
_STALL = 1.0  # seconds in which no call starts, after which those that run may be waiting for it

_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, _Calls] = WeakKeyDictionary()


def submit(call: Callable[[], T]) -> Future[T]:
    """The call is made whatever becomes of its caller."""
    loop = asyncio.get_running_loop()
    if (calls := _by_loop.get(loop)) is None:
        calls = _by_loop[loop] = _Calls()
    return calls.submit(call, loop)


class _Calls:
    """Each loop has its own, since a call may run another loop and wait for that."""

    def __init__(self) -> None:
        self._threads = ThreadGroup(_THREADS)
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._watching = False

    def submit(self, call: Callable[[], T], loop: asyncio.AbstractEventLoop) -> Future[T]:
        future: Future[T] = thread_pool.new_future()
        self._waiting.append((call, future))
        self._threads.start(SYNC.blocking, self._make_next)
        if not self._watching:
            loop.call_later(_STALL, self._watch, loop, None, context=Context())
            self._watching = True
        return future

    def _make_next(self) -> None:
        try:
            call, future = self._waiting.popleft()
        except IndexError:
            return
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    def _watch(self, loop: asyncio.AbstractEventLoop, was_first: object) -> None:
        """In a stall, each waiting call gets a thread that ends with it."""
        waiting = self._waiting.copy()
        self._watching = bool(waiting)
        if waiting:
            loop.call_later(_STALL, self._watch, loop, waiting[0][1])
        if waiting and waiting[0][1] is was_first:
            for _ in waiting:
                Thread(target=self._make_next, name="perdure-stalled").start()
