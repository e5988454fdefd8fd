"""Checks what tools return, and joins the results of a batch into the node's update."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import (
    BaseMessage,
    RemoveMessage,
    ToolCall,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.tools.base import TOOL_MESSAGE_BLOCK_TYPES

from perdure._core.handoffs import joined
from perdure._langchain.messages import REMOVE_ALL_MESSAGES
from perdure._langchain.tools.requests import Result
from perdure._model.constants import MISSING
from perdure._model.control import Command, Send, overwritten
from perdure._model.foreign import native


def msg_content_output(output: Any) -> Any:
    """`output` as the content of a message: text and content blocks stay, the rest is JSON."""
    if isinstance(output, str) or (isinstance(output, list) and all(map(_is_block, output))):
        return output
    try:
        return json.dumps(output, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(output)


def _is_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in TOOL_MESSAGE_BLOCK_TYPES


@dataclass(frozen=True)
class Shape:
    """Where a state keeps its messages: under `key` or, if it is `bare`, as a whole."""

    key: str
    bare: bool

    def checked(self, returned: Any, call: ToolCall) -> Any:
        """What a tool returned, fit to be written. Each call must get exactly one reply."""
        returned = native(returned)
        parts = returned if isinstance(returned, list) else [returned]
        for part in parts:
            if not isinstance(part, ToolMessage | Command):
                raise TypeError(
                    f"Tool {call['name']} returned unexpected type: {type(part)}. "
                    "Expected a ToolMessage, a Command or a list of those."
                )
        parts = [self._tidied(part, call) for part in parts]
        messages = [message for part in parts for message in self._messages(part)]
        replies = sum(_is_reply(message, call["id"]) for message in messages)
        if isinstance(returned, list):
            if replies != 1:
                raise ValueError(
                    f"Tool {call['name']} returned a list with {replies} messages bound to "
                    f"tool_call_id {call['id']!r}; expected exactly one terminating ToolMessage."
                )
            return parts
        if not replies and _owes_reply(returned, messages):
            raise ValueError(
                f"Expected to have a matching ToolMessage in Command.update for tool "
                f"{call['name']!r}, got: {messages}. Models refuse a call without a reply, so "
                "add ToolMessage(text, tool_call_id=runtime.tool_call_id) to the update's messages."
            )
        return parts[0]

    def _tidied(self, part: Result, call: ToolCall) -> Any:
        if isinstance(part, ToolMessage):
            part.content = msg_content_output(part.content)
            return part
        if isinstance(part.update, list if not self.bare else dict):
            given, needed = (
                ("a dict", f"dict with {self.key!r} key")
                if self.bare
                else ("a list of messages", "list of messages")
            )
            raise ValueError(
                f"Tools can provide {given} in Command.update only when using {needed} as "
                f"ToolNode input, but tool {call['name']!r} gave {part.update!r:.200}."
            )
        return self._with_replies(part, call["id"], name=call["name"])

    def _written(self, command: Command[Any]) -> Any:
        if isinstance(command.update, dict):
            return command.update.get(self.key)
        return command.update if isinstance(command.update, list) else None

    def _messages(self, part: Result) -> list[BaseMessage]:
        written = self._written(part) if isinstance(part, Command) else part
        if (imposed := overwritten(written)) is not MISSING:
            written = imposed
        if written is None:
            return []
        return convert_to_messages(written if isinstance(written, list) else [written])

    def _with_replies(self, part: Any, call_id: str | None, **fields: Any) -> Any:
        """A copy of `part` whose replies to the call have these fields."""

        def changed(item: Any) -> Any:
            return item.model_copy(update=fields) if _is_reply(item, call_id) else item

        if not isinstance(part, Command):
            return changed(part)
        if (written := self._written(part)) is None:
            return part
        written = [*map(changed, written)] if isinstance(written, list) else changed(written)
        update = {**part.update, self.key: written} if isinstance(part.update, dict) else written
        return with_update(part, update)

    def readdressed(self, parts: list[Any], old_id: str | None, new_id: str | None) -> list[Any]:
        if old_id == new_id:
            return parts
        return [self._with_replies(part, old_id, tool_call_id=new_id) for part in parts]

    def combined(self, parts: Sequence[Any]) -> Any:
        if not any(isinstance(part, Command) for part in parts):
            return self._update(list(parts))
        leaving = [part for part in parts if _is_for_parent(part)]
        if leaving and all(map(_only_sends, leaving)):  # LangGraph returns these as one
            parts = [*(part for part in parts if not _is_for_parent(part)), joined(leaving)]
        return [part if isinstance(part, Command) else self._update([part]) for part in parts]

    def _update(self, messages: list[Any]) -> Any:
        return messages if self.bare else {self.key: messages}


def without_keys(part: Any, keys: Container[str]) -> Any:
    if not (isinstance(part, Command) and isinstance(part.update, dict)):
        return part
    return with_update(part, {k: v for k, v in part.update.items() if k not in keys})


def with_update(command: Command[Any], update: Any) -> Command[Any]:
    resume = MISSING if command.resume is None else command.resume  # None would be an answer
    return replace(command, resume=resume, update=update)


def _is_reply(message: Any, call_id: str | None) -> bool:
    return isinstance(message, ToolMessage) and message.tool_call_id == call_id


def _owes_reply(returned: Any, messages: list[BaseMessage]) -> bool:
    return (
        isinstance(returned, Command)
        and returned.graph is None
        and isinstance(returned.update, dict | list)
        and messages != [RemoveMessage(id=REMOVE_ALL_MESSAGES)]
    )


def _is_for_parent(part: Any) -> bool:
    return isinstance(part, Command) and part.graph == Command.PARENT


def _only_sends(command: Command[Any]) -> bool:
    return isinstance(command.goto, list) and all(isinstance(to, Send) for to in command.goto)
