"""What OpenAI's and Anthropic's chat APIs refuse with HTTP 400. Every mock of them applies it."""

import json
import re

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
SIGNATURE = "signed-by-the-provider"
AFTER_THINKING = "toolu_thought"  # starts the id of a call that came with a thinking block
CORRUPT = "bm90IGFuIGltYWdl"  # base64 that is no image

# No provider refuses this, but no model can rely on reading it.
_PYTHON_REPR = re.compile(r"datetime\.date(time)?\(|Decimal\(|UUID\(| object at 0x|^\[?\w+\(\w+=")
_OPENAI_PARTS = {
    "user": {"text", "image_url", "input_audio", "file"},
    "assistant": {"text", "refusal"},
}
_ANTHROPIC_BLOCKS = {
    "user": {"text", "image", "document", "tool_result"},
    "assistant": {"text", "thinking", "redacted_thinking", "tool_use"},
    "tool_result": {"text", "image", "document"},
}


def refusal(provider, body):
    """Why `provider` would refuse the request, or None."""
    problems = _openai(body) if provider == "openai" else _anthropic(body)
    return "Could not process image." if CORRUPT in json.dumps(body) else next(problems, None)


def _names(names):
    return (f"Invalid tool name {name!r}." for name in names if not NAME.fullmatch(name or ""))


def _tools(names):
    yield from _names(names)
    if len(set(names)) < len(names):
        yield "Tool names must be unique."


def _pairing(turns):
    """Each turn is the ids of the calls that it makes, and of those that it answers."""
    seen, waiting = set(), []
    for calls, results in [*turns, ([], [])]:
        for id in results:
            if id not in waiting:
                yield f"The result {id!r} answers no open call."
            waiting.remove(id)
        if waiting and not results:
            yield f"The calls {waiting} have no result."
        for id in calls:
            if not id or id in seen:
                yield f"Call ids must be unique, and {id!r} is not."
            seen.add(id)
            waiting.append(id)


def _result(text):
    if _PYTHON_REPR.search(text):
        yield f"A result is Python's repr: {text:.80}"


def _openai(body):
    messages = body["messages"]
    yield from _tools([tool["function"]["name"] for tool in body.get("tools", ())])
    for message in messages:
        yield from _openai_content(message)
        if message.get("tool_calls") == []:
            yield "Invalid 'tool_calls': empty array."
        for call in message.get("tool_calls") or ():
            yield from _names([call["function"]["name"]])
            if not _is_object(call["function"]["arguments"]):
                yield f"The arguments {call['function']['arguments']!r} are no JSON object."
    yield from _pairing(
        (
            [call["id"] for call in message.get("tool_calls") or ()],
            [message["tool_call_id"]] if message["role"] == "tool" else [],
        )
        for message in messages
    )


def _openai_content(message):
    role, content = message["role"], message.get("content")
    if content == [] or (content is None and not message.get("tool_calls")):
        yield f"Invalid 'content' of a {role} message: {content}."
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _OPENAI_PARTS.get(role, {"text"}) or kind not in part:
            yield f"A {role} message cannot hold {part!r:.80}."
    if role == "tool" and isinstance(content, str):
        yield from _result(content)


def _is_object(text):
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)
    except (TypeError, ValueError):
        return False


def _anthropic(body):
    yield from _tools([tool["name"] for tool in body.get("tools", ())])
    turns = []
    for message in body["messages"]:
        blocks = _blocks(message["content"])
        yield from _anthropic_content(message["role"], blocks)
        calls = [block for block in blocks if block["type"] == "tool_use"]
        yield from _names(call["name"] for call in calls)
        if any(call["id"].startswith(AFTER_THINKING) for call in calls):
            yield from ["Expected `thinking` before `tool_use`."] * (
                blocks[0]["type"] != "thinking"
            )
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        turns.append(([call["id"] for call in calls], results))
    yield from _pairing(turns)


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _anthropic_content(holder, blocks):
    if not blocks:
        yield f"A {holder} must have content."
    for block in blocks:
        kind = block.get("type")
        if kind not in _ANTHROPIC_BLOCKS[holder]:
            yield f"A {holder} cannot hold {block!r:.80}."
        elif kind == "text" and not block.get("text", "").strip():
            yield "Text blocks must contain non-whitespace text."
        elif kind == "text" and holder == "tool_result":
            yield from _result(block["text"])
        elif kind in ("image", "document") and "source" not in block:
            yield f"An {kind} needs a source."
        elif kind == "thinking" and block.get("signature") != SIGNATURE:
            yield "Invalid `signature` in `thinking` block."
        elif kind == "tool_use" and not _is_object(json.dumps(block["input"])):
            yield "The input of a tool_use must be an object."
        elif kind == "tool_result" and block.get("content", "") != "":
            yield from _anthropic_content(kind, _blocks(block["content"]))
