"""Has a worker go on with a thread, as the call that left it would have."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from perdure._core import access, answers
from perdure._drive import guests
from perdure._drive.options import REPEATED
from perdure._io.driver import now
from perdure._io.sync import SYNC, drive
from perdure._model.constants import CONF
from perdure._model.errors import UnknownInterruptError
from perdure._model.records import ThreadInfo
from perdure._storage.catalog import ThreadEntry
from perdure._storage.log import RowLog
from perdure._storage.queue.adding import Draft
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.rows import Json
from perdure._threads import diagnosis, inspection, run_requests
from perdure._threads.submitting import submit


def asking_thread(log: RowLog, info: ThreadInfo, given: Any, user_id: str | None) -> ThreadInfo:
    """The thread that an answer is for: this one or, if it has no such question, a child of it."""

    def takes(thread: ThreadInfo) -> tuple[bool, bool]:
        """Whether it has such a question, and whether that is for this user."""
        pending = inspection.pending(inspection.newest(log, thread.thread_id))
        by_id, is_guest = (
            answers.is_map(given, pending),
            not access.is_theirs(user_id, thread.owner),
        )
        meant = [q for q in pending if (q.interrupt.id in given if by_id else q.kind == "answer")]
        return any(access.may_answer(q, user_id, is_guest) for q in meant), bool(meant)

    if not log.has_children(info.thread_id, open=True) or (own := takes(info))[0]:
        return info
    asking = (log.info(row) for row in log.children(info.thread_id, open=True) if row.asked_at)
    found = {child: takes(child) for child in asking}
    best = [child for child, fit in found.items() if fit == max(found.values()) and fit > own]
    if len(best) > 1 and found[best[0]][0]:
        raise UnknownInterruptError(
            f"Several children of thread {info.thread_id!r} have a question, so nothing was "
            "changed. Answer one at a time, by its id, as in {question.id: answer}.",
            reason="ambiguous",
        )
    return best[0] if best else info


def answer(log: RowLog, info: ThreadInfo, given: Any, user_id: str | None) -> None:
    info = asking_thread(log, info, given, user_id)
    request = {"command": {"resume": given}, "caller": user_id}
    if not access.is_theirs(user_id, info.owner):
        check_guest(log, info, user_id, given)
        request["guest"] = user_id
    _queue(log, info, request)


def check_guest(
    log: RowLog, thread: ThreadInfo | ThreadEntry, user_id: str | None, given: Any
) -> None:
    """Raises `PermissionError` unless a question names them, or did until it ended."""
    id, owner = thread.thread_id, thread.owner
    if not answers.open_to_guest(inspection.pending(inspection.newest(log, id)), user_id, given):
        raise drive(guests.refusal(SYNC, log.reader(id, None), id, user_id, owner, given))


def resume(log: RowLog, info: ThreadInfo, seen: str | None, user_id: str | None) -> None:
    _queue(log, info, {"caller": user_id, **({"checkpoint_seen": seen} if seen else {})})


def _queue(log: RowLog, info: ThreadInfo, request: Json) -> None:
    """After a server's run, it is one of the same assistant, for the thread's owner."""
    row = log.tables.thread(info.thread_id)
    settings = diagnosis.stored(log, row and row.settings) or {}
    run_id = settings.get(CONF, {}).get("run_id") if info.uses_queue else None
    last = log.queue.get(str(run_id)) if run_id else None
    if last is not None and last.assistant_id:
        options = {key: settings[key] for key in REPEATED if key in settings}
        user = {"identity": info.owner} if info.owner else None
        request = {**run_requests.like(log.queue, last), **options, "user": user, **request}
        graph = (last.assistant_id, last.graph_id)
    else:
        kept = (last and log.queue.request(last.run_id)) or {}
        secrets: Json = {key: kept[key] for key in ("config", "context") if key in kept}
        request, graph = {**secrets, **request, "as_before": True}, ("", info.graph)
    run = QueuedRun(
        str(uuid4()), info.thread_id, *graph, "enqueue", at := now(), at, 0.0, request["caller"]
    )
    submit(log, [Draft(run, request, classes={})])


def retry(log: RowLog, info: ThreadInfo) -> bool:
    if info.status == "running" or (info.queued_for is not None and info.queued_for <= now()):
        return False
    if info.failed_to_start and (failed := log.queue.last_kept(info.thread_id, begun=False)):
        if failed.spawn_id is not None:  # it runs again when its parent is retried
            return False
        request = log.queue.request(failed.run_id) or {}
        run = QueuedRun(str(uuid4()), *failed[1:4], "enqueue", at := now(), at, 0.0, failed.user_id)
        run = run._replace(patience=failed.patience, identity=failed.identity)
        return bool(submit(log, [Draft(run, request, classes={})]))
    if info.status == "paused":  # cancelling one that sleeps only takes its waking time away
        waits = inspection.pending(inspection.newest(log, info.thread_id))
        if info.wake_at is not None or not any(one.ends_by_itself for one in waits):
            return False
    elif info.status not in ("error", "stopped", "crashed"):
        return False
    with log.editing(info.thread_id, touch=False) as writer:
        if unchanged := writer.thread.status == info.status:
            writer.thread.wake_at, writer.thread.crashes = 0.0, 0
    return unchanged
