"""LangChain's requests, replies and messages in the terms of the GenAI semantic conventions."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import Generation, LLMResult

from perdure.tracing._recorder import valid

# Where LangChain's name for a provider is not the conventions'.
_PROVIDERS = {
    "amazon_bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google_genai": "gcp.gen_ai",
    "google_vertexai": "gcp.vertex_ai",
    "ibm": "ibm.watsonx.ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_ROLES = {"human": "user", "ai": "assistant"}


def request(metadata: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    provider = metadata.get("ls_provider") or "unknown"
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": metadata.get("ls_model_name"),
        "gen_ai.request.temperature": metadata.get("ls_temperature"),
        "gen_ai.request.max_tokens": metadata.get("ls_max_tokens"),
        "gen_ai.request.stop_sequences": metadata.get("ls_stop"),
        "gen_ai.request.top_p": parameters.get("top_p"),
        "gen_ai.request.seed": parameters.get("seed"),
    }


def response(result: LLMResult) -> dict[str, Any]:
    choices = _choices(result)
    message = getattr(choices[0], "message", None) if choices else None
    about = {**(result.llm_output or {}), **getattr(message, "response_metadata", {})}
    usage, older = getattr(message, "usage_metadata", None) or {}, about.get("token_usage") or {}
    read, written = usage.get("input_token_details") or {}, usage.get("output_token_details") or {}
    return {
        "gen_ai.response.model": about.get("model_name") or about.get("model"),
        "gen_ai.response.id": about.get("id"),
        "gen_ai.response.finish_reasons": list(filter(None, map(_finish_reason, choices))) or None,
        "gen_ai.usage.input_tokens": usage.get("input_tokens", older.get("prompt_tokens")),
        "gen_ai.usage.output_tokens": usage.get("output_tokens", older.get("completion_tokens")),
        "gen_ai.usage.cache_read.input_tokens": read.get("cache_read"),
        "gen_ai.usage.cache_creation.input_tokens": read.get("cache_creation"),
        "gen_ai.usage.reasoning.output_tokens": written.get("reasoning"),
    }


def input_messages(messages: Sequence[BaseMessage]) -> str:
    return as_json([_message(message) for message in messages])


def output_messages(result: LLMResult) -> str:
    shown = []
    for choice in _choices(result):
        message = getattr(choice, "message", None) or AIMessage(choice.text)
        usual = "tool_call" if getattr(message, "tool_calls", None) else "stop"
        shown.append({**_message(message), "finish_reason": _finish_reason(choice) or usual})
    return as_json(shown)


def as_json(value: Any) -> str:
    """Objects appear by their class alone: a `repr` may hold anything."""
    try:
        text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=_class_name)
    except (ValueError, RecursionError):  # it contains itself
        text = json.dumps(_class_name(value))
    return str(valid(text))


def _class_name(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _choices(result: LLMResult) -> list[Generation]:
    return [choice for choices in result.generations for choice in choices]


def _finish_reason(choice: Generation) -> str | None:
    message = getattr(choice, "message", None)
    about = {**(choice.generation_info or {}), **getattr(message, "response_metadata", {})}
    reason = about.get("finish_reason") or about.get("stop_reason")
    return str(reason) if reason else None


def _message(message: BaseMessage) -> dict[str, Any]:
    kind = "ai" if isinstance(message, AIMessage) else getattr(message, "role", message.type)
    return {"role": _ROLES.get(kind, kind), "parts": list(_parts(message))}


def _parts(message: BaseMessage) -> Iterator[dict[str, Any]]:
    if isinstance(message, ToolMessage):
        yield {"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}
        return
    blocks: list[Any] = message.content_blocks
    for block in blocks:
        match kind := block["type"]:
            case "text" | "reasoning":
                yield {"type": kind, "content": block.get(kind, "")}
            case "tool_call":
                call = {"id": block.get("id"), "name": block["name"], "arguments": block["args"]}
                yield {"type": kind, **call}
            case _:
                yield {"type": kind}  # images and files are too large for a span
