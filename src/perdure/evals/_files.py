"""Notes the files that an experiment's trials read as they run, such as a prompt.

No look at the code shows those. Each is an entry of the experiment's metadata, with its digest.
"""

from __future__ import annotations

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from perdure._drive.scope import TaskScope
from perdure._model.ports import IO
from perdure._storage.log import RowLog

_ENTRY, _WRITTEN = "file", "written"
_MOST = 500  # files that one process notes
_LARGE = 2**24  # bytes, beyond which a file is known by its size and time
_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_THE_USERS = (
    *("/dev", "/etc", "/proc", "/run", "/sys", "/usr/lib", "/usr/share", "/var/run"),
    *(os.path.dirname(os.__file__), str(Path(__file__).parents[1])),
)

_noting: ContextVar[FileNotes | None] = ContextVar("perdure_file_notes", default=None)


class FileNotes:
    def __init__(self, thread_id: str) -> None:
        self._thread_id = thread_id  # the experiment's
        self._seen: dict[str, object] = {}  # by path: how it stood, or `_WRITTEN`
        self._unsaved: set[str] = set()

    @asynccontextmanager
    async def taken(self, trial: TaskScope) -> AsyncIterator[None]:
        _listen()
        token = _noting.set(self)
        try:
            yield
        finally:
            _noting.reset(token)
            await self.save(trial.io, trial)

    def note(self, path: str, writes: bool) -> None:
        known = self._seen.get(path)
        if known == _WRITTEN or (known is None and len(self._seen) >= _MOST):
            return
        if (stamp := _WRITTEN if writes else _stamp(path)) not in (None, known):
            self._seen[path] = stamp
            self._unsaved.add(f"{_ENTRY} {_WRITTEN if writes else _digest(path)} {path}")

    async def save(self, io: IO, trial: TaskScope) -> None:
        if self._unsaved:
            await io.blocking(self._save, trial.run.setup.log)

    def _save(self, log: RowLog) -> None:
        entries = dict.fromkeys(self._unsaved.copy(), True)
        if (experiment := log.queue.catalog.get(self._thread_id)) is not None:
            log.queue.catalog.update(experiment, entries)
        self._unsaved.difference_update(entries)


def changed(metadata: Mapping[str, Any], ignored: Collection[str], until_now: bool) -> list[str]:
    """Files that trials read in two versions or, with `until_now`, in another than today's.

    What the trials write themselves, such as a cache, does not count.
    """
    versions = defaultdict(set)
    for key in (key for key in metadata if key.startswith(f"{_ENTRY} ")):
        _, version, path = key.split(" ", 2)
        versions[path].add(version)
    read = {k: v for k, v in versions.items() if _WRITTEN not in v and k not in ignored}
    for path in filter(_stamp, read) if until_now else ():
        read[path].add(_digest(path))
    return sorted(path for path, found in read.items() if len(found) > 1)


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or (notes := _noting.get()) is None:
        return
    if sys._getframe(1).f_globals.get("__name__", "").startswith("perdure."):
        return  # a file of the database
    token = _noting.set(None)  # since this opens the file too
    try:
        with suppress(OSError, TypeError, ValueError):  # the user's own call says what is wrong
            writes = event != "open" or bool(arguments[2] & _WRITING)
            path = os.fsdecode(arguments[0 if event == "open" else 1])
            if "__pycache__" in path:
                path, writes = source_from_cache(path), False
            # `os.open` gives no mode. It serves locks, which closing the file here would let go.
            is_read = event == "open" and arguments[1] is not None
            if (writes or is_read) and path.isprintable() and _is_users(Path(path).absolute()):
                notes.note(path, writes)
    finally:
        _noting.reset(token)


def _is_users(path: Path) -> bool:
    """Hidden files hold credentials and caches, which change by themselves."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_hidden = path.name.startswith(".") or str(path).startswith(os.path.expanduser("~/."))
    return not (is_installed or is_hidden or any(map(path.is_relative_to, _NOT_THE_USERS)))


def _stamp(path: str) -> tuple[int, int] | None:
    """None unless it is a regular file."""
    if not os.path.isfile(path):
        return None
    return (status := os.stat(path)).st_size, status.st_mtime_ns


def _digest(path: str) -> str:
    is_large = os.path.getsize(path) > _LARGE
    content = repr(_stamp(path)).encode() if is_large else Path(path).read_bytes()
    return hashlib.sha256(content).hexdigest()[:12]
