"""A tool call may run only if its reply ended normally and the model wrote whole arguments.

LangChain mends the JSON of a stream, so that `{"amount": 12` becomes a valid call. What was
written is lost when the chunks become a message, and so a fault is noted in its metadata first.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ToolMessage,
    message_chunk_to_message,
)

from perdure._langchain.model_call import endings
from perdure._model.json_answers import EXACT

Call = dict[str, Any]  # LangChain's ToolCall or InvalidToolCall

MENDED = "mended_calls"  # in `response_metadata`: the arguments as they were written, by call id
MOST_TRIES = 3  # replies in a row whose calls are all refused
GAVE_UP = f"Stopped after {MOST_TRIES} replies in a row whose tool calls could not be run."

_decode = json.JSONDecoder(strict=False, **EXACT).decode
_encode = json.JSONEncoder(allow_nan=False, skipkeys=True, default=lambda _: None).encode

_NO_FLOATS = frozenset((str, int, bool, type(None)))
_INVALID = "invalid_tool_call"
_CALL_BLOCKS = ("tool_use", "function_call", "tool_call", "tool_call_chunk", _INVALID)
_NOT_RUN = "Error: the call did not run, because {}. You may call the tool again."
_MALFORMED = _NOT_RUN.format("its arguments are not valid JSON, or not exactly one object")


def stream_faults(written: Iterable[Mapping[str, Any]], broke_off: bool) -> dict[str, Any]:
    """The metadata that notes what is wrong with a stream, given its joined call chunks."""
    mended = _mended((call.get("id"), call.get("args")) for call in written)
    return ({MENDED: mended} if mended else {}) | ({endings.BROKE_OFF: True} if broke_off else {})


def from_chunks(message: BaseMessage) -> BaseMessage:
    """The message that joined chunks make, with their faults noted."""
    made = message_chunk_to_message(message)
    if isinstance(message, AIMessageChunk) and message.tool_call_chunks:
        about = message.response_metadata
        broke_off = endings.owes_ending(about) and not endings.reports_ending(about)
        made.response_metadata = about | stream_faults(message.tool_call_chunks, broke_off)
    return made


def _mended(written: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    return {id or "": text for id, text in written if is_broken(text)}


def is_broken(text: Any) -> bool:
    """Whether these arguments are anything but one object, with one value for each key."""
    if not text or not isinstance(text, str):
        return False
    try:
        arguments_in(text)
    except (ValueError, RecursionError):
        return True
    return False


def arguments_in(text: str) -> dict[str, Any]:
    if not isinstance(arguments := _decode(text), dict):
        raise ValueError("The arguments are no object.")
    return arguments


def _written(reply: BaseMessage) -> Iterator[tuple[Any, Any]]:
    """The text of arguments that some providers' messages keep."""
    for block in reply.content if isinstance(reply.content, list) else ():
        if isinstance(block, dict) and block.get("type") in _CALL_BLOCKS:
            yield _id_in(block), block.get("partial_json") or block.get("arguments")
    for raw in reply.additional_kwargs.get("tool_calls") or ():
        if isinstance(raw, dict) and isinstance(raw.get("function"), dict):
            yield raw.get("id"), raw["function"].get("arguments")


def all_calls(message: Any) -> list[Call]:
    """Its calls, and then those that are invalid. Each needs an answer."""
    valid = getattr(message, "tool_calls", None) or ()
    return [*valid, *getattr(message, "invalid_tool_calls", ())]


def judged_calls(message: Any) -> list[Call]:
    """`all_calls`, in which those that must not run are invalid, with the reason."""
    calls = all_calls(message)
    return judged(calls, message) if calls and isinstance(message, AIMessage) else calls


def judged(calls: list[Any], reply: AIMessage) -> list[Call]:
    """`calls`, in which those that `reply` made and that must not run are invalid."""
    is_chunk = isinstance(reply, AIMessageChunk)
    notes = reply.response_metadata or reply.additional_kwargs or reply.invalid_tool_calls
    if not (is_chunk or notes or isinstance(reply.content, list)):
        return calls  # nothing could tell of a fault
    message = from_chunks(reply) if is_chunk else reply
    ending = endings.stop_reason_of(message)
    mended = {**message.response_metadata.get(MENDED, {}), **_mended(_written(message))}
    mended |= {call["id"] or "": _text(call) for call in reply.tool_calls if _has_nan(call)}
    if ending == endings.COMPLETED and not mended and not reply.invalid_tool_calls:
        return calls
    own = {call["id"] for call in all_calls(reply)}

    def judge(call: Call) -> Call:
        written = mended.get(call["id"] or "")
        if call["id"] in own and ending != endings.COMPLETED:
            return _invalid(call, _NOT_RUN.format(f"your reply {endings.CAUSES[ending]}"), written)
        return _invalid(call, _MALFORMED, written) if written or is_invalid(call) else call

    return [*map(judge, calls)]


