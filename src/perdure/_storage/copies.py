"""A whole thread as rows: read at one moment, and written in one transaction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from perdure._io.driver import now
from perdure._model.errors import unknown_checkpoint
from perdure._model.records import Status
from perdure._storage.blobs import check_key
from perdure._storage.bodies import Body
from perdure._storage.log import RowLog
from perdure._storage.reader import RowReader
from perdure._storage.tables import (
    ALL,
    LAST,
    Batch,
    Claim,
    Release,
    Row,
    SignalRow,
    TaskRow,
    ThreadRow,
    busy,
)

_TRIES = 5


@dataclass
class Copy:
    thread: ThreadRow
    checkpoints: list[Row]  # by namespace, and then oldest first
    tasks: list[TaskRow]
    signals: list[tuple[str, bytes]] = field(default_factory=list)  # (name, body), oldest first


def read(log: RowLog, thread_id: str, with_signals: bool = False) -> Copy | None:
    """A thread that runs or has crashed is "stopped" in its copy.

    A signal is meant for one thread, so it goes only with a copy that keeps the thread's id.
    """
    tables, most = log.tables, ALL if with_signals else 0
    for _ in range(_TRIES):
        queue = tables.signals(thread_id, None, most)
        row, links = tables.thread(thread_id), tables.outline(thread_id)
        if row is None or row.status == "new":
            return None
        spaces = dict.fromkeys(link.ns for link in links)
        tasks = [task for ns in spaces for task in tables.tasks(thread_id, ns, "", LAST)]
        rows = [r for ns in spaces for r in sorted(tables.span(thread_id, ns, "", LAST))]
        if (
            tables.outline(thread_id) == links
            and tables.thread(thread_id) == row
            and tables.signals(thread_id, None, most) == queue  # or a task may have taken one
        ):
            if row.status == "running":
                row = row._replace(status="stopped", wake_at=None)
            return Copy(row, rows, tasks, [(one.name, one.body) for one in queue])
    raise busy(thread_id)


def write(
    log: RowLog, copy: Copy, replaces: ThreadRow | None = None, queue: Sequence[SignalRow] = ()
) -> None:
    """Raises `busy` if the thread exists, unless it still is the one that it `replaces`.

    The copy's signals take the place of those in `queue`.
    """
    row, tables = copy.thread, log.tables
    after = replaces.run if replaces else None
    batch = Batch(row.thread_id, row.run, checkpoints=copy.checkpoints, tasks=copy.tasks)
    kept = (row.owner, row.settings, row.crashes, replaces is not None and replaces.status == "new")
    batch.claim = Claim(after, row.graph, row.context, row.created_at, *kept)
    batch.taken, batch.queued = [signal.number for signal in queue], copy.signals
    batch.spending = row.spending or b""
    batch.release = Release(row.status, row.error, row.updated_at, row.wake_at, row.asked_at)
    if replaces is not None:
        old = {link[:2] for link in tables.outline(row.thread_id)}
        batch.removed = sorted(old - {one[:2] for one in copy.checkpoints})
        steps = {
            task[:2]
            for ns in tables.namespaces(row.thread_id)
            for task in tables.tasks(row.thread_id, ns, "", LAST)
        }
        batch.closed = sorted(steps - {task[:2] for task in copy.tasks})
    tables.write(batch)


def fork(log: RowLog, source: str, target: str, at: str | None = None) -> bool:
    """Copy a thread, or its history up to checkpoint `at`. False if there is no such thread."""
    copy = read(log, source)
    if copy is None:
        return False
    if log.tables.thread(target) is not None:
        raise ValueError(
            f"Cannot copy thread {source!r} to {target!r}, which exists. Nothing was changed. "
            "Delete that thread, or choose another id."
        )
    for row in copy.checkpoints[:1]:
        check_key(row.body, log.serde)
    if at is not None:
        _rewind(log, copy, at)
    fresh = log.tables.new_run()
    # A worker that woke the copy too would repeat the original's effects, under other keys.
    copy.thread = copy.thread._replace(
        thread_id=target, run=fresh, created_at=now(), updated_at=now(), wake_at=None
    )
    write(log, copy)
    return True


def _rewind(log: RowLog, copy: Copy, at: str) -> None:
    """A row builds only on older ones. The step of `at` loses its records, and so runs afresh."""
    head = RowReader(log, copy.thread.thread_id, None).stored("", at)
    if head is None:
        raise unknown_checkpoint(copy.thread.thread_id, "", at)
    copy.checkpoints = [row for row in copy.checkpoints if row.id <= at]
    copy.tasks = [task for task in copy.tasks if task.checkpoint < at]
    copy.thread = copy.thread._replace(
        status=status_at(head.body), error=None, wake_at=None, spending=None, asked_at=None
    )


def status_at(head: Body) -> Status:
    """That of a thread which has been cut back to this checkpoint."""
    return "paused" if head["next"] or "sends" in head else "done"
