"""Threads, and ways to wait for them, that an exception from a signal handler cannot jam.

Python runs a handler between any two calls on the main thread. The standard library's
conditions, and so its pools and futures, take their lock in one call and give it up in another,
and an exception in between leaves it held. Here the calling thread takes locks only by `with` on
a lock that is written in C, and hands work over in one call.
"""

from __future__ import annotations

import _thread
import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from perdure._io import forks

if TYPE_CHECKING:
    from concurrent.futures import Future

Work = Callable[[], None]

_IDLE_FOR = 10.0  # seconds, after which a thread without work ends
_HEED_SIGNALS_EVERY, _LONGEST_WAIT = 0.2, 86_400.0  # seconds

_idle: list[SimpleQueue[Work]] = []
_busy: set[SimpleQueue[Work]] = set()
exiting = False  # nobody will read a stream any more


class Condition(_thread.RLock):  # type: ignore[misc]
    """As much of `threading.Condition` as groups and futures use. Do not enter it twice."""

    def __init__(self) -> None:
        self._waiters: list[_thread.LockType] = []

    def wait(self, timeout: float | None = None) -> bool:
        waiter = _thread.allocate_lock()
        waiter.acquire()
        self._waiters.append(waiter)
        try:
            self.release()
            return _acquired(waiter, inf if timeout is None else timeout)
        finally:
            self.acquire()
            if waiter in self._waiters:
                self._waiters.remove(waiter)

    def notify_all(self) -> None:
        for waiter in self._waiters:
            if waiter.locked():
                waiter.release()


def _acquired(lock: _thread.LockType, timeout: float) -> bool:
    """A signal that comes just as a wait begins does not end it, so the main thread looks up."""
    is_main = _thread.get_ident() == threading.main_thread().ident
    longest = _HEED_SIGNALS_EVERY if is_main else _LONGEST_WAIT
    end = time.monotonic() + timeout
    while timeout > longest:
        if lock.acquire(timeout=longest):
            return True
        timeout = end - time.monotonic()
    return lock.acquire(timeout=max(timeout, 0))


def new_future() -> Future[Any]:
    from concurrent.futures import Future  # which is slow to import

    future: Future[Any] = Future()
    future._condition = Condition()  # type: ignore[assignment]
    return future


def start(work: Work) -> None:
    """Run `work`, which must raise nothing, on an idle thread or a new one."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        inbox.put(work)
        _thread.start_new_thread(_start_thread, (inbox,))  # since `Thread.start` waits on an Event
    else:
        inbox.put(work)


def _start_thread(inbox: SimpleQueue[Work]) -> None:
    try:
        threading.Thread(target=_serve, args=(inbox,), name="perdure", daemon=True).start()
    except RuntimeError:  # the system has no second thread to give
        _serve(inbox)


def _serve(inbox: SimpleQueue[Work]) -> None:
    while True:
        try:
            work = inbox.get(timeout=_IDLE_FOR)
        except Empty:
            with suppress(ValueError):  # it has just been picked
                _idle.remove(inbox)
                return
            continue
        _busy.add(inbox)
        try:
            work()
        finally:
            del work
            _busy.discard(inbox)
        _idle.append(inbox)


@atexit.register
def _finish_work() -> None:
    global exiting
    exiting = True
    while _busy:
        time.sleep(0.01)


def _forget_threads() -> None:
    _idle.clear()
    _busy.clear()


forks.in_each_child(_forget_threads)
