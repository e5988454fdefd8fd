"""Queued answers that the thread's live run takes itself, for a branch of an eager step."""

from __future__ import annotations

from collections.abc import Mapping

from perdure._io.driver import now
from perdure._model.records import QueuedAnswer, RunStage
from perdure._storage.log import RowLog
from perdure._storage.queue import ending
from perdure._storage.queue.settling import RunOutcome


def waiting(log: RowLog, thread_id: str, classes: Mapping[str, type]) -> list[QueuedAnswer]:
    if (row := log.tables.thread(thread_id)) is None or row.queued_for is None:
        return []
    found = []
    for run in log.queue.unfinished(thread_id):
        is_bound = len(run.takes) > 1 and not run.attempts and run.due_at <= now()
        if not (request := is_bound and log.queue.request(run.run_id, classes)):
            continue
        command = request["command"]
        if not isinstance(command, dict):
            command = {name: getattr(command, name) for name in ("resume", "update", "goto")}
        if not (command.get("update") or command.get("goto")):
            ids, given = request.get("answers_to"), command["resume"]
            by_id = dict.fromkeys(ids, given) if ids else given
            is_awaited = not request.get("as_before")
            found.append(
                QueuedAnswer(run.run_id, by_id, run.user_id, request["accepted_at"], is_awaited)
            )
    return found


def note_given(log: RowLog, answer: QueuedAnswer) -> None:
    """A run that is awaited stays, and takes its result from the log once the thread is free."""
    sql = "UPDATE perdure_runs SET applied = ? WHERE run_id = ? AND attempts = 0"
    log.rows.execute(sql, RunStage.STORED.value, answer.run_id)
    if not answer.is_awaited and (run := log.queue.get(answer.run_id)) is not None:
        ending.finish(log, run, RunOutcome("success"))
