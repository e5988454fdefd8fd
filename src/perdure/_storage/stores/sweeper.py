"""The thread that deletes expired items now and then."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from perdure._io import forks

_log = logging.getLogger("perdure.store")


class Sweeper:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[threading.Thread, Future[None]] | None = None
        self._minutes = 0.0
        self._inherited = False  # it ran in the process that this one was forked from
        forks.register(self, "_lock", in_child=Sweeper._lose_thread)

    def _lose_thread(self) -> None:
        if self._running is not None:
            self._inherited, self._running = not self._running[1].done(), None

    def resume(self, sweep: Callable[[], int]) -> None:
        """A forked child sweeps once it uses the store, since its parent may have gone."""
        if self._inherited:
            self.start(sweep, self._minutes)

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
                self._running, self._minutes, self._inherited = (thread, ended), minutes, False
            return self._running[1]

    def stop(self, timeout: float | None) -> bool:
        self._inherited = False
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