def is_invalid(call: Mapping[str, Any]) -> bool:
    return call.get("type") == _INVALID


def _invalid(call: Call, error: str, written: str | None = None) -> Call:
    text = written or _text(call)
    return {"type": _INVALID, "id": call["id"], "name": call["name"], "args": text, "error": error}


def _text(call: Mapping[str, Any]) -> Any:
    return json.dumps(args, default=str) if isinstance(args := call["args"], dict) else args


def refusal_of(call: Mapping[str, Any]) -> ToolMessage:
    """What the model is told of an invalid call."""
    return error_reply(call, call.get("error") or _MALFORMED)


def error_reply(call: Mapping[str, Any], content: Any) -> ToolMessage:
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"] or "", status="error")


def with_judged_calls(reply: AIMessage) -> AIMessage:
    """`reply`, with only calls that may run in its `tool_calls`, and an id of its own for each."""
    calls = judged_calls(reply)
    if len({call["id"] for call in calls if call["id"]}) < len(calls):  # as some local servers do
        calls = [{**call, "id": f"call_{uuid4().hex[:24]}"} for call in calls]
    return reply if calls == all_calls(reply) else with_calls(reply, calls)


def _has_nan(call: Mapping[str, Any]) -> bool:
    """Python reads NaN and Infinity, which JSON lacks."""
    if type(args := call["args"]) is dict and _NO_FLOATS.issuperset(map(type, args.values())):
        return False
    try:
        _encode(args)
    except ValueError:
        return True
    return False


def with_calls(reply: AIMessage, calls: Sequence[Call | None]) -> AIMessage:
    """A copy with `calls` in the places of its valid and then its invalid calls. None drops one."""
    successors: dict[Any, list[Call | None]] = {}
    for old, new in zip(all_calls(reply), calls, strict=True):
        successors.setdefault(old["id"], []).append(new)
    content = reply.content
    if isinstance(content, list):
        content = [new for block in content if (new := _block(block, successors)) is not None]
    update = {
        "content": content,
        "tool_calls": [call for call in calls if call and not is_invalid(call)],
        "invalid_tool_calls": [call for call in calls if call and is_invalid(call)],
        "additional_kwargs": {
            k: v for k, v in reply.additional_kwargs.items() if k != "tool_calls"
        },
    }
    return reply.model_copy(update=update)


def without_calls(reply: AIMessage) -> AIMessage:
    return with_calls(reply, [None] * len(all_calls(reply)))


def _id_in(block: Mapping[str, Any]) -> Any:
    return block.get("call_id", block.get("id"))


def _block(block: Any, successors: Mapping[Any, list[Call | None]]) -> Any:
    """Some providers' content repeats each call, and must agree with it."""
    if not (isinstance(block, dict) and block.get("type") in _CALL_BLOCKS):
        return block
    waiting = successors.get(_id_in(block))
    if not waiting or (call := waiting.pop(0)) is None:
        return None
    kind, block = block["type"], {**block, "name": call["name"]}
    block["call_id" if "call_id" in block else "id"] = call["id"]
    if is_invalid(call):
        return block
    if kind == "function_call":
        return block | {"arguments": json.dumps(call["args"])}
    if kind == "tool_use":
        return {k: v for k, v in block.items() if k != "partial_json"} | {"input": call["args"]}
    return {k: v for k, v in block.items() if k != "error"} | dict(call, type="tool_call")


def fault_of(reply: AIMessage) -> str:
    """The `stop_reason` for a reply whose calls are invalid."""
    ending = endings.stop_reason_of(reply)
    return endings.INVALID_REPLY if ending == endings.COMPLETED else ending


def has_tried_enough(messages: Sequence[Any]) -> bool:
    """Whether the last few replies in a row have made only invalid calls."""
    said = (one for one in reversed(messages) if not isinstance(one, ToolMessage))
    return sum(1 for _ in takewhile(_calls_in_vain, said)) >= MOST_TRIES


def _calls_in_vain(message: Any) -> bool:
    is_reply = isinstance(message, AIMessage)
    return is_reply and bool(message.invalid_tool_calls) and not message.tool_calls
