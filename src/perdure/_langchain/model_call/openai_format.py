"""OpenAI's chat format, for the usual messages and replies. For any other, these give None.

Each result equals what LangChain would make of the same input.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from msgspec import Struct, convert

from perdure._langchain.model_call.tool_calls import Call, arguments_in

_as_json = json.JSONEncoder(ensure_ascii=False).encode
_EMPTY = AIMessage("", name=None)
_SENT_TOO = frozenset(("name", "tool_calls", "function_call", "audio", "__openai_role__"))

_Ending = Literal["stop", "tool_calls"]
_Tier = Literal["auto", "default", "scale"] | None  # the others have counts of their own


def as_sent(messages: Sequence[Any], system_role: str) -> list[dict[str, Any]] | None:
    """The `messages` of a request, if each is plain text, with or without tool calls."""
    roles: dict[type, str] = {HumanMessage: "user", AIMessage: "assistant", ToolMessage: "tool"}
    roles[SystemMessage] = system_role
    try:
        return [_message_as_sent(message, roles[type(message)]) for message in messages]
    except (KeyError, TypeError, ValueError):
        return None


def _message_as_sent(message: Any, role: str) -> dict[str, Any]:
    text, name = message.content, message.name
    if type(text) is not str or name == "" or not _SENT_TOO.isdisjoint(message.additional_kwargs):
        raise ValueError("The message is more than text.")
    if role == "tool":
        return {"content": text, "role": role, "tool_call_id": message.tool_call_id}
    sent: dict[str, Any] = {"content": text, "role": role, **({"name": name} if name else {})}
    if role == "assistant" and message.invalid_tool_calls:
        raise ValueError("The message has an invalid call.")
    if role == "assistant" and message.tool_calls:
        sent |= {"content": text or None, "tool_calls": [*map(_call_as_sent, message.tool_calls)]}
    return sent


def _call_as_sent(call: Call) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": _as_json(call["args"])}
    return {"type": "function", "id": call["id"], "function": function}


# The usual reply. A field of type None is one that only LangChain knows what to do with.


class _Function(Struct):
    name: str | None = None
    arguments: str = ""


class _ToolCall(Struct):
    function: _Function
    id: str | None = None
    type: Literal["function"] | None = None
    index: int | None = None  # in a stream


class _Said(Struct):
    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    id: None = None
    name: None = None
    audio: None = None
    refusal: None = None
    function_call: None = None


class _Choice(Struct):
    message: _Said
    finish_reason: _Ending
    logprobs: None = None


class _Completion(Struct):
    id: str
    model: str
    choices: tuple[_Choice]
    usage: dict[str, Any]
    system_fingerprint: str | None = None
    service_tier: _Tier = None
    error: None = None


class _Delta(Struct):
    delta: _Said
    finish_reason: _Ending | None = None
    logprobs: None = None


class _Event(Struct):
    choices: list[_Delta]
    model: str | None = None
    usage: dict[str, Any] | None = None
    system_fingerprint: str | None = None
    service_tier: _Tier = None
    type: None = None


class _Details(Struct):
    audio_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


def whole_reply(data: Any, run_id: Any) -> AIMessage | None:
    try:
        completion = convert(data, _Completion)
        (choice,) = completion.choices
        calls, usage = [*map(_call, choice.message.tool_calls or ())], _usage(completion.usage)
    except (ValueError, RecursionError):
        return None
    if choice.message.role is None:
        return None
    about = {
        "token_usage": _with_every_field(completion.usage),
        "model_provider": "openai",
        "model_name": completion.model,
        "system_fingerprint": completion.system_fingerprint,
        "id": completion.id,
        **_given(service_tier=completion.service_tier),
        "finish_reason": choice.finish_reason,
        "logprobs": None,
        "normalized_finish_reason": _normalized(choice.finish_reason, calls),
    }
    reply = _reply(choice.message.content or "", calls, usage, about, f"lc_run--{run_id}-0")
    reply.additional_kwargs["refusal"] = None
    return reply


def streamed_reply(data: list[Any], run_id: Any) -> AIMessage | None:
    try:
        events = convert(data, list[_Event])
        *_, last = speaking = [event for event in events if event.choices]
        deltas = [event.choices[0] for event in speaking]
        (ending,) = (one.finish_reason for one in deltas if one.finish_reason)
        (usage,) = (_usage(event.usage) for event in events if event.usage)
        calls = [*map(_call, _joined([one.delta for one in deltas]))]
    except (ValueError, RecursionError):
        return None
    if deltas[-1].finish_reason is None:
        return None
    about = {
        "model_provider": "openai",
        "finish_reason": ending,
        "normalized_finish_reason": _normalized(ending, calls),
        **_given(
            model_name=last.model or None,
            system_fingerprint=last.system_fingerprint or None,
            service_tier=last.service_tier,
        ),
    }
    text = "".join(one.delta.content or "" for one in deltas)
    return _reply(text, calls, usage, about, f"lc_run--{run_id}")


def _reply(text: str, calls: list[Call], usage: Any, about: dict[str, Any], id: str) -> AIMessage:
    """Its parts have been validated, so it is a copy, which is quicker to make."""
    parts = {"content": text, "tool_calls": calls, "usage_metadata": usage, "id": id}
    others = {"response_metadata": about, "additional_kwargs": {}, "invalid_tool_calls": []}
    return _EMPTY.model_copy(update=parts | others)


def _joined(deltas: list[_Said]) -> list[_ToolCall]:
    """The calls whose pieces these hold."""
    calls: list[_ToolCall] = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls or ()):
        if piece.index == len(calls):
            calls.append(piece)
        elif calls and piece.index == len(calls) - 1 and not (piece.id or piece.function.name):
            calls[-1].function.arguments += piece.function.arguments
        else:
            raise ValueError("The calls do not come one after the other.")
    return calls


def _call(call: _ToolCall) -> Call:
    if not (call.id and call.function.name):
        raise ValueError("A call lacks its id or its name.")
    args = arguments_in(call.function.arguments or "{}")
    return {"name": call.function.name, "args": args, "id": call.id, "type": "tool_call"}


def _normalized(ending: str, calls: list[Call]) -> str:
    return "tool_call" if calls or ending == "tool_calls" else "stop"


def _usage(data: dict[str, Any]) -> Any:
    usage = convert(data, _Usage)
    read = usage.prompt_tokens_details or _Details()
    written = usage.completion_tokens_details or _Details()
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "input_token_details": _given(
            audio=read.audio_tokens,
            cache_read=read.cached_tokens,
            cache_creation=read.cache_write_tokens,
        ),
        "output_token_details": _given(
            audio=written.audio_tokens, reasoning=written.reasoning_tokens
        ),
    }


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _with_every_field(usage: dict[str, Any]) -> dict[str, Any]:
    """As the client's objects have them."""
    own, details = _fields_of_usage()
    return (
        own
        | usage
        | {key: none | usage[key] for key, none in details if usage.get(key) is not None}
    )


@cache
def _fields_of_usage() -> tuple[dict[str, Any], list[tuple[str, dict[str, None]]]]:
    from openai.types import completion_usage as types

    return dict.fromkeys(types.CompletionUsage.model_fields), [
        ("completion_tokens_details", dict.fromkeys(types.CompletionTokensDetails.model_fields)),
        ("prompt_tokens_details", dict.fromkeys(types.PromptTokensDetails.model_fields)),
    ]
