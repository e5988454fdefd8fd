"""Reads OpenAI's replies to async calls that nobody hears, with less work than LangChain does."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

OnText = Callable[[str], Awaitable[None]]


def converted_in_place(chat: Any) -> Callable[..., Awaitable[Any]]:
    """As `chat._agenerate`, which hands each reply to a thread at more cost than converting it."""
    import openai
    from langchain_openai.chat_models import base

    on_bad_request = getattr(base, "_handle_openai_bad_request", None)  # these raise its own errors
    on_error = getattr(base, "_handle_openai_api_error", None)

    async def generate(messages: Any, **options: Any) -> Any:
        request = chat._get_request_payload(messages, **options)
        is_plain = "messages" in request and "response_format" not in request
        if not (is_plain and on_bad_request and on_error) or chat.include_response_headers:
            return await chat._agenerate(messages, **options)
        try:
            return chat._create_chat_result(await chat.async_client.create(**request))
        except openai.APIError as error:
            (on_bad_request if isinstance(error, openai.BadRequestError) else on_error)(error)
            raise

    return generate


class TextRuns:
    """Takes the place of the async client's `chat.completions` for one stream.

    Most of what a stream costs is the objects that the client and LangChain make of every token.
    So this passes text straight on, and hands LangChain each run of it as one event.
    """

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
