"""Makes a conversation fit to send. What is stored stays as it is.

A provider refuses a whole request for one bad message, and so would refuse every later turn.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from perdure._langchain.model_call import attachments, endings, tool_calls
from perdure._langchain.model_call.tool_calls import Call
from perdure._model.ids import digest

LONGEST_NAME = 64  # of a tool

_NOT_OPENAIS = ("json", "search_result")  # types of blocks
_REASONING = ("thinking", "redacted_thinking", "reasoning")
_PROVIDERS_TOOLS = re.compile(r"server_tool|mcp_|_tool_result|search_call|interpreter_call")
# The key that makes a block of each type, and what it holds.
_BODIES = {"text": ("text", str), "json": ("json", dict), "search_result": ("content", list)}


def sendable(messages: Sequence[Any], text_results: bool = False) -> list[Any]:
    """With `text_results`, a tool's attachments follow its result in a user's message."""
    sent: list[Any] = []
    used: set[str] = set()
    for first, *results in _groups(messages):
        if isinstance(first, AIMessage):
            first, results = _paired(first, results, used)
        is_paused = first is messages[-1] and _is_paused(first)  # which goes back as it came
        sent.append(first if is_paused else _mended(first))
        results = [*map(_mended, results)]
        sent += _attachments_apart(results) if text_results else results
    return sent


def spelled(name: str) -> str:
    """In the characters that providers allow in a tool's name."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def tool_name(name: str | None) -> str:
    return spelled(name or "unnamed")[:LONGEST_NAME]


def used_providers_tools(reply: AIMessage) -> bool:
    return any(_PROVIDERS_TOOLS.search(_kind(block)) for block in _blocks(reply))


def _blocks(message: BaseMessage) -> list[Any]:
    return message.content if isinstance(message.content, list) else []


def _kind(block: Any) -> str:
    return str(block.get("type")) if isinstance(block, dict) else "text"


def _groups(messages: Sequence[Any]) -> list[list[Any]]:
    groups: list[list[Any]] = []
    for message in messages:
        if groups and isinstance(message, ToolMessage):
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def _paired(reply: AIMessage, results: list[Any], used: set[str]) -> tuple[AIMessage, list[Any]]:
    """With well-formed calls, whose ids are new to `used` and are those of their results."""
    given = tool_calls.all_calls(reply)
    results, calls = list(results), list[Call | None]()
    places: dict[str, list[int]] = {}
    for n, result in enumerate(results):
        places.setdefault(result.tool_call_id, []).append(n)
    for call in given:
        if not (waiting := places.get(call["id"] or "")):
            calls.append(None if tool_calls.is_invalid(call) else call)
            continue
        n, id = waiting.pop(0), _new_id(call["id"], used)
        if id != call["id"]:
            call = {**call, "id": id}
            results[n] = results[n].model_copy(update={"tool_call_id": id})
        if tool_calls.is_invalid(call):
            call = {"type": "tool_call", "id": id, "name": tool_name(call["name"]), "args": {}}
        elif results[n].status == "error":  # the model may have made the name up
            call = {**call, "name": tool_name(call["name"])}
        calls.append({**call, "args": _encodable(call["args"])})
    return reply if calls == given else tool_calls.with_calls(reply, calls), results


def _new_id(id: str | None, used: set[str]) -> str:
    """The same in each request, for the provider's cache."""
    if not id or id in used:
        others = (f"call_{digest(f'{id} {n}')[:24]}" for n in count(len(used)))
        id = next(other for other in others if other not in used)
    used.add(id)
    return id


def _is_paused(message: Any) -> bool:
    return isinstance(message, AIMessage) and endings.ending_of(message) == endings.PAUSED


def _mended(message: Any) -> Any:
    if not isinstance(message, BaseMessage):
        return message
    content = message.content
    if isinstance(message, AIMessage):
        content = _reply_content(message)
    elif isinstance(message, ToolMessage):
        content = _result_content(message)
    elif _is_blank(content):
        content = "(empty)" if isinstance(message, HumanMessage) else ""
    if (content := _encodable(content)) == message.content:
        return message
    return message.model_copy(update={"content": content})


def _encodable(value: Any) -> Any:
    """Half a character, as from a file's name or a cut emoji, cannot be sent."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [*map(_encodable, value)] if isinstance(value, list) else value


def _reply_content(reply: AIMessage) -> Any:
    content = reply.content
    if isinstance(content, list) and endings.ending_of(reply) != endings.COMPLETED:
        content = [block for block in content if not _may_be_half(block, reply)]
    if not _is_blank(content, ignored=() if reply.tool_calls else (*_REASONING, "refusal")):
        return content
    says_more = reply.tool_calls or reply.additional_kwargs.keys() & {"audio", "function_call"}
    return "" if says_more else endings.text_of(reply).strip() or "(no reply)"


def _may_be_half(block: Any, reply: AIMessage) -> bool:
    """Reasoning that a call follows is whole, and must go back with it."""
    kind = _kind(block)
    return not reply.tool_calls if kind in _REASONING else bool(_PROVIDERS_TOOLS.search(kind))


def _result_content(result: ToolMessage) -> Any:
    content = result.content
    if isinstance(content, list):
        blocks = [block for block in content if not isinstance(block, str)]
        if not blocks or any(map(_is_data, blocks)):
            return _as_json(content)
        content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in content]
    return ("Error" if result.status == "error" else "") if _is_blank(content) else content


def _as_json(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False, default=str)


def _is_data(block: Any) -> bool:
    """Whether it is an item of a tool's list, rather than a content block."""
    if not isinstance(block, dict) or "type" not in block:
        return True
    if body := _BODIES.get(str(block["type"])):
        return not isinstance(block.get(body[0]), body[1])
    return block["type"] in attachments.KINDS and not attachments.is_attachment(block)


def _is_blank(content: Any, ignored: Sequence[str] = ()) -> bool:
    if isinstance(content, str):
        return not content or content.isspace()
    if isinstance(content, list):
        return all(_is_blank(block, ignored) for block in content)
    kind, text = content.get("type"), content.get("text")
    return kind in ignored or (kind == "text" and isinstance(text, str) and _is_blank(text))


def _attachments_apart(results: list[Any]) -> Iterator[BaseMessage]:
    blocks: list[Any] = []
    for result in results:
        # A result with a type of its own, such as a computer's screenshot, has its own format.
        found = [] if "type" in result.additional_kwargs else attachments.attachments_in(result)
        if found:
            blocks += [{"type": "text", "text": f"From the call {result.tool_call_id}:"}, *found]
            result = attachments.without_attachments(result, "[attached to the next message]")
        if any(_kind(block) in _NOT_OPENAIS for block in _blocks(result)):
            result = result.model_copy(update={"content": _as_json(result.content)})
        yield result
    if blocks:
        yield HumanMessage(blocks)
