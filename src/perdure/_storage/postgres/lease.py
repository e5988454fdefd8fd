"""How runs prove that they are alive. A run's token begins with the id of its process.

Everywhere: the process renews a lease on the database's clock, and lists with it the runs that
ended without releasing their threads. On its own machine also: each run locks a byte of a file
named after the process. Whoever can see that file learns of a death at once; whoever cannot,
such as another container with the same host name, goes by the lease.
"""

from __future__ import annotations

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from perdure._model.errors import StorageError
from perdure._storage import locks
from perdure._storage.live import new_token
from perdure._storage.postgres.connection import Connection, Fault, array, rows
from perdure._storage.postgres.database import PostgresDatabase
from perdure._storage.postgres.pool import ConnectionPool

_RENEW = (
    "INSERT INTO perdure_processes VALUES (?, now(), make_interval(secs => ?), ?) "
    "ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at, ended = excluded.ended"
)
_FORGET_OLD = (
    "DELETE FROM perdure_processes WHERE id IN (SELECT id FROM perdure_processes "
    "WHERE seen_at + lease < now() - interval '1 day' FOR UPDATE SKIP LOCKED)"
)
_STILL_NAMED = "SELECT token FROM perdure_threads WHERE status = 'running' AND token = ANY (?)"
# Nobody can renew while the server is down, so a lease runs anew from when it came back.
_LOOK = (
    "SELECT array_to_string(ended, ' '), extract(epoch FROM lease)::float8, "
    "greatest(seen_at, pg_postmaster_start_time()) + lease > now() "
    "FROM perdure_processes WHERE id = ?"
)
# Our transactions take an advisory lock on their process's id, to be found by this.
EVICT = (
    "SELECT pg_terminate_backend(l.pid) FROM pg_locks l JOIN perdure_processes p "
    "ON p.id = (l.classid::bigint << 32 | l.objid::bigint) "
    "WHERE l.locktype = 'advisory' AND l.objsubid = 1 AND p.seen_at + p.lease < now()"
)

_RUNS = 2**24  # tokens that a process goes round
_RETRY = 0.1  # seconds between tries to renew
_REMEMBERED = 0.1  # seconds; a worker asks about every run of a process in turn
_KEPT = 3600  # seconds for which the lock file of a dead process is of use


