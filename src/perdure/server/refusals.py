"""Any exception of a request, as the status and the sentence that its caller may be told."""

from __future__ import annotations

from fastapi.exceptions import RequestValidationError

from perdure._model.errors import (
    DamagedRecordError,
    KeyRequiredError,
    QueueFullError,
    StaleRunError,
    StorageError,
    ThreadBusyError,
    ThreadMovedError,
    UnknownCheckpointError,
    UnknownInterruptError,
    UnknownThreadError,
)
from perdure.server import failures
from perdure.server.errors import Refused
from perdure.server.routes.common import faults_of

STATUSES: dict[type[Exception], int] = {
    **dict.fromkeys((ThreadBusyError, StaleRunError, ThreadMovedError, UnknownInterruptError), 409),
    **dict.fromkeys((UnknownCheckpointError, UnknownThreadError), 404),
    KeyRequiredError: 422,
    QueueFullError: 429,
}
_CLOSING = {"Connection": "close"}


def explained(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    if isinstance(error, RequestValidationError):
        return Refused(422, faults_of(error))
    if status := next((n for kind, n in STATUSES.items() if isinstance(error, kind)), None):
        named = f"{type(error).__name__}: " * isinstance(error, UnknownInterruptError)
        return Refused(status, f"{named}{error}", {"Retry-After": "1"} if status == 429 else None)
    where = failures.logged(error, "A request failed")
    if isinstance(error, DamagedRecordError):
        return Refused(409, f"A stored record cannot be read. {where}")
    if isinstance(error, StorageError):
        return Refused(503, f"The database cannot be used. {where}")
    return Refused(500, f"The request failed. {where}", _CLOSING)  # uvicorn closes the connection
