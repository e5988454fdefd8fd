"""Fits a turn's conversation into the model's window, and learns from what the provider says."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, get_buffer_string

from perdure._langchain.model_call import endings, failures, requests, tokens
from perdure._model.constants import TAG_NOSTREAM
from perdure.agents import history
from perdure.agents.models import Reduced
from perdure.agents.refused_content import ALL, ATTACHMENTS, WITHHELD, withheld

if TYPE_CHECKING:
    from perdure.agents.turn import Turn

logger = logging.getLogger("perdure.agents")

_FIRST = "first_that_fitted"  # in a reply's metadata and in `kept`: the id of a message
_UNDERCOUNTED = "undercounted"  # in `kept`: tokens beyond the estimate, by the id of a message
_READ = "characters_summarized"  # in a reply's metadata

_SUMMARIZE = (
    "Write a summary of this conversation in at most {words} words, for someone who will carry it "
    "on. Keep names, numbers, decisions and open requests.\n\n{earlier}\n\n{text}"
)


async def fitted(turn: Turn) -> list[BaseMessage]:
    """As much of the conversation as fits. A summary of the rest is brought up to date."""
    limit, groups, kept = turn.agent._history_limit, history.groups(turn.messages), turn.kept
    if turn.agent.history == "trim" and kept.keys().isdisjoint((_FIRST, _UNDERCOUNTED)):
        whole = [message for group in groups for message in group]
        if tokens.estimate(whole) <= limit:
            return whole
    first = kept.get(_FIRST)
    earliest = next((n for n, group in enumerate(groups) if first and group[0].id == first), 0)

    def start_within(limit: int) -> int:
        return max(history.first_kept(groups, limit, kept.get(_UNDERCOUNTED, {})), earliest)

    if turn.agent.history == "trim":
        return history.kept(groups, start_within(limit), limit)
    done = kept.get("summarized", 0)
    if done >= len(groups):  # someone has removed messages
        done, kept["summary"], kept["summarized"] = 0, "", 0
    limit = limit * 3 // 4  # the rest is the summary's
    if (start := start_within(limit)) <= done:
        return history.kept(groups, done, limit)
    end = start_within(limit // 2)  # so that it is not due again at once
    older = withheld([message for group in groups[done:] for message in group])
    if summary := await _summarized(turn, older[: sum(map(len, groups[done:end]))], limit):
        kept["summary"], kept["summarized"], start = summary, end, end
    return history.kept(groups, start, limit)


def summary_note(summary: str | None) -> str:
    return f"A summary of the earlier conversation:\n{summary}" if summary else ""


async def _summarized(turn: Turn, messages: list[BaseMessage], limit: int) -> str | None:
    """None unless each reply is whole. The messages then stay due for a summary."""
    model, text, summary = turn.agent.model, get_buffer_string(messages), turn.kept.get("summary")
    size = max(int(turn.agent._window / 2 * len(text) / max(tokens.in_text(text), 1)), 1)
    words = max(min(limit // 5, 800), 20)
    while text:
        opening = _SUMMARIZE.format(words=words, earlier=summary_note(summary), text="")
        asked: list[BaseMessage] = [HumanMessage(opening + text[:size])]
        halve = partial(_halved, len(opening))
        reply = await model.reply(turn.io, unstreamed(model.chat), asked, halve, aloud=False)
        if (ending := endings.stop_reason_of(reply)) != endings.COMPLETED or not reply.text:
            logger.warning("Agent %r got no whole summary (%s).", turn.agent.name, ending)
            return None
        size = reply.response_metadata.get(_READ, size)
        summary, text = str(reply.text), text[size:]
    return summary


def _halved(opening: int, error: Exception, sent: list[BaseMessage]) -> Reduced | None:
    size = (len(sent[0].text) - opening) // 2
    if size < 100 or not failures.is_overflow(error):
        return None
    return [HumanMessage(sent[0].text[: opening + size])], {_READ: size}


def unstreamed(model: Any) -> Any:
    """Chat clients show all of the "messages" stream, where a route or a summary has no place."""
    return model.with_config(tags=[TAG_NOSTREAM])


async def reply_to(turn: Turn, runnable: Any, messages: Sequence[BaseMessage]) -> AIMessage:
    """The model's reply to `messages`, or to less of them if the provider refuses them all."""
    sent = withheld(messages)
    reply = await turn.agent.model.reply(turn.io, runnable, sent, _reduced)
    about = reply.response_metadata
    if WITHHELD in about:
        logger.warning("Agent %r left out content that its provider refused.", turn.agent.name)
    if about.get(_FIRST):
        turn.kept[_FIRST] = about[_FIRST]
    elif not requests.used_providers_tools(reply):  # whose rounds all count as input
        _learn_from_usage(turn, runnable, sent, reply)
    return reply


def _reduced(error: Exception, sent: list[BaseMessage]) -> Reduced | None:
    if failures.is_overflow(error):
        less, first = history.shortened(sent)
        return (less, {_FIRST: first}) if less else None
    # LangChain raises one of these for an attachment that it cannot put in the provider's format.
    levels = [ATTACHMENTS] if type(error) in (ValueError, TypeError, KeyError) else []
    for level in (ATTACHMENTS, ALL) if failures.is_bad_request(error) else levels:
        if (less := withheld(sent, level)) != sent:
            return less, {WITHHELD: level}
    return None


def _learn_from_usage(turn: Turn, runnable: Any, sent: list[BaseMessage], reply: AIMessage) -> None:
    """Tokens that the provider counted and the estimate did not are put down to what is new."""
    ids = [message.id for message in sent if message.id]
    known = turn.kept.get(_UNDERCOUNTED, {})
    known = {id: known[id] for id in ids if id in known}
    used = tokens.reported("", reply, reply.response_metadata)
    unexplained = (used.read if used else 0) - sum(known.values())
    least = turn.agent._history_limit // 20  # less is not worth a write
    if not ids or unexplained <= least:
        return
    offered = getattr(runnable, "kwargs", None)  # the tools, and any format
    unexplained -= tokens.estimate(sent) + int(tokens.in_data(offered))
    if unexplained > least:
        turn.kept[_UNDERCOUNTED] = known | {ids[-1]: known.get(ids[-1], 0) + unexplained}