class ProcessLease:
    """One process, as one database sees it."""

    def __init__(self, database: PostgresDatabase) -> None:
        self._db = database
        # A connection apart, which no amount of work can keep it from.
        self._pool = ConnectionPool(database.pool.source, max(database.lease / 4, 1), 1)
        self.id, self.pid = process_of(new_token()), os.getpid()
        self._numbers = count()
        self._held: set[int] = set()
        self._named: set[int] = set()  # the runs that a thread may name as running
        self._ended: dict[int, float] = {}  # those of them that are not held, and since when
        self._renewed_at = self._seen_at = -inf
        self._seen: dict[int, set[int]] = {}  # live processes, with their ended runs
        self._file: str | None = None  # empty if there can be none
        self._thread: threading.Thread | None = None
        # Not an Event, whose lock stays held if a signal handler interrupts `set`.
        self._news: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.RLock()

    def new_run(self) -> int:
        while True:
            run = self.id + 1 + next(self._numbers) % (_RUNS - 1)
            if run not in self._held and run not in self._named:
                return run

    def hold(self, run: int) -> None:
        with self._lock:
            if self._file is None:
                self._file = self._lock_file()
            if self._file:
                locks.hold(self._file, run)
            self._held.add(run)

    def _lock_file(self) -> str:
        with suppress(OSError):
            if path := _path(self.id):
                _remove_old_files(os.path.dirname(path))
                locks.hold(path, self.id)  # keeps it open, so it is never made a second time
                self._leave = weakref.finalize(self, _leave, path, self.id, self.pid, self._named)
                return path
        return ""

    def drop(self, run: int) -> None:
        with self._lock:
            self._held.discard(run)
            if self._file:
                locks.drop(self._file, run)
            if run in self._named:
                self._end(run)

    def _end(self, run: int) -> None:
        self._ended[run] = time.monotonic()
        self._news.put(None)
        self._keep_renewing()

    def claiming(self, run: int) -> None:
        """Comes before a claim, so that nobody sees the claim without the lease."""
        with self._lock:
            self._named.add(run)
            if run not in self._held:
                self._end(run)
        if time.monotonic() > self._renewed_at + self._db.lease / 2:
            self._db.pool.retrying(self._renew)
        with self._lock:
            self._keep_renewing()

    def released(self, run: int) -> None:
        with self._lock:
            self._named.discard(run)
            self._ended.pop(run, None)

    def _keep_renewing(self) -> None:
        if self._thread is None and not self._pool.closed:
            thread = threading.Thread(target=self._beat, name="perdure-lease", daemon=True)
            thread.start()
            self._thread = thread

    def _await_news(self) -> bool:
        """Until there is some, or the lease is due for renewal. It takes all that there is."""
        news, due = False, self._renewed_at + self._db.lease / 4
        with suppress(Empty):
            while True:
                self._news.get(timeout=0 if news else max(due - time.monotonic(), 0))
                news = True
        return news

    def _beat(self) -> None:
        """Lasts for as long as there is something to say."""
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # its start was interrupted, so another takes its place
        while True:
            news = self._await_news()
            with self._lock:
                if self._pool.closed or (self._news.empty() and not news and not self._held):
                    self._thread = None
                    return
            try:
                self._pool.once(self._renew)
            except Exception:  # the runs' own writes report what is wrong
                self._db.pool.broke_at = time.monotonic()
                self._news.put(None)
                time.sleep(_RETRY)

    def _renew(self, connection: Connection) -> None:
        began, first = time.monotonic(), self._renewed_at == -inf
        with self._lock:
            # A claim that was given up on might still arrive, so the young are kept regardless.
            old = {run for run, since in self._ended.items() if since < began - _KEPT}
        if old:
            named = {run for (run,) in self._ask(connection, _STILL_NAMED, (array(old),))}
            for run in old - named:
                self.released(run)
        self._ask(connection, _RENEW, (self.id, self._db.lease, array(list(self._ended))))
        self._renewed_at = began
        if first:
            self._ask(connection, _FORGET_OLD, ())

    def _ask(self, connection: Connection, sql: str, arguments: Sequence[Any]) -> list[Any]:
        return rows(connection.run([(self._db.spell(sql), arguments)])[0])

    def alive(self, run: int) -> bool:
        if process_of(run) == self.id:
            return run in self._held
        if _died_here(run):
            return False
        process, now = process_of(run), time.monotonic()
        if now > self._seen_at + _REMEMBERED:
            self._seen, self._seen_at = {}, now
        if (ended := self._seen.get(process)) is None:
            for listed, lease, current in self._db.query(_LOOK, (process,)):
                # What has just kept us from the database may have kept that process from it too.
                if current or time.monotonic() < self._db.pool.broke_at + lease:
                    ended = self._seen[process] = set(map(int, listed.split()))
        return ended is not None and run not in ended

    def close(self) -> None:
        """Our runs can write no more, so their threads are free at once."""
        if self._pool.closed:
            return
        self._pool.close()
        self._news.put(None)
        if (thread := self._thread) not in (None, threading.current_thread()) and thread:
            thread.join(1)
        if self._renewed_at != -inf:
            sql = "DELETE FROM perdure_processes WHERE id = ?"
            with suppress(Fault, StorageError):
                self._db.pool.once(lambda connection: self._ask(connection, sql, (self.id,)))
        for run in list(self._held):
            self.drop(run)
        if self._file:
            self._file = ""
            self._leave()


def process_of(run: int) -> int:
    return run - run % _RUNS


def _died_here(run: int) -> bool:
    with suppress(OSError):
        path = _path(process_of(run))
        # In this order: a file that is missing proves nothing.
        return bool(path) and not locks.alive(path, run) and os.path.exists(path)
    return False


def _path(process: int) -> str:
    """Empty unless the folder is ours alone: a planted file would make live runs seem dead."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = os.path.join(tempfile.gettempdir(), f"perdure-runs-{user}")
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    private = os.name == "nt" or (found.st_uid == user and not found.st_mode & 0o022)
    return os.path.join(folder, f"{_boot()}-{process:x}") if private else ""


@cache
def _boot() -> str:
    """Machines may share a folder without sharing its locks."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    import socket

    return socket.gethostname()


def _leave(path: str, process: int, pid: int, named: set[int]) -> None:
    if os.getpid() == pid:
        locks.drop(path, process)
        if not named:  # otherwise the file is the proof that they have died
            with suppress(OSError):
                os.unlink(path)


def _remove_old_files(folder: str) -> None:
    for file in Path(folder).glob(f"{_boot()}-*"):
        with suppress(OSError, ValueError):
            process = int(file.name.rpartition("-")[2], 16)
            if file.stat().st_mtime < time.time() - _KEPT and not locks.alive(str(file), process):
                file.unlink()
