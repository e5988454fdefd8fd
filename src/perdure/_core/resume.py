"""How a call without new input goes on from a stored step: its answers, and whether it forks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure._core import answers, results, state
from perdure._model.control import Command
from perdure._model.errors import StorageError, UnknownInterruptError
from perdure._model.records import PATCH, Answer, Failure, Saved, Status, TaskRecord
from perdure._plan.plan import Plan

ANY_QUESTION = ""  # the address of an answer that came before its question

_OUTAGES = 20


class Sender(NamedTuple):
    """Who brings an answer, to which thread, and when."""

    thread_id: str
    user_id: str | None
    is_guest: bool
    at: float


class Accepted(NamedTuple):
    records: dict[str, TaskRecord]  # those that have gained answers, by task key
    offers: dict[str, Any]  # the answers by address, for questions that are asked under new ids
    is_new: bool = True  # False if it repeats an earlier answer, so its Command must not apply


def forks(saved: Saved, answering: bool, rewound: bool, starts: object | None) -> bool:
    """Whether the step starts afresh on a new branch.

    `starts` is None unless the call names a checkpoint, and is empty unless that is a subgraph's.
    `rewound` says that the checkpoint is not the newest.
    """
    if rewound or starts is None or answering:
        return rewound
    # A checkpoint that an edit or a fork has just made is already a branch of its own.
    begun = any(record.id_checkpoint is None for record in saved.records.values())
    return begun or bool(starts) or saved.checkpoint.source not in ("update", "fork")


def accept(
    tasks: Sequence[tuple[str, TaskRecord | None]],
    resume: Any,
    sender: Sender,
    status: Status,
    forking: bool,
) -> Accepted:
    """Match `resume` to the questions of a step's tasks. Raises if it must be refused."""
    asking = [(key, record) for key, record in tasks if record is not None]
    pending = [q for _, one in asking for q in (one.questions if forking else one.pending())]
    if sender.is_guest:
        pending = answers.open_to_guest(pending, sender.user_id, resume)
    if forking:  # its tasks start afresh, so its questions have no deadlines yet
        pending = [question._replace(until=None) for question in pending]
    given = answers.match(resume, pending, sender.thread_id)
    chosen = {q.interrupt.id: q for q in pending if q.interrupt.id in given}
    for question in chosen.values():
        answers.check_answerable(question, sender.user_id, sender.at, sender.thread_id)
    offers = {question.address: given[id] for id, question in chosen.items()}
    if forking:
        return Accepted({}, offers if answers.is_map(resume, pending) else {ANY_QUESTION: resume})
    if given:
        return Accepted(_with_answers(asking, given, sender), offers)
    # Nothing is pending. Only at a breakpoint or after an edit can a question be expected.
    answered = any(answers.given_by_caller(record) and not record.done for _, record in asking)
    if status == "paused" and (
        not answered or any(record.breakpoints_shown for _, record in asking)
    ):
        return Accepted({}, {ANY_QUESTION: resume})
    return Accepted({}, {}, is_new=not answered and bool(tasks))


def bind(
    tasks: Sequence[tuple[str, TaskRecord | None]],
    resume: Any,
    sender: Sender,
    status: Status,
    taken: Collection[str],
    follows_input: bool,
) -> list[str] | None:
    """The ids of the questions that a queued answer is for. Raises if it must be refused.

    Earlier runs in the queue have `taken` some. The list is empty for an answer that the step is
    yet to ask for, as at a breakpoint. None is for one that `follows_input` which has yet to pause.
    """
    pending = [question for _, record in tasks if record for question in record.pending()]
    by_id = answers.is_map(resume, pending)
    if by_id and (late := sorted(resume.keys() & set(taken))):
        raise answered_already(sender.thread_id, late)
    open = [question for question in pending if question.interrupt.id not in taken]
    if not by_id and not any(question.kind == "answer" for question in open):
        if follows_input:
            return None
        if taken or status != "paused":
            raise answered_already(sender.thread_id, [])
    left = [
        (
            key,
            record
            and replace(
                record, questions=[q for q in record.questions if q.interrupt.id not in taken]
            ),
        )
        for key, record in tasks
    ]
    accepted = accept(left, resume, sender, status, forking=False)
    if not accepted.offers:
        raise answered_already(sender.thread_id, [])
    return [question.interrupt.id for question in open if question.address in accepted.offers]


def answered_already(thread_id: str, ids: list[str]) -> UnknownInterruptError:
    what = (
        f"Interrupt {', '.join(ids)} has its answer already" if ids else "It has no open question"
    )
    return UnknownInterruptError(
        f"Thread {thread_id!r} did not take this answer, and nothing was changed. {what}. Read the "
        "thread to see where it stands; after a failure, go on with it without an answer.",
        reason="not_pending",
        interrupt_ids=ids,
    )


def goes_on_after(status: Status, failure: Failure | None, attempt: int) -> bool:
    """Whether a queued run has work left, given how its earlier attempt left the thread."""
    if status == "error":  # an outage is no fault of the run's, until it keeps recurring
        return failure is not None and failure.type == StorageError.__name__ and attempt <= _OUTAGES
    return status in ("crashed", "stopped")


def _with_answers(
    asking: Sequence[tuple[str, TaskRecord]], given: dict[str, Any], sender: Sender
) -> dict[str, TaskRecord]:
    changed = {}
    for key, record in asking:
        receipts = [
            (q, Answer(id, q.interrupt.value, given[id], sender.user_id, sender.at, "resume"))
            for q in record.pending()
            if (id := q.interrupt.id) in given
        ]
        if receipts:
            changed[key] = answers.accept(record, receipts)
    return changed


def is_at_breakpoint(saved: Saved) -> bool:
    """Whether the step stands at a breakpoint that no call has gone on from."""
    return saved.checkpoint.breakpoint and not saved.records


def patched(plan: Plan, old: TaskRecord | None, command: Command[Any] | None) -> TaskRecord | None:
    """The step's record of input Commands, with this one's update and goto added."""
    if command is None or (command.update is None and not command.goto):
        return None
    old = old or TaskRecord(PATCH)
    writes = results.command_writes(plan, results.INPUT_COMMAND, command)
    goto = results.targets(plan, results.INPUT_COMMAND.name, command.goto)
    writes = state.stamp(plan, writes, convert=True)
    return TaskRecord(PATCH, True, [*old.writes, *writes], [*old.goto, *goto])
