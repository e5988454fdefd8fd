"""Finds the turn of a conversation that a message belongs to, so that it can be run anew."""

from __future__ import annotations

from typing import Any

from perdure._threads.inspection import Data
from perdure.server.errors import Refused
from perdure.server.studio import steps
from perdure.server.studio.editing import CONVERSATION, as_given
from perdure.server.studio.step_summaries import StepSummary
from perdure.server.studio.timeline import OPEN, Timeline

_AGENTS_MODEL = "model"  # the effect in which an agent asks its model, which is meant to run again


def turn_of(timeline: Timeline, step: str | None, index: int, message_id: str) -> Data:
    """Its input with that input's checkpoint, and the tools and effects that have run since.

    The message is known by its id or, if it has none, by its index.
    """
    name = timeline.resolve(step)
    line = timeline.summaries(timeline.ancestry(name.removesuffix(OPEN)))
    for id in (id for id, summary in reversed(line.items()) if summary.source == "input"):
        checkpoint = steps.load(timeline, id).checkpoint
        before = checkpoint.values.get(CONVERSATION) or []
        if message_id not in map(_id_of, before) if message_id else len(before) <= index:
            since = {later: summary for later, summary in line.items() if later >= id}
            given, calls = checkpoint.frontier.input, _calls_on(timeline, since, name)
            return {"checkpoint_id": id, "input": as_given(given), "calls": calls}
    raise Refused(409, "The input of that turn is not stored. Fork from a step instead.")


def _calls_on(timeline: Timeline, line: dict[str, StepSummary], step: str) -> list[str]:
    nested = (
        summary
        for ns in filter(None, timeline.namespaces)
        for summary in timeline.within(ns, min(line)).values()
        if summary.callers.get("") in line
    )
    names = (name for one in (*timeline.steps_on(line, step), *nested) for name in one.children)
    return [name for name in dict.fromkeys(names) if name != _AGENTS_MODEL]


def _id_of(message: Any) -> Any:
    return message.get("id") if isinstance(message, dict) else None
