"""What format 1 did not note of the runs that were unfinished when it was upgraded."""

from __future__ import annotations

from perdure._io.sync import SYNC, drive
from perdure._model.constants import CONF
from perdure._model.errors import UnknownInterruptError
from perdure._storage import contexts
from perdure._storage.codec.thaw import Thawer
from perdure._storage.log import RowLog
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.rows import Json

_RECENT = 200  # checkpoints in which to look for the run's own


def was_applied(log: RowLog, run: QueuedRun, request: Json) -> bool:
    row = log.tables.thread(run.thread_id)
    settings = contexts.load(row and row.settings, Thawer(None), log.serde) or {}
    # Under "exit", a claim holds no checkpoint, though it does hold a Command's records.
    with_claim = request.get("durability") != "exit" or request.get("command")
    if with_claim and settings.get(CONF, {}).get("run_id") == run.run_id:
        return True
    recent = drive(log.reader(run.thread_id, None).page(SYNC, "", None, _RECENT))
    return any(entry.metadata.get("run_id") == run.run_id for entry in recent)


def check_unbound_answer(log: RowLog, run: QueuedRun) -> None:
    """One that waited behind another may be a second click, and must answer nothing new."""
    clause = "thread_id = ? AND number < ? AND updated_at >= ? AND attempts > 0"
    ahead = log.queue.select(clause, run.thread_id, run.number, run.created_at)
    requests = [log.queue.parts(one.run_id, "shown")[0]["kwargs"] for one in ahead]
    if requests and all(request.get("input") is None for request in requests):
        raise UnknownInterruptError(
            f"Thread {run.thread_id!r} moved on while this answer was queued. Nothing was changed. "
            "Read the thread's interrupts, and answer again.",
            reason="not_pending",
        )
