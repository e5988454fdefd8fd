"""What a guest is told. A guest answers a question on another user's thread."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from perdure._core import access, answers
from perdure._model.constants import INTERRUPT
from perdure._model.control import Interrupt
from perdure._model.errors import (
    GraphDrained,
    StaleRunError,
    StorageError,
    ThreadBusyError,
    UnknownInterruptError,
    WithheldError,
    is_invalid_resume,
)
from perdure._model.ports import IO, Reader
from perdure._model.records import Question, Saved, TaskRecord

if TYPE_CHECKING:
    from perdure._drive.run import Run
    from perdure._drive.stream_buffers import Chunk

_REMEMBERED = 200  # checkpoints in which a late answer's question is looked for
_WITHOUT_STATE = (GraphDrained, StaleRunError, StorageError, ThreadBusyError)


def not_theirs(thread_id: str, user: str | None, owner: str | None) -> PermissionError:
    if owner is None:
        return PermissionError(
            f"Thread {thread_id!r} was begun without a user_id, so it is the operator's, and "
            f"{user!r} may only answer an interrupt that names them in `allowed`. Nothing was "
            "changed. Leave user_id out, or give the thread to its user with Threads.assign."
        )
    return PermissionError(
        f"Thread {thread_id!r} belongs to another user than {user!r}, who may only answer an "
        "interrupt that names them in `allowed` and has not expired. Nothing was changed."
    )


def pending_in(saved: Saved | None) -> list[Question]:
    return [q for record in (saved.records.values() if saved else ()) for q in record.pending()]


async def refusal(
    io: IO, reader: Reader, thread_id: str, user: Any, owner: str | None, resume: Any
) -> Exception:
    """The error for an answer that none of the guest's open questions takes."""
    for entry in await reader.page(io, "", None, _REMEMBERED):
        for record in entry.read().records.values():
            if late := _too_late(record, thread_id, user, resume):
                return late
    return not_theirs(thread_id, user, owner)


def _too_late(record: TaskRecord, thread_id: str, user: str, resume: Any) -> Exception | None:
    named = {q.interrupt.id: user in (q.allowed or ()) for q in record.questions}
    by_id = answers.is_map(resume, ())
    for receipt in reversed(record.receipts):
        # A task keeps only its latest questions. Whoever has an earlier one's id was shown it.
        if named.get(id := receipt.interrupt_id, by_id) and (not by_id or id in resume):
            expired = receipt.source in ("default", "timeout")
            return UnknownInterruptError(
                f"Interrupt {id} of thread {thread_id!r} has "
                f"{'expired' if expired else 'its answer already'}, so this answer was not taken.",
                reason="expired" if expired else "not_pending",
                interrupt_ids=[id],
            )
    return None


def questions(run: Run, asked: Iterable[Interrupt[Any]]) -> tuple[Interrupt[Any], ...]:
    """Those of `asked` that name the guest."""
    pending = (q for task in run.step.tasks if task.record for q in task.record.pending())
    theirs = {
        q.interrupt.id
        for q in pending
        if access.may_answer(q, run.options.caller_id, is_guest=True)
    }
    return tuple(one for one in asked if one.id in theirs)


def chunk(run: Run, whole: Chunk) -> Chunk | None:
    """Of a stream, a guest gets the questions that name them."""
    ns, mode, payload = whole
    is_pause = not ns and mode in ("values", "updates") and isinstance(payload, dict)
    if is_pause and (theirs := questions(run, payload.get(INTERRUPT, ()))):
        return ns, mode, {INTERRUPT: theirs}
    return None


def withheld(run: Run, error: BaseException) -> WithheldError | None:
    """What to raise in place of an error that may tell of the thread. The log gets that one."""
    assert run.journal is not None
    thread_id, taken = run.journal.thread_id, run.journal.claimed
    refused = not taken and isinstance(error, PermissionError | UnknownInterruptError)
    is_theirs = refused or is_invalid_resume(error) or type(error) in _WITHOUT_STATE
    if is_theirs or not isinstance(error, Exception):
        return None
    import logging  # which is slow to import

    logging.getLogger("perdure").error("The run of thread %r failed.", thread_id, exc_info=error)
    return WithheldError(
        f"The answer was {'taken, and then' if taken else 'not taken, since'} the run of thread "
        f"{thread_id!r} failed. The thread is another user's, so the reason is in the log."
    )
