"""The events of `Agent.stream`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from perdure._drive.driver import Driver
from perdure._drive.scope import running_scope
from perdure._model.constants import CONF

LISTENING = "__perdure_agent_events"  # in `configurable`: put events in the "custom" stream


class EventKind(StrEnum):
    STARTED = "started"
    MODEL_CHUNK = "model_chunk"
    MODEL_RETRY = "model_retry"
    TOOL_CALL = "tool_call"
    TOOL_RESULT = "tool_result"
    PERMISSION_ASK = "permission_ask"
    PERMISSION_DECISION = "permission_decision"
    ARCHITECTURE_EVENT = "architecture_event"
    WORKFLOW_STEP_STARTED = "workflow_step_started"
    WORKFLOW_STEP_COMPLETED = "workflow_step_completed"
    BUDGET_EXCEEDED = "budget_exceeded"
    QUESTION = "question"
    CUSTOM = "custom"
    COMPLETED = "completed"
    ERROR = "error"


@dataclass(frozen=True)
class Event:
    """`agent` names the agent that it comes from, which in a team may be a member."""

    kind: EventKind
    payload: dict[str, Any]
    session_id: str | None = None
    agent: str | None = None


def is_heard() -> bool:
    scope = running_scope()
    return bool(scope and scope.run.audience and scope.run.config[CONF].get(LISTENING))


async def emit(io: Driver, kind: EventKind, **payload: Any) -> None:
    """Send an event, and wait while the reader's buffer is full."""
    scope = running_scope()
    if scope is None or scope.run.audience is None or not is_heard():
        return
    scope.write(Event(kind, payload, scope.run.config[CONF].get("thread_id"), scope.run.name))
    if io.is_async:  # the writer holds back only other threads than the reader's
        for outlet in scope.run.audience.outlets:
            if room := outlet.room():
                await io.wait(room)
