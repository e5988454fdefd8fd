"""How a reply ended. Only the endings that are listed as good make it whole."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from langchain_core.messages import BaseMessage

COMPLETED, PAUSED = "completed", "paused"
MAX_TOKENS, CONTEXT_WINDOW = "max_tokens", "context_window"
INVALID_REPLY, INCOMPLETE = "invalid_reply", "incomplete"

BROKE_OFF = "stream_broke_off"  # in `response_metadata`

# What each ending of a reply that is not whole means. These are values of `stop_reason`.
CAUSES = {
    MAX_TOKENS: "was cut off at the limit of output tokens",
    CONTEXT_WINDOW: "was cut off because the context window is full",
    "refusal": "was a refusal",
    "content_filter": "was stopped by the provider's content filter",
    INVALID_REPLY: "was malformed",
    INCOMPLETE: "did not end normally",
}

# The words of OpenAI, Anthropic, Gemini, Bedrock, Ollama, and servers that imitate them.
_WORDS = {
    COMPLETED: "stop tool_calls tool_call function_call completed complete end_turn stop_sequence "
    "tool_use eos eos_token finish",
    PAUSED: "pause_turn compaction",
    MAX_TOKENS: "length max_tokens max_output_tokens",
    CONTEXT_WINDOW: "model_context_window_exceeded model_length",
    "refusal": "refusal",
    "content_filter": "content_filter content_filtered guardrail_intervened safety recitation "
    "language blocklist prohibited_content spii image_safety image_prohibited_content "
    "image_recitation model_armor",
    INVALID_REPLY: "schema_enforcement_failed malformed_function_call malformed_response "
    "malformed_model_output malformed_tool_use unexpected_tool_call too_many_tool_calls",
    INCOMPLETE: "incomplete failed cancelled in_progress queued server_timeout max_messages "
    "steered reasoning_deadline_exceeded",
}
KNOWN = {word: ending for ending, words in _WORDS.items() for word in words.split()}

_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_ANY_WORD = re.compile("|".join(sorted(KNOWN, key=len, reverse=True)))
# Their streams always close with an ending.
_REPORTING = (
    *("openai", "anthropic", "google_genai", "google_vertexai"),
    *("bedrock_converse", "ollama", "groq", "mistralai"),
)


def ending_of(reply: BaseMessage) -> str:
    """`COMPLETED`, `PAUSED` or a key of `CAUSES`. A reply that reports no ending is whole."""
    about = reply.response_metadata
    if reply.additional_kwargs.get("refusal") or about.get("normalized_finish_reason") == "refusal":
        said = _reported(about)  # Gemini's filters count as refusals there
        return said if said == "content_filter" else "refusal"
    return _reported(about) or (INCOMPLETE if about.get(BROKE_OFF) else COMPLETED)


def stop_reason_of(reply: BaseMessage) -> str:
    """`COMPLETED` or a key of `CAUSES`, for a turn that will not go on."""
    return INCOMPLETE if (ending := ending_of(reply)) == PAUSED else ending


def _reported(about: Mapping[str, Any]) -> str | None:
    if not about:
        return None
    if _part(about, "prompt_feedback", "block_reason"):
        return "content_filter"
    words = (_part(about, "incomplete_details", "reason"), *map(about.get, _KEYS))
    word = next((word for word in words if isinstance(word, str) and word), None)
    # Other integrations have a "status" too, which says nothing of the reply.
    return _meaning(word.lower()) if word else KNOWN.get(str(about.get("status")))


def _part(about: Mapping[str, Any], key: str, part: str) -> Any:
    return found.get(part) if isinstance(found := about.get(key), Mapping) else None


@lru_cache(maxsize=256)
def _meaning(reported: str) -> str:
    """Some gateways send the ending in several chunks, whose words LangChain joins."""
    words = _ANY_WORD.findall(reported)
    if "".join(words) != reported:
        return INCOMPLETE
    return next((KNOWN[word] for word in words if KNOWN[word] != COMPLETED), COMPLETED)


def reports_ending(about: Mapping[str, Any]) -> bool:
    return _reported(about) is not None


def owes_ending(about: Mapping[str, Any]) -> bool:
    """Whether a stream of this provider has broken off if it reports no ending."""
    return about.get("model_provider") in _REPORTING


def broke_off(reply: BaseMessage) -> bool:
    return BROKE_OFF in reply.response_metadata and not reports_ending(reply.response_metadata)


def text_of(reply: BaseMessage) -> str:
    """What the model said, which in a refusal may have a field or a block of its own."""
    blocks = reply.content if isinstance(reply.content, list) else []
    holders = [reply.additional_kwargs, *(block for block in blocks if isinstance(block, dict))]
    return str(reply.text) or "".join(one.get("refusal") or "" for one in holders)
