"""Has the threads of a server or a worker run one at a time, in long stretches.

Python's lock changes hands at every system call and every step of SQLite, and each change wakes
another core whose caches are cold. A thread that waits for the baton asks for no such change.

The baton guards nothing. Once anyone has kept it too long, all do without it for a while.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from perdure._io import forks

T = TypeVar("T")

_TURN = 0.005  # seconds for which a busy loop keeps it, as it would Python's lock
PATIENCE = 0.05  # seconds
_PAUSE = 0.5  # seconds without the baton


class _Own(threading.local):
    joins = False  # it would have the baton now, but for a pause
    place: threading.Lock | None = None


class _Line:
    def __init__(self) -> None:
        self.places: deque[threading.Lock] = deque()  # the first has the baton; the rest are locked
        self.passed_at = self.paused_until = 0.0
        self.changing = threading.RLock()


_own, _line = _Own(), _Line()
forks.in_each_child(_line.__init__)  # type: ignore[misc]


def take() -> None:
    _own.joins = True
    if _own.place is not None or monotonic() < _line.paused_until:
        return
    _own.place = place = threading.Lock()
    place.acquire()
    with _line.changing:
        _line.places.append(place)
        if _line.places[0] is place:
            _line.passed_at = monotonic()
            return
    while not place.acquire(timeout=max(_line.passed_at + PATIENCE - monotonic(), 0)):
        with _line.changing:
            if place not in _line.places:
                return
            if monotonic() >= _line.passed_at + PATIENCE:
                _line.paused_until = monotonic() + _PAUSE
                _line.places.clear()
                return


def give() -> None:
    place, _own.place, _own.joins = _own.place, None, False
    if place is not None:
        with _line.changing:
            if _line.places and _line.places[0] is place:
                _line.places.popleft()
                _line.passed_at = monotonic()
                if _line.places:
                    _line.places[0].release()


def has_had_its_turn() -> bool:
    return monotonic() > _line.passed_at + _TURN


def aside(wait: Callable[..., T], /, *arguments: Any) -> T:
    """Call what waits for a disk, a network or another thread, and let others work meanwhile."""
    if not _own.joins:
        return wait(*arguments)
    give()
    try:
        return wait(*arguments)
    finally:
        take()


def acquire_early(lock: Any) -> bool:
    """An `RLock` whose holder may be in line for the baton. If True, release it inside `with`."""
    return _own.joins and (lock.acquire(blocking=False) or aside(lock.acquire))


def passed_on(work: Callable[..., T]) -> Callable[..., T]:
    """`work` for another thread, which takes the baton for it if this one does.

    It must be short, and hold no lock but the database's when it waits.
    """
    return partial(_with_baton, work) if _own.joins else work


def _with_baton(work: Callable[..., T], *arguments: Any) -> T:
    take()
    try:
        return work(*arguments)
    finally:
        give()
