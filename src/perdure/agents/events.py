"""The events of `Agent.stream`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from perdure._drive.scope import running_scope
from perdure._io.driver import Driver
from perdure._model.constants import CONF
from perdure._model.errors import GraphBubbleUp
from perdure.agents.results import RunResult

LISTENING = "__perdure_agent_events"  # in `configurable`: put events in the "custom" stream


class EventKind(StrEnum):
    """What an agent's `Event` reports. Each member equals its text, such as `"model_chunk"`."""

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
    """One thing that happened in an agent's run, with its `kind` and its `payload`.

    `agent` names the agent that it comes from, which in a team may be a member.
    """

    kind: EventKind
    payload: dict[str, Any]
    session_id: str | None = None
    agent: str | None = None


def has_listener() -> bool:
    scope = running_scope()
    return bool(scope and scope.run.fanout and scope.run.config[CONF].get(LISTENING))


async def emit(io: Driver, kind: EventKind, **payload: Any) -> None:
    """Send an event, and wait while the reader's buffer is full."""
    scope = running_scope()
    if scope is None or (fanout := scope.run.fanout) is None or not has_listener():
        return
    event = Event(kind, payload, scope.run.config[CONF].get("thread_id"), scope.run.setup.name)
    if kind is EventKind.MODEL_CHUNK:  # there are many, and they hold nothing that needs a copy
        scope.progress()
        fanout.emit(scope.run.ns, "custom", event, later=False, pause=False)
        fanout.throttle()
    else:
        scope.write(event)
    if io.is_async:  # the writer holds back only other threads than the reader's
        for buffer in fanout.buffers:
            if room := buffer.room():
                await io.wait(room)


def of_chunk(started: Event, chunk: Any) -> Event:
    """A chunk of the "custom" stream is one of our events, or else a tool's own data."""
    return chunk if isinstance(chunk, Event) else _like(started, EventKind.CUSTOM, data=chunk)


def of_error(started: Event, error: Exception) -> Iterator[Event]:
    if not isinstance(error, GraphBubbleUp):
        yield _like(started, EventKind.ERROR, type=type(error).__name__, message=str(error))


def of_result(started: Event, result: RunResult) -> Iterator[Event]:
    """A run's last events. Only now are its questions stored, to be answered."""
    for asked in result.pending:
        value = asked.value
        kind = value.get("kind") if isinstance(value, dict) else None
        if kind == "approval" and value.keys() >= {"agent", "id", "tool", "args"}:
            call = {key: value[key] for key in ("id", "tool", "args")}
            source = replace(started, agent=value["agent"])
            yield _like(source, EventKind.PERMISSION_ASK, call=call, interrupt_id=asked.id)
        else:
            named = EventKind.BUDGET_EXCEEDED if kind == "budget" else EventKind.QUESTION
            yield _like(started, named, value=value, interrupt_id=asked.id)
    yield _like(started, EventKind.COMPLETED, result=result)


def _like(base: Event, kind: EventKind, **payload: Any) -> Event:
    return replace(base, kind=kind, payload=payload)
