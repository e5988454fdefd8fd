"""A model's reply as OpenAI and Anthropic send it, whole and as a stream."""

import json
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from tests.support.provider_rules import AFTER_THINKING, SIGNATURE

_numbers = count()


class Says(NamedTuple):
    """Each call is (name, arguments) or (name, arguments, id), with a dict or raw text.

    `ending` is the provider's own word, "length" for either's token limit, or "cut" for a stream
    that just stops. `usage` replaces the provider's, and {} leaves it out.
    """

    text: str = ""
    calls: tuple = ()
    ending: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    usage: dict | None = None


def calls(*made, **more):
    return Says(calls=made, **more)


def provider_at(path):
    return {"completions": "openai", "messages": "anthropic"}.get(path.split("?")[0].split("/")[-1])


def error_body(message, kind="invalid_request_error"):
    return json.dumps({"type": "error", "error": {"type": kind, "message": message}})


def spoken(provider, says, request, tokens):
    """The parts of the body that answers `request`. `tokens` is those read and written."""
    speak = _openai if provider == "openai" else _anthropic
    whole, events, closing = speak(says, request, *tokens)
    if not request.get("stream"):
        return [json.dumps(whole)]
    return [event_of(one) for one in events + closing * (says.ending != "cut")]


def event_of(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def _pieces(text):
    return [text[at : at + 4] for at in range(0, len(text or ""), 4)]


def _written(says, prefix):
    for name, arguments, *id in says.calls:
        raw = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield (id[0] if id else f"{prefix}_{next(_numbers)}"), name, raw


def _openai(says, request, read, written):
    made, deltas = [], [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in _pieces(says.text)]
    deltas += [{"refusal": piece} for piece in _pieces(says.refusal)]
    for n, (id, name, raw) in enumerate(_written(says, "call")):
        made.append({"id": id, "type": "function", "function": {"name": name, "arguments": raw}})
        parts = [{**made[-1], "function": {"name": name, "arguments": ""}}]
        parts += [{"function": {"arguments": piece}} for piece in _pieces(raw)]
        deltas += [{"tool_calls": [{"index": n, **part}]} for part in parts]
    used = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    usage = {"usage": (used if says.usage is None else says.usage) or None}
    ending = {"index": 0, "finish_reason": says.ending or ("tool_calls" if made else "stop")}
    about = {"id": f"chat_{next(_numbers)}", "created": 1, "model": request["model"]}
    message = {"role": "assistant", "content": says.text or None, "refusal": says.refusal}
    choice = {**ending, "message": {**message, "tool_calls": made or None}}
    whole = {**about, **usage, "object": "chat.completion", "choices": [choice]}
    about["object"] = "chat.completion.chunk"
    closing = [{**about, "choices": [{**ending, "delta": {}}]}]
    if usage["usage"] and (request.get("stream_options") or {}).get("include_usage"):
        closing.append({**about, **usage, "choices": []})
    events = [{**about, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    return whole, events, [*closing, "[DONE]"]


def _anthropic_blocks(says):
    """Each block whole, as a stream opens it, and its deltas."""
    if says.thinking:
        deltas = [{"type": "thinking_delta", "thinking": one} for one in _pieces(says.thinking)]
        deltas.append({"type": "signature_delta", "signature": SIGNATURE})
        block = {"type": "thinking", "thinking": says.thinking, "signature": SIGNATURE}
        yield block, {"thinking": "", "signature": ""}, deltas
    if says.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(says.text)]
        yield {"type": "text", "text": says.text}, {"text": ""}, deltas
    for id, name, raw in _written(says, AFTER_THINKING if says.thinking else "toolu"):
        block = {"type": "tool_use", "id": id, "name": name, "input": {}}
        with suppress(ValueError):
            block["input"] = json.loads(raw)
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _pieces(raw)]
        yield block, {"input": {}}, deltas


def _anthropic(says, request, read, written):
    ending = says.ending or (
        "refusal" if says.refusal else "tool_use" if says.calls else "end_turn"
    )
    ending = {"stop_reason": "max_tokens" if ending == "length" else ending}
    used = {"input_tokens": read, "output_tokens": written}
    usage = used if says.usage is None else says.usage or dict.fromkeys(used, 0)
    about = {"id": f"msg_{next(_numbers)}", "type": "message", "role": "assistant"}
    about |= {"model": request["model"], "usage": usage}
    blocks = list(_anthropic_blocks(says))
    events = [{"type": "message_start", "message": {**about, "content": []}}]
    for n, (block, empty, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": n, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": n, "delta": one} for one in deltas]
        events.append({"type": "content_block_stop", "index": n})
    closing = [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    return {**about, **ending, "content": [block for block, *_ in blocks]}, events, closing
