"""Fits a conversation into a number of tokens. A tool call and its results stay together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from perdure._langchain.model_call.tokens import estimate as tokens
from perdure._langchain.model_call.tokens import in_text
from perdure._langchain.model_call.tool_calls import all_calls

_OF_A_STEP = "perdure_step"  # in `additional_kwargs`
_NO_RESULT = "No result: the conversation moved on while this call was waiting or running."
_CUT = "\n[cut to fit the context]"

Group = list[BaseMessage]


def step_prompt(text: str) -> HumanMessage:
    """What an architecture tells a model in the user's place."""
    return HumanMessage(text, additional_kwargs={_OF_A_STEP: True})


def is_users(message: BaseMessage) -> bool:
    return isinstance(message, HumanMessage) and _OF_A_STEP not in message.additional_kwargs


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
    calls = all_calls(message) if isinstance(message, AIMessage) else ()
    return [id for call in calls if (id := call["id"])]


def first_kept(all: Sequence[Group], limit: int, undercounted: Mapping[str, int]) -> int:
    """Where the newest groups that fit begin. The last is kept whatever its size."""

    def size(group: Group) -> int:
        return tokens(group) + sum(undercounted.get(one.id or "", 0) for one in group)

    pinned, start = _pinned(all), len(all)
    room = limit - sum(size(all[n]) for n in pinned)
    while start > 0:
        room -= 0 if start - 1 in pinned else size(all[start - 1])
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
    if room < 0:  # the rest is too long by itself, and is no reason to hide every result
        room = limit // 4
    return [_cut(message, room // max(len(results), 1) - 1) for message in messages]


def shortened(messages: Sequence[BaseMessage]) -> tuple[list[BaseMessage], str | None]:
    """Less than `messages`, or nothing if all must stay, and the id of the first that fits."""
    all, size = groups(messages), tokens(messages)
    limit = size
    while limit := limit * 2 // 3:
        start = first_kept(all, limit, {})
        if tokens(less := kept(all, start, limit)) < size:
            return less, all[start][0].id
    return [], None


def _cut(message: BaseMessage, share: int) -> BaseMessage:
    """A tool's result, in `share` tokens beside the note that it is cut."""
    if not isinstance(message, ToolMessage):
        return message
    text = str(message.text)[: max(share, 0) * 4]
    while (size := in_text(text)) > max(share, 0):
        text = text[: int(len(text) * share / size)]
    cut = message.model_copy(update={"content": text + _CUT})
    return cut if tokens([cut]) < tokens([message]) else message


def _is_asking(group: Group) -> bool:
    return isinstance(group[0], HumanMessage)


def _pinned(all: Sequence[Group]) -> set[int]:
    """System messages, what the user said last, and the prompts of steps that follow it."""
    asked = next((n for n in reversed(range(len(all))) if is_users(all[n][0])), 0)
    asking = (n for n in range(asked, len(all)) if _is_asking(all[n]))
    return {*asking, *(n for n, group in enumerate(all) if isinstance(group[0], SystemMessage))}


def with_calls_as_text(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """With tool calls and results put into words, for a model that does not have those tools."""
    return [_in_words(group) if len(group) > 1 else group[0] for group in groups(messages)]


def _in_words(group: Group) -> AIMessage:
    results = {getattr(result, "tool_call_id", None): result.text for result in group[1:]}
    lines = [
        f"(I called {call['name']} with {call['args']}, which gave: {results.get(call['id'])})"
        for call in getattr(group[0], "tool_calls", ())
    ]
    return AIMessage("\n".join([group[0].text, *lines]).strip() or "(I made a malformed call.)")
