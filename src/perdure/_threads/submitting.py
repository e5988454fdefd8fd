"""Accepts runs for the queue. An answer is bound to its questions here, or refused at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain

from perdure._core import access, answers, resume
from perdure._io.driver import now
from perdure._io.gathering import outcome_of
from perdure._model.control import Command, has_answer
from perdure._model.errors import StorageError, UnknownInterruptError, thread_moved, unknown_thread
from perdure._storage.log import RowLog
from perdure._storage.queue import adding
from perdure._storage.queue.adding import MAX_QUEUE, Draft, QueueChanged
from perdure._storage.queue.events import KEEP_EVENTS
from perdure._storage.rows import Json, Transaction
from perdure._threads import failures, inspection, run_requests


def submit(
    log: RowLog,
    drafts: Sequence[Draft],
    most: int = MAX_QUEUE,
    only_if: Callable[[Transaction], bool] | None = None,
) -> list[Draft]:
    """Queue all or none, and return them as they were queued. Empty if `only_if` says no.

    Among several, a refused answer fails by itself and at once, and the others are accepted.
    """
    while True:
        threads: dict[str, _AsRead] = {}
        bound: list[Draft] = []
        for draft in drafts:
            thread_id = draft.run.thread_id
            try:
                if draft.thread is None and _needs_binding(draft.request):
                    thread = threads[thread_id] = threads.get(thread_id) or _AsRead(log, thread_id)
                    draft = thread.bind(
                        draft, [one for one in bound if one.run.thread_id == thread_id]
                    )
            except UnknownInterruptError as error:
                if len(drafts) == 1:
                    raise
                by_operator = run_requests.caller(draft.request) is None
                record = failures.record_of(error, by_operator)
                draft = draft._replace(
                    run=draft.run._replace(status="error", forget_at=now() + KEEP_EVENTS),
                    refusal=record,
                )
            bound.append(draft)
        with suppress(QueueChanged):
            return bound if adding.add(log.queue, bound, run_requests.shown, most, only_if) else []


def submit_each(
    log: RowLog, batches: Sequence[Sequence[Draft]], most: int
) -> list[Sequence[Draft] | Exception]:
    """What `submit` gives or raises for each. Those that nothing refuses share a commit."""
    outcomes: dict[int, Sequence[Draft] | Exception] = {}
    sharing = {
        n: one
        for n, one in enumerate(batches)
        if not any(_needs_binding(draft.request) for draft in one)
    }
    if len(sharing) > 1:
        shared = outcome_of(submit, log, [*chain(*sharing.values())], most)
        if not isinstance(shared, Exception):
            outcomes |= sharing
        elif type(shared) is StorageError:  # they may be stored, so they are not tried again
            outcomes |= dict.fromkeys(sharing, shared)
    return [
        outcomes[n] if n in outcomes else outcome_of(submit, log, one, most)
        for n, one in enumerate(batches)
    ]


def _answer_in(request: Json) -> Command[object] | None:
    given = run_requests.input_of(request)
    return given if isinstance(given, Command) and has_answer(given) else None


def _needs_binding(request: Json) -> bool:
    return bool(request.get("checkpoint_seen") or _answer_in(request))


class _AsRead:
    """A thread, read in the order that makes its revision fence all the rest."""

    def __init__(self, log: RowLog, thread_id: str) -> None:
        if (row := log.tables.thread(thread_id)) is None:
            raise unknown_thread(thread_id)
        self._log, self._revision = log, row.queue_revision
        self._runs = [run for run in log.queue.unfinished(thread_id) if run.cancel is None]
        self._info, self._head = log.info(row), inspection.newest(log, thread_id)

    def bind(self, draft: Draft, earlier: Sequence[Draft]) -> Draft:
        """`earlier` are those of the same thread that are being queued with it."""
        request, thread_id = dict(draft.request), draft.run.thread_id
        at = self._head.checkpoint.id if self._head else ""
        ahead = [*self._runs, *(one.run for one in earlier if one.refusal is None)]
        taken = {id for run in ahead for id in run.takes}
        seen = request.get("checkpoint_seen")
        if seen and (seen != at or at in taken or self._info.status == "running"):
            raise thread_moved(thread_id, seen)
        named = request.get("checkpoint", {}).get("checkpoint_id")
        bound_to = [at]
        if (command := _answer_in(request)) is not None and named not in (None, at):
            if any(
                named in (run.bound_to or "") for run in ahead
            ):  # time travel, unless it is a repeat
                raise resume.answered_already(thread_id, [])
            bound_to = [named]
        elif command is not None:
            request.pop("checkpoint", None)  # it must not turn into time travel while it waits
            ids = self._questions(command.resume, request, taken, earlier)
            if ids == []:
                request["checkpoint_seen"] = at
            elif ids and not answers.is_map(command.resume, ()):
                request["answers_to"] = ids
            bound_to = [] if ids is None else [at, *ids]
        run = draft.run._replace(bound_to=" ".join(bound_to))
        return draft._replace(
            run=run, request={**request, "accepted_at": now()}, revision=self._revision
        )

    def _questions(
        self, answer: object, request: Json, taken: set[str], earlier: Sequence[Draft]
    ) -> list[str] | None:
        info, head, user = self._info, self._head, run_requests.caller(request)
        owner = access.owner_in_run(info.owner, user, info.status)
        is_guest = not (request.get("preauthorized") or access.is_theirs(user, owner))
        tasks = (
            [(key, head.records.get(key)) for key, _ in inspection.tasks_due(head)] if head else []
        )
        sender = resume.Sender(info.thread_id, user, is_guest, now())
        return resume.bind(tasks, answer, sender, info.status, taken, self._follows_input(earlier))

    def _follows_input(self, earlier: Sequence[Draft]) -> bool:
        """Whether the runs ahead end with an input that has yet to pause, and answers to that."""
        for draft in reversed(earlier):
            if draft.run.bound_to != "":
                return draft.request.get("input") is not None
        for run in reversed(self._runs):
            if run.bound_to != "" and run.due_at <= now():
                (shown,) = self._log.queue.parts(run.run_id, "shown")
                has_paused = run.applied and self._info.status not in ("running", "crashed")
                return bool(shown) and shown["kwargs"].get("input") is not None and not has_paused
        return False
