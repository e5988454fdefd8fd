"""Leaves out what a provider refuses to read, which would otherwise end the session.

Only what no model has answered is suspected: a tool's attachments, and the messages of a turn
that failed. It is withheld only if the request is refused with it and accepted without it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from perdure._langchain.model_call.attachments import without_attachments
from perdure.agents.history import is_users

WITHHELD = "withheld"  # in a reply's metadata: how much of the messages before it
ATTACHMENTS, ALL = 1, 2

_NOTE = "[left out, because the provider refused to read it]"


def withheld(messages: Sequence[BaseMessage], level: int = 0) -> list[BaseMessage]:
    """Without what was withheld before, and with `level` applied to all that is suspected."""
    sent: list[BaseMessage] = []
    waiting: list[BaseMessage] = []
    for message in messages:
        if not isinstance(message, AIMessage):
            waiting.append(message)
            continue
        before = message.response_metadata.get(WITHHELD, 0)
        if level and any(map(is_users, waiting)):  # not every architecture keeps its replies
            before = max(before, level)
        sent += [*(_without(waiting, before) if before else waiting), message]
        waiting = []
    return [*sent, *(_without(waiting, level) if level else waiting)]


def _without(between_replies: list[BaseMessage], level: int) -> Iterator[BaseMessage]:
    asked = max((n for n, one in enumerate(between_replies) if is_users(one)), default=-1)
    for n, message in enumerate(between_replies):
        is_result = isinstance(message, ToolMessage)
        has_failed = n < asked and (is_result or is_users(message))
        if has_failed and level == ALL:
            told = f"The call has ended. Its result is {_NOTE}" if is_result else _NOTE
            yield message.model_copy(update={"content": told})
        else:
            yield without_attachments(message, _NOTE) if has_failed or is_result else message
