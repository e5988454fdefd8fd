"""One call of the request's model, from and to OpenAI's chat format."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import httpx2
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from perdure._api.threads import async_driver
from perdure._langchain.model_call import endings, tokens, tool_calls
from perdure._langchain.model_call.call import Request
from perdure._langchain.model_call.requests import tool_name
from perdure._model.extras import install_command
from perdure._model.records import ModelCall
from perdure.server.errors import Refused
from perdure.server.loop.keys import arguments_of
from perdure.server.loop.outbound import Outbound, Signing
from perdure.server.loop.shapes import THINKING_FIELDS, Json, LoopRequest, Tool

_RETRIES = 2
_ANY_MODEL_WRITES = 4096  # tokens; a provider refuses a cap that is above its model's own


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
        self._thinks = model.provider == "anthropic"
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
            cache=False,
            **options,
        )
        self._model = chat.bind_tools([*map(_declared, request.tools)]) if request.tools else chat

    async def say(
        self, messages: Sequence[Json], tokens_left: int | None, on_text: Callable[[str], None]
    ) -> tuple[AIMessage, ModelCall]:
        async def hear(text: str) -> None:
            on_text(text)

        given = [_to_langchain(message, self._thinks) for message in messages]
        capped = tokens_left is not None and tokens_left < _ANY_MODEL_WRITES
        model = self._model.bind(max_tokens=tokens_left) if capped else self._model
        heard = hear if self._streams else None
        request = Request(async_driver(), model, retries=_RETRIES, on_text=heard)
        reply = await request.reply(given)
        reported = tokens.reported("", reply, reply.response_metadata)
        return reply, tokens.with_estimates(reported, "", given, reply)


# ChatOpenAI always builds a sync client too, and its own would cost a TLS context each time.
_UNUSED = httpx2.Client(transport=httpx2.BaseTransport(), trust_env=False)


def _declared(tool: Tool) -> Json:
    parameters = {"type": "object", "properties": {}, **(tool.parameters or {})}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _to_langchain(message: Json, with_thinking: bool) -> BaseMessage:
    role, content = message["role"], message["content"] or ""
    if role == "tool":
        return ToolMessage(content, tool_call_id=message["tool_call_id"])
    if role != "assistant":
        return HumanMessage(content) if role == "user" else SystemMessage(content)
    calls = [
        {"id": c["id"], "name": tool_name(c["function"]["name"]), "args": arguments_of(c) or {}}
        for c in message.get("tool_calls") or ()
    ]
    if with_thinking and (thinking := message.get("thinking_blocks")):
        said = [{"type": "text", "text": content}] if isinstance(content, str) else content
        content = [*thinking, *said]
    return AIMessage(content, tool_calls=calls)


def to_openai(reply: AIMessage) -> Json:
    """An invalid call keeps its arguments as they were written."""
    message: Json = {"role": "assistant", "content": endings.text_of(reply)}
    if not (calls := tool_calls.all_calls(reply)):
        return message
    message |= {"content": message["content"] or None, "tool_calls": [*map(_call, calls)]}
    # Anthropic refuses the results of calls whose thinking does not come back with them.
    thinking = [
        {key: block[key] for key in THINKING_FIELDS if key in block}
        for block in reply.content
        if isinstance(block, dict) and block.get("type") in ("thinking", "redacted_thinking")
    ]
    return message | ({"thinking_blocks": thinking} if thinking else {})


def _call(call: Json) -> Json:
    written = call["args"] if tool_calls.is_invalid(call) else json.dumps(call["args"])
    function = {"name": call["name"] or "unnamed", "arguments": written or "null"}
    return {"id": call["id"], "type": "function", "function": function}
