"""Runs an event loop's blocking calls on a few threads, which users' nodes cannot fill."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from threading import Thread
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from perdure._io.sync import SYNC, ThreadGroup

T = TypeVar("T")

_THREADS = 16
_STALL = 1.0  # seconds in which no call starts, after which those that run may be waiting for it

_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, _Calls] = WeakKeyDictionary()


async def call(work: Callable[[], T]) -> T:
    """It is made whatever becomes of its caller."""
    loop = asyncio.get_running_loop()
    if (calls := _by_loop.get(loop)) is None:
        calls = _by_loop[loop] = _Calls()
    made = _Call(work, loop.create_future())
    calls.submit(made, loop)
    await made.ended
    return made.outcome()  # type: ignore[no-any-return]


class _Call:
    """Its outcome is kept beside the future, which cannot hold every exception."""

    def __init__(self, work: Callable[[], Any], ended: asyncio.Future[None]) -> None:
        self._work, self.ended = work, ended
        self._result: Any = None
        self._errors: list[BaseException] = []

    def make(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._errors.append(error)
        with suppress(RuntimeError):  # the loop has closed
            self.ended.get_loop().call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def outcome(self) -> Any:
        if self._errors:
            raise self._errors.pop()  # or its traceback would close a cycle
        return self._result


class _Calls:
    """Each loop has its own, since a call may run another loop and wait for that."""

    def __init__(self) -> None:
        self._threads = ThreadGroup(_THREADS)
        self._waiting: deque[_Call] = deque()
        self._watching = False

    def submit(self, call: _Call, loop: asyncio.AbstractEventLoop) -> None:
        self._waiting.append(call)
        self._threads.start(SYNC.blocking, self._make_next)
        if not self._watching:
            loop.call_later(_STALL, self._watch, loop, None, context=Context())
            self._watching = True

    def _make_next(self) -> None:
        try:
            call = self._waiting.popleft()
        except IndexError:
            return
        call.make()

    def _watch(self, loop: asyncio.AbstractEventLoop, was_first: object) -> None:
        """In a stall, each waiting call gets a thread that ends with it."""
        waiting = self._waiting.copy()
        self._watching = bool(waiting)
        if waiting:
            loop.call_later(_STALL, self._watch, loop, waiting[0])
        if waiting and waiting[0] is was_first:
            for _ in waiting:
                Thread(target=self._make_next, name="perdure-stalled").start()
