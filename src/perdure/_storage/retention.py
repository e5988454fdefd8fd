"""Retention: which threads and checkpoints are kept, and the pass that removes the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from itertools import takewhile
from typing import Literal, get_args

from perdure._io.driver import now
from perdure._model import ids
from perdure._model.errors import StorageError, ThreadBusyError
from perdure._model.records import ThreadInfo
from perdure._storage import live
from perdure._storage.copies import status_at
from perdure._storage.log import RowLog
from perdure._storage.tables import STORED, Cursor, ThreadRow, busy
from perdure._storage.trimming import BATCH, Place, Trimmer

Spared = Literal["paused", "sleeping", "crashed", "running"]

_SKEW = 300.0  # seconds by which another machine's clock may be behind
_FULL_PASS = 3600.0  # seconds between looks at every thread; an import can add old ones


@dataclass(frozen=True)
class Retention:
    """How much of each thread `apply_retention` or a worker keeps.

    `keep_last` is the number of checkpoints that a thread keeps. `max_age`, a timedelta or
    seconds, is how long an idle thread lives. Paused, sleeping, crashed and running threads are
    spared, except for those kinds that `include` names. A thread with a run in the
    queue is never deleted, and a child thread only with its parent.
    """

    keep_last: int | None = None
    max_age: timedelta | float | None = None
    _: KW_ONLY
    include: Collection[Spared] = ()

    def __post_init__(self) -> None:
        keep, age = self.keep_last, self.max_age
        if keep is None and age is None:
            raise ValueError("Retention needs keep_last, max_age or both.")
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(
                f"keep_last must be a whole number from 1, not {keep!r:.100}. "
                "To remove whole threads, use max_age."
            )
        timed = isinstance(age, timedelta | int | float) and not isinstance(age, bool)
        if age is not None and not (timed and 0 <= self.seconds < math.inf):
            raise ValueError(f"max_age must be a timedelta or seconds, from 0, not {age!r:.100}.")
        kinds = frozenset([self.include] if isinstance(self.include, str) else self.include)
        if unknown := sorted(map(repr, kinds.difference(get_args(Spared)))):
            raise ValueError(
                f"include cannot name {', '.join(unknown)}. "
                f"Choose from {', '.join(get_args(Spared))}."
            )
        object.__setattr__(self, "include", kinds)

    @property
    def seconds(self) -> float:
        """`max_age`, which is endless if it is not set."""
        age = self.max_age
        return (
            math.inf if age is None else age.total_seconds() if isinstance(age, timedelta) else age
        )


@dataclass
class RetentionReport:
    """What a pass removed or, in a dry run, would remove."""

    threads_deleted: int = 0
    threads_trimmed: int = 0
    checkpoints_deleted: int = 0
    bytes_deleted: int = 0  # of those checkpoints
    threads_spared: int = 0  # of those looked at: paused, sleeping, crashed, running or queued
    threads_busy: int = 0  # they were used meanwhile, and are left for the next pass
    unreadable: dict[str, str] = field(default_factory=dict)  # the error, by thread id
    complete: bool = True  # False if `stop` ended the pass


@dataclass
class Progress:
    """How far one policy's passes have come, so that the next can skip unchanged threads."""

    full: float = -math.inf  # when the last pass over all threads began
    last: float = -math.inf  # when the last complete pass began
    settled: dict[str, tuple[int, float]] = field(default_factory=dict)  # those seen since


class _Stopped(Exception):
    pass


Graphs = Collection[str] | Callable[[ThreadInfo], bool]  # by name, or by a test of each thread


