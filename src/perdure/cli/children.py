"""`perdure run` does the children of its thread itself, and shows how far they have come."""

from __future__ import annotations

import logging
import time
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from perdure._io.driver import now
from perdure._storage.log import RowLog
from perdure.cli import advice, service
from perdure.cli.terminal import stderr
from perdure.worker import Worker

_SOON = 30.0  # seconds for which it waits for a child that sleeps
_LOOK = 0.1  # seconds, at the least


def see_through(saver: Any, thread_id: str, quiet: bool) -> bool:
    """Returns True once the thread can go on, and False if its children wait for something else."""
    log: RowLog = saver._log
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    is_hidden = quiet or not stderr().can_redraw
    worker = Worker(checkpointer=saver, _only_children=True)
    with (
        service.logging_to_stderr(logging.ERROR),
        worker,
        Progress(*columns, console=stderr(), transient=True, disable=is_hidden) as progress,
    ):
        bar, has_work = progress.add_task("Children"), True
        while True:
            began = time.monotonic()
            counts, thread = log.queue.spawns.counts(thread_id), log.thread(thread_id)
            progress.update(bar, total=sum(counts), completed=counts.done + counts.failed)
            wake_at = thread.wake_at if thread else None
            is_due = wake_at is not None and wake_at <= now()
            if is_due or not has_work or wake_at is None:
                break
            has_work = log.queue.spawns.have_work(list(log.child_graphs), now() + _SOON)
            time.sleep(max(_LOOK, 10 * (time.monotonic() - began)))
    if not quiet:
        counts = log.queue.spawns.counts(thread_id)
        stderr().say(("Children: ", "bold"), advice.children(counts._asdict()))
    return is_due
