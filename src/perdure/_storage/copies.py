"""A whole thread as rows: read at one moment, and written in one transaction."""

from __future__ import annotations

from dataclasses import dataclass

from perdure._drive.driver import now
from perdure._drive.snapshots import unknown_checkpoint
from perdure._storage.blobs import check_key
from perdure._storage.log import RowLog
from perdure._storage.reader import RowReader
from perdure._storage.tables import LAST, Batch, Claim, Release, Row, TaskRow, ThreadRow, busy

_TRIES = 5


@dataclass
class Copy:
    thread: ThreadRow
    checkpoints: list[Row]  # by namespace, and then oldest first
    tasks: list[TaskRow]


def read(log: RowLog, thread_id: str) -> Copy | None:
    """A thread that runs or has crashed is "stopped" in its copy."""
    tables = log.tables
    for _ in range(_TRIES):
        row, links = tables.thread(thread_id), tables.outline(thread_id)
        if row is None:
            return None
        spaces = dict.fromkeys(link.ns for link in links)
        tasks = [task for ns in spaces for task in tables.tasks(thread_id, ns, "", LAST)]
        rows = [r for ns in spaces for r in sorted(tables.span(thread_id, ns, "", LAST))]
        if tables.outline(thread_id) == links and tables.thread(thread_id) == row:
            if row.status == "running":
                row = row._replace(status="stopped", wake_at=None)
            return Copy(row, rows, tasks)
    raise busy(thread_id)


def write(log: RowLog, copy: Copy, replaces: ThreadRow | None = None) -> None:
    """Raises `busy` if the thread exists, unless it still is the one that it `replaces`."""
    row, tables = copy.thread, log.tables
    after = replaces.run if replaces else None
    batch = Batch(row.thread_id, row.run, checkpoints=copy.checkpoints, tasks=copy.tasks)
    batch.claim = Claim(after, row.graph, row.context, row.created_at, row.owner, row.settings)
    batch.spending = row.spending or b""
    batch.release = Release(row.status, row.error, row.updated_at, row.wake_at)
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
    copy.thread = copy.thread._replace(
        thread_id=target, run=fresh, created_at=now(), updated_at=now()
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
    goes_on = head.body["next"] or "sends" in head.body
    copy.thread = copy.thread._replace(
        status="paused" if goes_on else "done", error=None, wake_at=None, spending=None
    )
