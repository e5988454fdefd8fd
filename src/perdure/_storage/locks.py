"""How runs on one machine prove that they are alive: each locks one byte of a shared file.

The system drops a process's locks when it dies, however it dies. POSIX also drops them when the
process closes any descriptor of the file, so a process keeps just one, here.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, offset: int, shared: bool = False) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int, offset: int) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    with suppress(ImportError):  # WebAssembly has none, and can still run graphs in memory
        import fcntl

    def _lock(descriptor: int, offset: int, shared: bool = False) -> None:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, 1, offset)

    def _unlock(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


_OFFSETS = 2**40

_guard = threading.RLock()
_open: dict[str, tuple[int, set[int]]] = {}  # by path: the descriptor, and the runs held


def _forget_parent() -> None:
    global _guard
    _guard = threading.RLock()
    for descriptor, _ in _open.values():
        os.close(descriptor)
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


@contextmanager
def _file(path: str, flags: int) -> Iterator[tuple[int, set[int]]]:
    with _guard:
        descriptor, held = _open.get(path) or (os.open(path, flags, 0o666), set())
        try:
            yield descriptor, held
        finally:
            if held:
                _open[path] = (descriptor, held)
            else:
                _open.pop(path, None)
                os.close(descriptor)


def hold(path: str, run: int) -> None:
    with _file(path, os.O_RDWR | os.O_CREAT) as (descriptor, held):
        _lock(descriptor, run % _OFFSETS)
        held.add(run)


def drop(path: str, run: int) -> None:
    with _guard:
        if path in _open and run in _open[path][1]:
            with _file(path, os.O_RDWR) as (descriptor, held):
                held.remove(run)
                _unlock(descriptor, run % _OFFSETS)


def alive(path: str, run: int) -> bool:
    try:
        with _file(path, os.O_RDONLY) as (descriptor, held):
            if run in held:
                return True
            try:
                _lock(descriptor, run % _OFFSETS, shared=True)
            except (BlockingIOError, PermissionError):
                return True
            _unlock(descriptor, run % _OFFSETS)
    except FileNotFoundError:
        pass
    return False
