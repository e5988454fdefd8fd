"""A chat model for tests and demonstrations, which says what it was told to."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr

from perdure._drive.scope import running_scope
from perdure._langchain.model_call.tokens import estimate
from perdure._langchain.model_call.tool_calls import all_calls, is_invalid
from perdure._model.fingerprints import fingerprint, plain

_lock = threading.Lock()


class ScriptedModel(BaseChatModel):
    """A chat model for tests, which needs no key.

    It gives `replies` in order, word by word when streamed.

    A reply is text, an `AIMessage`, a tool call as `{"name": ..., "args": ...}` or a list of
    those, an exception to raise, or a function from the messages to any of these. A task that
    runs again gets the replies that it got before, and a new process goes on after the last
    reply in the conversation. `calls` keeps what it was asked. Token counts are estimates.
    """

    replies: list[Any]
    model_name: str = "scripted"
    calls: list[list[BaseMessage]] = Field(default_factory=list, exclude=True)

    _next: int = PrivateAttr(0)
    _given: dict[tuple[str, int], int] = PrivateAttr(default_factory=dict)  # by task and call

    def __init__(self, replies: Sequence[Any] = (), **fields: Any) -> None:
        listed = [replies] if isinstance(replies, str) else list(replies)
        super().__init__(**{"replies": listed, **fields})

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        """The script decides which tools are called. A recording shows those that were offered."""
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _generate(self, messages: list[BaseMessage], *_: Any, **options: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(
        self, messages: list[BaseMessage], *_: Any, **options: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages)
        text = reply.content if isinstance(reply.content, str) else None
        *words, last = re.split(r"(?<=\s)(?=\S)", text) if text else [reply.content]
        for word in words:
            yield ChatGenerationChunk(message=AIMessageChunk(content=word, id=reply.id))
        calls: Any = [
            {"name": call["name"], "args": _written(call), "id": call["id"], "index": n}
            for n, call in enumerate(all_calls(reply))
        ]
        rest = reply.model_dump(exclude={"content", "type", "tool_calls", "invalid_tool_calls"})
        chunk = AIMessageChunk(content=last, tool_call_chunks=calls, chunk_position="last", **rest)
        yield ChatGenerationChunk(message=chunk)

    def _reply(self, messages: list[BaseMessage]) -> AIMessage:
        script, scope = fingerprint(plain(self.replies))[:8], running_scope()
        calls = scope and scope.per_attempt(f"script {id(self)}", lambda *_: count())
        call = (scope.id, next(calls)) if scope and calls else None
        position = self._position(messages, script, call)
        if position >= len(self.replies):
            raise IndexError(f"The script has {len(self.replies)} replies, and all are used up.")
        reply = self.replies[position]
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, BaseException):
            self._given.pop(call or ("", 0), None)  # a retry gets the next reply
            raise reply
        message = _message(reply, f"call_{script}_{position}")
        message.response_metadata |= {"model_name": self.model_name, "script": [script, position]}
        read, written = estimate(messages), estimate([message])
        usage: Any = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
        }
        message.usage_metadata = message.usage_metadata or usage
        return message

    def _position(self, messages: list[BaseMessage], script: str, call: Any) -> int:
        marks = (message.response_metadata.get("script") for message in messages)
        after = max((mark[1] + 1 for mark in marks if mark and mark[0] == script), default=0)
        with _lock:
            self.calls.append(list(messages))
            if call in self._given:
                return self._given[call]
            position = max(self._next, after)
            self._next = position + 1
            if call:
                self._given[call] = position
            return position


def _written(call: dict[str, Any]) -> Any:
    return call["args"] if is_invalid(call) else json.dumps(call["args"])


def _message(reply: Any, call_id: str) -> AIMessage:
    if isinstance(reply, AIMessage):
        return reply.model_copy(deep=True)
    if isinstance(reply, str):
        return AIMessage(reply)
    calls = reply if isinstance(reply, list) else [reply]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise TypeError(
            f"A scripted reply is text, an AIMessage or tool calls such as {{'name': 'search', "
            f"'args': {{}}}}, not {reply!r:.100}."
        )
    numbered = [{"args": {}, "id": f"{call_id}_{n}", **call} for n, call in enumerate(calls)]
    return AIMessage("", tool_calls=numbered)
