"""One call of a chat model: recorded, streamed, retried and priced."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import aclosing, closing, suppress
from functools import cached_property, partial
from itertools import count
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks

from perdure._api.effects import effect
from perdure._drive.driver import Driver
from perdure._drive.scope import current_scope
from perdure._drive.sync import drive
from perdure._langchain import pair
from perdure._langchain.usage import _call
from perdure._plan.actions import is_runnable
from perdure.agents import providers
from perdure.agents.events import EventKind, emit, is_heard
from perdure.agents.loops import Logic
from perdure.agents.spending import prices_in, usage_of
from perdure.agents.state import charge

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0  # seconds
_BROKEN = ("Connection", "Timeout", "TransportError", "Overloaded")  # in the names of errors
_ENDINGS = ("finish_reason", "stop_reason", "status", "stopReason", "done_reason")
_CUT_SHORT = ("length", "max_tokens", "incomplete")


class Model:
    """A name is looked up on first use, so that drawing or checking an agent needs no key."""

    def __init__(self, given: Any, retries: int) -> None:
        if isinstance(given, str):
            providers.split(given)
        elif not is_runnable(given):
            raise TypeError(
                "model must be a name such as 'gpt-4.1-mini' or a LangChain chat model, "
                f"not {given!r:.100}."
            )
        self.given, self.retries = given, retries

    @cached_property
    def chat(self) -> Any:
        return providers.load(self.given) if isinstance(self.given, str) else self.given

    @property
    def window(self) -> int | None:
        """How many tokens it can read, if that is known."""
        return (getattr(self.chat, "profile", None) or {}).get("max_input_tokens")

    def with_tools(self, tools: Sequence[Any]) -> Any:
        try:
            return self.chat.bind_tools(tools)
        except (AttributeError, NotImplementedError) as error:
            raise TypeError(
                f"The model, a {type(self.chat).__name__}, cannot call tools. Use a chat model "
                "that has bind_tools(), or give the agent no tools."
            ) from error

    async def reply(
        self, io: Driver, runnable: Any, messages: Sequence[BaseMessage], aloud: bool = True
    ) -> AIMessage:
        """`runnable` is `chat`, perhaps with tools or a format bound."""
        ask = partial(self._ask, runnable, messages, aloud and is_heard())
        reply: AIMessage = await recorded(io, "model", ask)
        charge(self._usage(reply))
        return reply

    async def _ask(
        self, runnable: Any, messages: Sequence[BaseMessage], aloud: bool, io: Driver
    ) -> AIMessage:
        for failures in count():
            try:
                if aloud:
                    reply = await _streamed(io, runnable, messages)
                else:
                    reply = await pair.run(io, runnable, messages, None)
                break
            except Exception as error:
                if failures >= self.retries or not _is_passing(error):
                    raise
                await emit(io, EventKind.MODEL_RETRY, type=type(error).__name__, message=str(error))
                await io.sleep(_wait(error, failures))
        return AIMessage(reply) if isinstance(reply, str) else _with_call_ids(reply)

    def _usage(self, reply: AIMessage) -> dict[str, Any]:
        used: Any = reply.usage_metadata
        if not used:
            return {"model_calls": 1, "unpriced_calls": 1}
        about, budget = reply.response_metadata, current_scope("An agent").run.budget
        asked_for = getattr(self.chat, "model_name", None) or getattr(self.chat, "model", None)
        name = str(about.get("model_name") or about.get("model") or asked_for)
        priced = str(asked_for) if asked_for in prices_in(budget) else name
        return usage_of(_call(priced, used), budget)


async def recorded(io: Driver, name: str, logic: Logic[Any]) -> Any:
    """Run `logic` as an effect that is known by its position alone.

    So a prompt that was reworded while a run waited does not invalidate the run's records.
    """
    position = next(current_scope("An agent").book(f"{name} position", lambda *_: count()))

    async def awaited(position: int) -> Any:
        return await logic(io)

    if io.is_async:
        return await effect(awaited, name=name)(position)
    return effect(lambda position: drive(logic(io)), name=name)(position)


async def _streamed(io: Driver, runnable: Any, messages: Sequence[BaseMessage]) -> Any:
    chunks: list[Any] = []

    async def take(chunk: Any) -> None:
        chunks.append(AIMessageChunk(content=chunk) if isinstance(chunk, str) else chunk)
        if text := str(chunks[-1].text):
            await emit(io, EventKind.MODEL_CHUNK, chunk={"kind": "text", "text": text})

    if io.is_async:
        async with aclosing(runnable.astream(messages)) as stream:
            async for chunk in stream:
                await take(chunk)
    else:
        with closing(runnable.stream(messages)) as stream:
            for chunk in stream:
                await take(chunk)
    if not isinstance(chunks[0], AIMessageChunk):  # a model that cannot stream
        return chunks[0]
    reply = message_chunk_to_message(add_ai_message_chunks(*chunks))
    about = reply.response_metadata
    if about.get("model_provider") in ("openai", "anthropic") and not any(map(about.get, _ENDINGS)):
        raise ConnectionError("The model's stream ended before its reply did.")
    return reply


def _with_call_ids(reply: AIMessage) -> AIMessage:
    """Some local servers give calls no id, or all the same one. A result finds its call by it."""
    calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls]
    if len({call["id"] for call in calls if call["id"]}) == len(calls):
        return reply
    reply = reply.model_copy(deep=True)
    for call in (*reply.tool_calls, *reply.invalid_tool_calls):
        call["id"] = f"call_{uuid4().hex[:24]}"
    return reply


def was_cut_short(reply: AIMessage) -> bool:
    """Whether the model reached its limit of output tokens."""
    about = reply.response_metadata
    return any(str(about.get(key)).lower() in _CUT_SHORT for key in _ENDINGS)


def _is_passing(error: Exception) -> bool:
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and status >= 400:
        return status in (408, 409, 429) or status >= 500
    # An error that comes inside a stream has the status of the stream.
    return status == 200 or any(w in kind.__name__ for kind in type(error).__mro__ for w in _BROKEN)


def _wait(error: Exception, failures: int) -> float:
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    with suppress(ValueError):
        if (asked := float(headers.get("retry-after", ""))) >= 0:
            return min(asked, _LONGEST_WAIT)
    return min(_FIRST_WAIT * 2.0 ** min(failures, 10), _LONGEST_WAIT)
