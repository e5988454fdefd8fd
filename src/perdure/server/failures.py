"""What a caller is told of an exception. Its text may hold anything, a password included.

The operator is told all. A user is told what is known to be meant for them, and otherwise a fixed
sentence with an id, under which the log has the rest. The id of a run's errors is the run's.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec

from perdure._model.records import Failure
from perdure._threads.failures import for_users
from perdure.server.errors import Refused
from perdure.server.wire import Json

logger = logging.getLogger("perdure.server")


def pointer(id: str) -> str:
    return f"The server's log has the cause under the id {id}."


def _masked(id: str) -> str:
    return f"An internal error occurred. {pointer(id)}"


# Errors of requests


def logged(error: BaseException, what: str) -> str:
    """Log it under a new id. Returns a sentence that points there."""
    logger.error("%s, with error %s.", what, id := str(uuid4()), exc_info=error)
    return pointer(id)


def refusal_of(error: Exception, status: int, what: str, operator: bool) -> Refused:
    """For a request in which the project's code may have raised. `what` names that code."""
    kind, meant = type(error).__name__, for_users(error)
    if meant is not None:
        return Refused(status, f"{kind}: {meant}")
    raised, text = f"{what} raised {kind}", f": {error}" if operator else ""
    return Refused(status, f"{raised}{text.rstrip('.')}. {logged(error, raised)}")


# Errors of runs


class Reader(NamedTuple):
    operator: bool
    has_users: bool = True  # without them nobody will quote an id, so the operator needs none


OPERATOR = Reader(True, False)


class ErrorMask:
    """What one reader is told of the errors of a run or, for a thread, of its last that failed.

    `find` gives that run's id and record. It may block, and is called only if it is needed.
    """

    def __init__(self, reader: Reader, find: Callable[[], tuple[str, Json | None]]) -> None:
        self._reader, self._find = reader, find

    @classmethod
    def of_run(cls, reader: Reader, run_id: str) -> ErrorMask:
        return cls(reader, lambda: (run_id, None))

    @cached_property
    def _run(self) -> tuple[str, Json | None]:
        return self._find()

    def record(self, record: Json | None) -> Json | None:
        """Why the run failed. The worker has logged it."""
        if record is None:
            return None
        id, message = self._run[0], record["message"]
        if not self._reader.operator:
            message = record.get("for_users") or _masked(id)
        told = {"error": record["error"], "message": message}
        return {**told, "id": id} if self._reader.has_users else told

    def text(self, text: str) -> str:
        """An exception's message or repr, of which nothing else is known."""
        if self._reader.operator:
            return text
        id, record = self._run
        _log_once(id, text)
        if record and record.get("for_users") and text.startswith(f"{record['error']}("):
            return f"{record['error']}: {record['for_users']}"
        return _masked(id)

    def summary(self, failure: Failure) -> Json:
        told = {"error": failure.type or "Exception", "message": self.text(failure.summary)}
        return {**told, "id": self._run[0]} if self._reader.has_users else told

    def failure(self, failure: Json | None) -> Json | None:
        """A summary with its traceback."""
        if failure is None or self._reader.operator:
            return failure
        return {"summary": self.text(failure["summary"]), "traceback": ""}

    def event(self, mode: str, data: bytes) -> bytes:
        """Events are stored whole, since the operator and a user may follow the same run."""
        if self._reader.operator or mode not in _ERRORS_IN or b'error"' not in data:
            return data
        event = msgspec.json.decode(data)
        for holder, key in _ERRORS_IN[mode](event):
            match holder.get(key):
                case None:
                    pass
                case {"error": str(kind), "message": text}:
                    holder[key] = {"error": kind, "message": self.text(str(text))}
                case text:
                    holder[key] = self.text(str(text))
        return msgspec.json.encode(event)


@lru_cache(256)  # Studio reads the same error every second
def _log_once(id: str, text: str) -> None:
    logger.warning("Error %s is kept from a user: %s", id, text)


# Where the engine puts errors in each stream mode: pairs of a mapping and its key.

Places = list[tuple[Json, str]]


def _in_tasks(event: Any) -> Places:
    """A task, a checkpoint with its tasks, or either of them in a debug event."""
    if not isinstance(event, dict):
        return []
    tasks = event.get("tasks")
    inner = [event.get("payload"), event.get("state"), *(tasks if isinstance(tasks, list) else ())]
    return [(event, "error"), *(place for one in inner for place in _in_tasks(one))]


def _in_tools(event: Any) -> Places:
    failed = isinstance(event, dict) and event.get("event") == "tool-error"
    return [(event, "message")] if failed else []


def _in_events(event: Json) -> Places:
    return [(event["data"], "error")] if event["event"].endswith("_error") else []


_ERRORS_IN: dict[str, Callable[[Any], Places]] = {
    **dict.fromkeys(("tasks", "checkpoints", "debug"), _in_tasks),
    "tools": _in_tools,
    "events": _in_events,
}
