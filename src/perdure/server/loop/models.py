"""One call of the request's model, from and to OpenAI's chat format."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import aclosing
from importlib import import_module
from typing import Any, NamedTuple
from uuid import uuid4

import httpx2
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.messages.utils import count_tokens_approximately

from perdure._model.extras import install_command
from perdure.server.errors import Refused
from perdure.server.loop.keys import arguments_of
from perdure.server.loop.outbound import Outbound, Signing
from perdure.server.loop.shapes import Json, LoopRequest, Tool

_RETRIES = 2  # by the SDK, of 429, 5xx and failures to connect
_ANY_MODEL_WRITES = 4096  # tokens; a provider refuses a cap that is above its model's own
_CUT_SHORT = ("length", "max_tokens", "model_context_window_exceeded")


class Said(NamedTuple):
    message: Json
    input_tokens: int
    output_tokens: int
    cut_short: bool


def model_class(provider: str) -> Any:
    try:
        module = import_module(f"langchain_{provider}")
    except ImportError:
        raise Refused(
            422, f"This server cannot call {provider}. It needs: {install_command(provider)}"
        ) from None
    return module.ChatOpenAI if provider == "openai" else module.ChatAnthropic


class Chat:
    def __init__(self, request: LoopRequest, outbound: Outbound) -> None:
        model, self._streams = request.model, request.stream
        options: Json = {"anthropic_proxy": None}
        if model.provider == "openai":
            options = {"openai_proxy": None, "use_responses_api": False, "http_client": _UNUSED}
        chat = model_class(model.provider)(
            model=model.name,
            base_url=model.url,
            api_key="added-by-the-transport",
            http_async_client=httpx2.AsyncClient(
                transport=Signing(outbound, model.provider, model.api_key), trust_env=False
            ),
            timeout=request.limits.seconds + 1,
            max_retries=_RETRIES,
            stream_usage=True,
            cache=False,
            **options,
        )
        self._model = chat.bind_tools([*map(_declared, request.tools)]) if request.tools else chat

    async def say(
        self, messages: Sequence[Json], tokens_left: int | None, on_text: Callable[[str], None]
    ) -> Said:
        given = [_to_langchain(message) for message in messages]
        capped = tokens_left is not None and tokens_left < _ANY_MODEL_WRITES
        options = {"max_tokens": tokens_left} if capped else {}
        if self._streams:
            reply = await self._streamed(given, options, on_text)
        else:
            reply = await self._model.ainvoke(given, **options)
        used = reply.usage_metadata or {}
        return Said(
            # Part of a call's arguments must never pass for the whole.
            _to_openai(reply, with_calls=_ending(reply) not in _CUT_SHORT),
            used.get("input_tokens") or count_tokens_approximately(given),
            used.get("output_tokens") or count_tokens_approximately([reply]),
            _ending(reply) in _CUT_SHORT,
        )

    async def _streamed(
        self, given: list[BaseMessage], options: Json, on_text: Callable[[str], None]
    ) -> Any:
        chunks = []
        async with aclosing(self._model.astream(given, **options)) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                if text := str(chunk.text):
                    on_text(text)
        if not any(map(_ending, chunks)):
            raise ConnectionError("its stream ended before its reply did")
        return add_ai_message_chunks(*chunks)


# ChatOpenAI always builds a sync client too, and its own would cost a TLS context each time.
_UNUSED = httpx2.Client(transport=httpx2.BaseTransport(), trust_env=False)


def _ending(reply: AIMessage) -> Any:
    about = reply.response_metadata
    return about.get("finish_reason") or about.get("stop_reason")


def _declared(tool: Tool) -> Json:
    parameters = {"type": "object", "properties": {}, **(tool.parameters or {})}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _to_langchain(message: Json) -> BaseMessage:
    role, content = message["role"], message["content"] or ""
    if role == "tool":
        return ToolMessage(content, tool_call_id=message["tool_call_id"])
    if role != "assistant":
        return HumanMessage(content) if role == "user" else SystemMessage(content)
    calls = [
        {"id": call["id"], "name": call["function"]["name"], "args": arguments_of(call) or {}}
        for call in message.get("tool_calls") or ()
    ]
    return AIMessage(content, tool_calls=calls)


def _to_openai(reply: Any, with_calls: bool) -> Json:
    # The chunks are what the model wrote. LangChain's `tool_calls` mend JSON that broke off.
    written = getattr(reply, "tool_call_chunks", None) or [
        *({**call, "args": json.dumps(call["args"])} for call in reply.tool_calls),
        *reply.invalid_tool_calls,
    ]
    calls: dict[str, Json] = {}
    for call in written if with_calls else ():
        id = call["id"] if call["id"] and call["id"] not in calls else f"call_{uuid4().hex}"
        function = {"name": call["name"] or "unnamed", "arguments": call["args"] or "{}"}
        calls[id] = {"id": id, "type": "function", "function": function}
    if not calls:
        return {"role": "assistant", "content": str(reply.text)}
    return {
        "role": "assistant",
        "content": str(reply.text) or None,
        "tool_calls": [*calls.values()],
    }
