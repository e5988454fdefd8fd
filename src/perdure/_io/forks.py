"""What `fork` does to the objects that threads share. Only the forking thread lives in the child.

A lock that another thread held would stay locked there, and what it guards half changed. So a fork
waits for each registered lock, and the child gets a new one.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_PATIENCE = 30.0  # seconds; the holder of a lock may be waiting for the thread that forks


class _Care(NamedTuple):
    lock: str | None
    before: Callable[[Any], None] | None
    in_child: Callable[[Any], None] | None


_registered: WeakKeyDictionary[Any, _Care] = WeakKeyDictionary()
_forking = threading.RLock()  # held during a fork, so that nothing is registered too late for it
_taken: list[Any] = []  # locks


def register(
    owner: T,
    lock: str | None = None,
    *,
    before: Callable[[T], None] | None = None,
    in_child: Callable[[T], None] | None = None,
) -> None:
    """`lock` names an `RLock` of `owner`, under which `before` is called. `owner` is not kept."""
    with _forking:
        _registered[owner] = _Care(lock, before, in_child)


def _before() -> None:
    _forking.acquire()
    deadline = time.monotonic() + _PATIENCE
    for owner, care in list(_registered.items()):
        if care.lock is not None:
            _taken.append(lock := getattr(owner, care.lock))
            if lock.acquire(timeout=max(deadline - time.monotonic(), 0)) and care.before:
                care.before(owner)


def _in_parent() -> None:
    taken, _taken[:] = _taken[:], []
    for lock in (*taken, _forking):
        with suppress(RuntimeError):  # the wait for it timed out, or was interrupted
            lock.release()


def _in_child() -> None:
    global _forking
    _forking = threading.RLock()
    _taken.clear()
    for owner, care in list(_registered.items()):
        if care.lock is not None:
            setattr(owner, care.lock, threading.RLock())
        if care.in_child is not None:
            care.in_child(owner)


def in_each_child(reset: Callable[[], object]) -> None:
    """For a module's own state."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
