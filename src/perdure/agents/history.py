"""Fits a conversation into a number of tokens. A tool call and its results stay together."""

from __future__ import annotations

from collections.abc import Sequence

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.utils import count_tokens_approximately as tokens

CHARACTERS_PER_TOKEN = 4
_NO_RESULT = "No result: the conversation moved on while this call was waiting or running."
_CUT = "\n[cut to fit the context]"

Group = list[BaseMessage]


def groups(messages: Sequence[BaseMessage]) -> list[Group]:
    """Each message with the results of its calls. Providers refuse a call or a result alone."""
    found: list[Group] = []
    for message in messages:
        if not isinstance(message, ToolMessage):
            found.append([message])
        elif found and message.tool_call_id in _call_ids(found[-1][0]):
            found[-1].append(message)
    for group in found:
        answered = {getattr(result, "tool_call_id", None) for result in group[1:]}
        missing = (id for id in _call_ids(group[0]) if id not in answered)
        group += [ToolMessage(_NO_RESULT, tool_call_id=id, status="error") for id in missing]
    return found


def _call_ids(message: BaseMessage) -> list[str]:
    if not isinstance(message, AIMessage):
        return []
    calls = (*message.tool_calls, *message.invalid_tool_calls)
    return [id for call in calls if (id := call["id"])]


def first_kept(all: Sequence[Group], limit: int) -> int:
    """Where the newest groups that fit begin. The last is kept whatever its size."""
    pinned, start = _pinned(all), len(all)
    room = limit - sum(tokens(all[n]) for n in pinned)
    while start > 0:
        room -= 0 if start - 1 in pinned else tokens(all[start - 1])
        if room < 0 and start < len(all):
            break
        start -= 1
    # Some providers want the user to speak first, so an earlier exchange is kept whole or not.
    return next((n for n in range(start, len(all)) if start and _is_asking(all[n])), start)


def kept(all: Sequence[Group], start: int, limit: int) -> list[BaseMessage]:
    """The messages from group `start` on, after those that are never dropped."""
    chosen = sorted({*_pinned(all), *range(start, len(all))})
    messages = [message for n in chosen for message in all[n]]
    if tokens(messages) <= limit:
        return messages
    results = [message for message in messages if isinstance(message, ToolMessage)]
    room = limit - tokens([_cut(message, 0) for message in messages])
    share = max(room // max(len(results), 1) - 1, 0) * CHARACTERS_PER_TOKEN
    return [_cut(message, share) for message in messages]


def _cut(message: BaseMessage, characters: int) -> BaseMessage:
    if not isinstance(message, ToolMessage) or len(message.text) <= characters + len(_CUT):
        return message
    return message.model_copy(update={"content": message.text[:characters] + _CUT})


def _is_asking(group: Group) -> bool:
    return isinstance(group[0], HumanMessage)


def _pinned(all: Sequence[Group]) -> set[int]:
    """System messages, and what the user said last."""
    asking = [n for n, group in enumerate(all) if _is_asking(group)]
    return {*asking[-1:], *(n for n, g in enumerate(all) if isinstance(g[0], SystemMessage))}


def spoken(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """With tool calls and results put into words, for a model that does not have those tools."""
    return [_in_words(group) if len(group) > 1 else group[0] for group in groups(messages)]


def _in_words(group: Group) -> AIMessage:
    results = {getattr(result, "tool_call_id", None): result.text for result in group[1:]}
    lines = [
        f"(I called {call['name']} with {call['args']}, which gave: {results.get(call['id'])})"
        for call in getattr(group[0], "tool_calls", ())
    ]
    return AIMessage("\n".join([group[0].text, *lines]).strip() or "(I made a malformed call.)")
