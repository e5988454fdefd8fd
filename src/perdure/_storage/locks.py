"""How runs on one machine prove that they are alive: each locks one byte of a shared file.

The system drops a process's locks when it dies, however it dies. POSIX also drops them when the
process closes any descriptor of the file, so a process keeps just one, here.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress

from perdure._io import forks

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
_PRIVATE = 0o600

_guard = threading.RLock()
_open: dict[str, tuple[int, set[int]]] = {}  # by path: the descriptor, and the runs held


def _forget_parent() -> None:
    global _guard
    _guard = threading.RLock()
    for descriptor, _ in _open.values():
        os.close(descriptor)
    _open.clear()


forks.in_each_child(_forget_parent)


def hold(path: str, run: int, mode: int = _PRIVATE) -> None:
    """`mode` is for the file, which is made if it is missing."""
    with _guard:
        try:
            if path not in _open:
                _open[path] = (os.open(path, os.O_RDWR | os.O_CREAT, mode), set())
                if mode != _PRIVATE:
                    with suppress(OSError):  # it is another account's
                        os.chmod(path, mode)  # whatever the umask, as SQLite does with its files
            descriptor, held = _open[path]
            if run not in held:
                held.add(run)  # first, so that there is never a lock that `drop` does not know of
                _lock(descriptor, run % _OFFSETS)
        except BaseException:
            drop(path, run)
            raise


def drop(path: str, run: int) -> None:
    """Safe to call again, and at whatever point an earlier call or `hold` was interrupted."""
    with _guard:
        if path not in _open:
            return
        descriptor, held = _open[path]
        if run in held:
            with suppress(PermissionError):  # how Windows says that it was not locked
                _unlock(descriptor, run % _OFFSETS)
            held.discard(run)
        if not held and path in _open:  # the garbage collector may have dropped the last run
            del _open[path]
            os.close(descriptor)


def alive(path: str, run: int) -> bool:
    with _guard:
        if path in _open:
            descriptor, held = _open[path]
            return run in held or _is_locked(descriptor, run)
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return _is_locked(descriptor, run)
        finally:
            os.close(descriptor)


def _is_locked(descriptor: int, run: int) -> bool:
    try:
        _lock(descriptor, run % _OFFSETS, shared=True)
    except (BlockingIOError, PermissionError):
        return True
    _unlock(descriptor, run % _OFFSETS)
    return False
