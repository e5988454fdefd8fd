"""Passes the text of OpenAI's stream straight on, and hands LangChain each run of it as one event.

Most of what a stream costs is the models that the client and LangChain make of every token.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

OnText = Callable[[str], Awaitable[None]]


class TextRuns:
    """Takes the place of the async client's `chat.completions` for one stream."""

    def __init__(self, completions: Any, on_text: OnText) -> None:
        self.with_raw_response, self._on_text = completions.with_raw_response, on_text
        self.told: list[str] = []  # passed on already, and kept until LangChain has taken it

    async def create(self, **request: Any) -> Any:
        from openai import AsyncStream

        response = await self.with_raw_response.create(**request)
        return self._opened(response.parse(to=AsyncStream[object]))

    @asynccontextmanager
    async def _opened(self, stream: Any) -> AsyncIterator[Any]:
        async with stream, aclosing(self._events(stream)) as events:
            yield events

    async def _events(self, stream: Any) -> AsyncGenerator[Any]:
        from openai.types.chat import ChatCompletionChunk

        async for event in stream:
            if text := _only_text(event):
                self.told.append(text)
                await self._on_text(text)
                continue
            if self.told:
                yield self._joined()
            yield ChatCompletionChunk.construct(**event)
        if self.told:
            yield self._joined()

    def _joined(self) -> dict[str, Any]:
        return {"choices": [{"delta": {"content": "".join(self.told)}}]}


def _only_text(event: Any) -> str | None:
    match event:
        case {"choices": [{"delta": {"content": str(text), **rest}} as choice]}:
            says_more = choice.get("finish_reason") or choice.get("logprobs") or event.get("usage")
            return None if says_more or any(rest.values()) else text
    return None
