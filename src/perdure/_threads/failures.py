"""Why a queued run failed, as it keeps that: with the part that a user may be told."""

from __future__ import annotations

import traceback
from typing import Any

from perdure._model import errors
from perdure._model.records import Failure
from perdure._storage.rows import Json
from perdure._threads.data import to_data

# These say what was wrong with a request, or which limit it met, and quote no other exception.
_FOR_USERS = (
    errors.ContextWithheldError,
    *(errors.EmptyInputError, errors.UnknownCheckpointError, errors.UnknownInterruptError),
    *(errors.GraphRecursionError, errors.NodeTimeoutError, errors.ThreadMovedError),
    *(errors.CrashesWorkersError, errors.RunTimeoutError),
)
# So does whatever these modules raise, which check answers, edits and requests to the store.
_CHECKERS = {
    *("perdure._core.answers", "perdure._core.edits", "perdure._drive.updates"),
    *(f"perdure._storage.stores.{name}" for name in ("base", "filters", "store")),
}
# With these, the project's own code addresses its caller.
_HTTP_EXCEPTIONS = {"langgraph_sdk.auth.exceptions", "starlette.exceptions"}


def is_http_exception(error: BaseException) -> bool:
    """By name, since a worker need not have either package."""
    return any(
        kind.__name__ == "HTTPException" and kind.__module__ in _HTTP_EXCEPTIONS
        for kind in type(error).__mro__
    )


def for_users(error: Any) -> str | None:
    """What the error has to say to a user, if anything."""
    if is_http_exception(error):
        return str(error.detail)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    checked = frames and frames[-1].f_globals.get("__name__") in _CHECKERS
    refuses = isinstance(error, errors.InvalidUpdateError | PermissionError | ValueError)
    known = type(error) in _FOR_USERS or errors.is_invalid_resume(error) or (checked and refuses)
    return str(error) if known else None


def record_of(error: BaseException, by_operator: bool) -> Json:
    """`by_operator` says who began the run, and so chose its webhook."""
    told = {"message": to_data(str(error)), "for_users": to_data(for_users(error))}
    refusal = isinstance(error, errors.UnknownInterruptError) or errors.is_invalid_resume(error)
    return {"error": type(error).__name__, **told, "refusal": refusal, "by_operator": by_operator}


def record_of_stored(failure: Failure, by_operator: bool) -> Json:
    kind = failure.type or "Exception"
    message = failure.summary if failure.message is None else failure.message
    return {"error": kind, "message": to_data(message), "by_operator": by_operator}
