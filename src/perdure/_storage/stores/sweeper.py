"""The thread that deletes expired items now and then."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

_log = logging.getLogger("perdure.store")


class Sweeper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[threading.Thread, Future[None]] | None = None

    def start(self, sweep: Callable[[], int], minutes: float) -> Future[None]:
        """`sweep` is a bound method, held weakly: a store that nobody uses ends its thread."""
        if not minutes > 0:
            raise ValueError(f"The sweep interval must be more than 0 minutes, not {minutes!r}.")
        with self._lock:
            if self._running is None or self._running[1].done():
                ended: Future[None] = Future()
                arguments = (weakref.WeakMethod(sweep), minutes * 60, ended)
                thread = threading.Thread(None, _loop, "perdure-sweeper", arguments, daemon=True)
                thread.start()
                self._running = thread, ended
            return self._running[1]

    def stop(self, timeout: float | None) -> bool:
        if self._running is None:
            return True
        thread, ended = self._running
        with suppress(InvalidStateError):
            ended.set_result(None)
        thread.join(timeout)
        return not thread.is_alive()


def _loop(
    method: weakref.WeakMethod[Callable[[], int]], seconds: float, ended: Future[None]
) -> None:
    stop = threading.Event()
    ended.add_done_callback(lambda _: stop.set())
    while not stop.wait(min(seconds, threading.TIMEOUT_MAX)) and (sweep := method()):
        try:
            sweep()
        except Exception:
            _log.exception("Could not delete expired items. Trying again in %g s.", seconds)
        del sweep
    ended.cancel()
