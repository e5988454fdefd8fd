"""Says why the engine refused a call, in terms of sessions and of what an agent's caller can do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from perdure._drive.run import Run
from perdure._model.constants import ANONYMOUS, CONF
from perdure._model.errors import ThreadBusyError, UnknownInterruptError


@contextmanager
def reworded(run: Run) -> Iterator[None]:
    """Once the run has begun, such an error comes from the user's code, and stays as it is."""
    try:
        yield
    except (PermissionError, ThreadBusyError, UnknownInterruptError) as error:
        began = run.caller is not None or (run.journal is not None and run.journal.claimed)
        if not began and (text := _reason(run, error)):
            error.args = (text,)
        raise


def not_theirs(session_id: str, caller_id: str | None) -> str:
    given = "no user_id" if caller_id == ANONYMOUS else f"user_id={caller_id!r}"
    return (
        f"Session {session_id!r} belongs to another user, and this call has {given}. "
        "Pass its owner's user_id, or use another session_id. Threads.assign gives an owner to a "
        "session that was begun without one."
    )


def _reason(run: Run, error: Exception) -> str | None:
    session_id = run.config[CONF]["thread_id"]
    if isinstance(error, ThreadBusyError):
        return (
            f"Session {session_id!r} is busy with another run, so this call changed nothing. "
            "Try again when that run has ended, or use another session_id."
        )
    if isinstance(error, UnknownInterruptError):
        return f"Session {session_id!r} did not take this answer. {_misfit(error)}"
    return not_theirs(session_id, run.options.caller_id) if run.is_guest else None


def _misfit(error: UnknownInterruptError) -> str:
    named, pending = ", ".join(error.interrupt_ids), ", ".join(error.pending_ids)
    if error.reason == "ambiguous":
        return (
            f"It has several questions: {pending}. Answer them by id, as in "
            "answer={question.id: True for question in result.pending}."
        )
    if error.reason == "expired":
        return f"Question {named} has expired. A worker, or the owner's resume(), goes on."
    if named:
        return f"Question {named} is unknown or has its answer. pending() lists the open ones."
    return (
        "It waits for a time, a signal or a larger budget, and pending() says which. Go on with "
        "resume() without an answer: when it is due, after signal(), or with budget=."
    )