class Pass:
    def __init__(
        self,
        log: RowLog,
        policy: Retention,
        dry_run: bool,
        stop: Callable[[], bool] | None,
        graphs: Graphs | None,
    ) -> None:
        self._log, self._policy, self._dry_run, self._graphs = log, policy, dry_run, graphs
        self._stop = stop or bool
        self._began = now()
        self._cutoff = self._began - policy.seconds
        self._report = RetentionReport()

    def run(self, progress: Progress) -> RetentionReport:
        try:
            if self._policy.max_age is not None:
                for row in _thread_rows(self._log, (self._cutoff, "")):
                    self._visit(row, self._expire)
            if self._policy.keep_last is not None:
                self._trim_changed(progress)
        except _Stopped:
            self._report.complete = False
        if self._report.checkpoints_deleted and not self._dry_run:
            self._log.tables.erase_deleted()
        return self._report

    def _trim_changed(self, progress: Progress) -> None:
        full = not 0 <= self._began - progress.full < _FULL_PASS
        since = -math.inf if full else progress.last - _SKEW
        done = self._began
        for row in _thread_rows(self._log, None, max(since, self._cutoff)):
            mark = (row.run, row.updated_at)
            if row.updated_at >= self._cutoff and progress.settled.get(row.thread_id) != mark:
                if not self._visit(row, self._trim):
                    done = min(done, row.updated_at)
                elif row.status != "running":
                    progress.settled[row.thread_id] = mark
        progress.last, progress.full = done, self._began if full else progress.full
        progress.settled = {k: v for k, v in progress.settled.items() if v[1] >= done - _SKEW}

    def _covers(self, graphs: Graphs, row: ThreadRow) -> bool:
        return graphs(self._log.info(row)) if callable(graphs) else row.graph in graphs

    def _visit(self, row: ThreadRow, act: Callable[[ThreadRow, str], None]) -> bool:
        """Returns False if the thread must be looked at again."""
        self._check_stop()
        if self._graphs is not None and not self._covers(self._graphs, row):
            return True
        try:
            kind = kind_of(self._log, row)
            if kind and kind not in self._policy.include:
                self._report.threads_spared += 1
            else:
                act(row, kind)
        except ThreadBusyError:
            self._report.threads_busy += 1
            return False
        except StorageError as error:
            self._log.tables.thread(row.thread_id)  # raises if the trouble is the database's
            self._report.unreadable[row.thread_id] = str(error)
        return True

    def _check_stop(self) -> None:
        if self._stop():
            raise _Stopped

    def _trim(self, row: ThreadRow, kind: str) -> None:
        thread, keep = Trimmer(self._log, row.thread_id), self._policy.keep_last
        if keep is None or all(len(links) <= keep for links in thread.spaces.values()):
            return
        if kind == "running":
            _check_under_way(thread, row)
        if doomed := thread.beyond(keep):
            self._remove(thread, row, doomed)
            self._report.threads_trimmed += 1

    def _expire(self, row: ThreadRow, kind: str) -> None:
        if kind == "running":  # however long ago it began, it is not idle
            self._trim(row, kind)
            return
        if row.parent is not None:  # it goes with its parent
            return
        awaits_a_child = not kind and self._log.has_children(row.thread_id, open=True)
        if row.queued_for is not None or (awaits_a_child and "paused" not in self._policy.include):
            self._report.threads_spared += 1
            return
        thread = Trimmer(self._log, row.thread_id)
        left = set(thread.links)
        if len(left) > 10 * BATCH:  # too much for one transaction
            with suppress(StorageError):
                self._remove(thread, row, doomed := thread.beyond(1))
                left -= doomed
        if not self._dry_run:
            self._log.delete_as_read(row.thread_id, row, "idle")
        self._count(thread, left)
        self._report.threads_deleted += 1

    def _remove(self, thread: Trimmer, row: ThreadRow, doomed: set[Place]) -> None:
        for change in thread.upkeeps(row.run, doomed):
            self._check_stop()
            if not self._dry_run:
                self._log.tables.upkeep(change)
            self._count(thread, change.removed)

    def _count(self, thread: Trimmer, places: Collection[Place]) -> None:
        self._report.checkpoints_deleted += len(places)
        self._report.bytes_deleted += sum(thread.links[place].size for place in places)


def _thread_rows(
    log: RowLog, after: Cursor | None = None, since: float = -math.inf
) -> Iterator[ThreadRow]:
    """The threads last updated from `since` and before `after`, and any that run since earlier."""
    for status in STORED:
        yield from takewhile(
            lambda row: row.updated_at >= since or row.status == "running",
            log.listed([status], after),
        )


def kind_of(log: RowLog, row: ThreadRow) -> Spared | Literal[""]:
    """Why the thread is spared by default, if it is."""
    if row.status != "running":
        if row.wake_at is not None:
            return "sleeping"
        return "paused" if row.status in ("paused", "stopped") else ""
    if live.is_alive(log.tables, row.run):
        return "running"
    if log.tables.thread(row.thread_id) != row:  # it has ended since `row` was read
        raise busy(row.thread_id)
    return "crashed"


def _check_under_way(thread: Trimmer, row: ThreadRow) -> None:
    """Until a run has stored a checkpoint, nobody knows which old one it started from."""
    roots = thread.spaces.get("")
    if not roots or ids.ticks_of(roots[-1].id) < ids.ticks_at(int(row.updated_at * 1e9)):
        raise busy(row.thread_id)


def keep_latest(log: RowLog, thread_id: str) -> None:
    if (row := log.tables.thread(thread_id)) is None:
        return
    thread = Trimmer(log, thread_id)
    if kind_of(log, row) == "running":
        _check_under_way(thread, row)
    for change in thread.upkeeps(row.run, thread.beyond(1)):
        log.tables.upkeep(change)
    log.tables.erase_deleted()


def delete_for_runs(log: RowLog, run_ids: Iterable[str]) -> None:
    """No index knows which run wrote a checkpoint, so this reads them all."""
    wanted = set(run_ids)
    for thread_id in log.tables.thread_ids() if wanted else ():
        if Trimmer(log, thread_id).written_by(wanted):
            delete_runs_of(log, thread_id, wanted)
    log.tables.erase_deleted()


def delete_runs_of(log: RowLog, thread_id: str, run_ids: set[str]) -> None:
    # The head may go, so this takes the thread: a run that has read the head must not go on.
    with log.editing(thread_id, touch=False) as writer:
        thread = Trimmer(log, thread_id)
        doomed = thread.written_by(run_ids)
        if len(doomed) == len(thread.links):
            writer.delete("log")  # the thread is empty, and not deleted
            return
        writer.stage_removal(list(thread.mends(writer.run, doomed)), doomed)
        roots = [link[:2] for link in thread.spaces.get("", ())]
        if roots and roots[-1] in doomed:
            left = [place for place in roots if place not in doomed]
            writer.thread.status = status_at(thread.body_at(left[-1])) if left else "done"
            writer.thread.wake_at = None
