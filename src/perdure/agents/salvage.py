"""A new prompt drops the open step. The tool calls that had finished in it keep their results.

A model that was told that such a call has no result would make it again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage

from perdure._drive.run import Run
from perdure._drive.sync import SYNC, drive
from perdure._langchain.messages import REMOVE_ALL_MESSAGES
from perdure._model.constants import CONF


def with_finished_calls(run: Run, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The update of `messages` that puts those results after their calls. It blocks."""
    later = list(takewhile(lambda one: not isinstance(one, AIMessage), reversed(messages)))[::-1]
    earlier = messages[: len(messages) - len(later)]
    if not earlier or not isinstance(asking := earlier[-1], AIMessage):
        return []
    answered = {one.tool_call_id for one in later if isinstance(one, ToolMessage)}
    if not (unanswered := [call["id"] for call in asking.tool_calls if call["id"] not in answered]):
        return []
    recorded = {result.tool_call_id: result for result in _recorded_since(run, asking)}
    found = [recorded[id] for id in unanswered if id in recorded]
    return [RemoveMessage(REMOVE_ALL_MESSAGES), *earlier, *found, *later] if found else []


def _recorded_since(run: Run, asking: AIMessage) -> Iterator[ToolMessage]:
    if run.caller is not None or run.log is None:
        return
    reader = run.log.reader(str(run.config[CONF]["thread_id"]), run.plan)
    saved = drive(reader.load(SYNC, ""))
    while saved and any(one.id == asking.id for one in saved.checkpoint.values.get("messages", ())):
        for record in saved.records.values():
            match record.writes:
                case [*_, (_, [str(), ToolMessage() as result])]:  # as a ToolNode records a call
                    yield result
        parent = saved.checkpoint.parent
        saved = drive(reader.load(SYNC, "", parent)) if parent else None
