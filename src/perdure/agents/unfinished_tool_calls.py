"""A new prompt drops an unfinished run. The tool calls that had finished in it stay known.

A model that did not hear of such a call would make it again.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage

from perdure._drive.run import Run
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._langchain.messages import REMOVE_ALL_MESSAGES
from perdure._model.constants import CONF, START
from perdure._model.ports import Log, Reader
from perdure._model.records import Saved
from perdure._storage.log import RowLog
from perdure.agents.context import RUN_KEY

_BROKEN_OFF = "My work on that request was broken off. These tool calls had finished:"
_LONGEST = 500  # characters of one call's arguments, and of its result


async def with_finished_calls(io: Driver, run: Run, state: Mapping[str, Any]) -> list[BaseMessage]:
    """The update of `messages` that puts them before the new prompt."""
    unfinished = RUN_KEY in state and state.get("stop_reason") is None
    if not unfinished or run.caller is not None or run.setup.log is None:
        return []
    return await io.blocking(_update, run, run.setup.log, state.get("messages") or ())


def _update(run: Run, log: Log, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    thread_id = str(run.config[CONF]["thread_id"])
    reader = log.reader(thread_id, run.plan)
    if not (steps := _silent_steps(reader)):
        return []
    earlier = {message.id for message in steps[0].checkpoint.values["messages"]}
    recorded = _recorded(steps)
    lines = list(_planned_calls(steps[0].checkpoint.values, recorded))
    namespaces = log.tables.namespaces(thread_id) if isinstance(log, RowLog) else ()
    for saved in _sub_agents(reader, namespaces, since=steps[-1].checkpoint.id):
        values, open_calls = saved.checkpoint.values, _recorded([saved])
        lines += (*_spoken_calls(values, open_calls), *_planned_calls(values, open_calls))
    whole = _with_results(messages, recorded)
    if lines:
        old = takewhile(lambda one: one.id in earlier or isinstance(one, ToolMessage), whole)
        whole.insert(len(list(old)), AIMessage("\n".join([_BROKEN_OFF, *lines])))
    return [RemoveMessage(REMOVE_ALL_MESSAGES), *whole] if len(whole) > len(messages) else []


def _silent_steps(reader: Reader) -> list[Saved]:
    """The unfinished run's steps since it last added to the conversation, newest first."""
    steps: list[Saved] = []
    saved = drive(reader.load(SYNC, ""))
    while saved is not None:
        at = saved.checkpoint
        begins = not {START, "begin"}.isdisjoint(at.frontier.nodes)
        if steps and (begins or _said(saved) < _said(steps[0])):
            break
        steps += [] if begins else [saved]
        saved = drive(reader.load(SYNC, "", at.parent)) if at.parent else None
    return steps


def _said(saved: Saved) -> int:
    return sum(message.type != "human" for message in saved.checkpoint.values["messages"])


def _sub_agents(reader: Reader, namespaces: Sequence[str], since: str) -> Iterator[Saved]:
    """The last checkpoint of each agent that has worked since then, at any depth."""
    newest = ((drive(reader.newest(SYNC, ns)) or "", ns) for ns in namespaces if ns)
    for id, ns in sorted(newest):
        saved = drive(reader.load(SYNC, ns, id)) if id > since else None
        if saved is not None and RUN_KEY in saved.checkpoint.values:
            yield saved


def _recorded(steps: Sequence[Saved]) -> dict[str, ToolMessage]:
    found = {}
    for record in (record for saved in steps for record in saved.records.values()):
        match record.writes:
            case [*_, (_, [str(), ToolMessage() as result])]:  # as a ToolNode records a call
                found[result.tool_call_id] = result
    return found


def _with_results(
    messages: Sequence[BaseMessage], recorded: Mapping[str, ToolMessage]
) -> list[BaseMessage]:
    """`messages`, with the results that the last reply's calls lack."""
    later = list(takewhile(lambda one: not isinstance(one, AIMessage), reversed(messages)))[::-1]
    earlier = messages[: len(messages) - len(later)]
    calls = earlier[-1].tool_calls if earlier and isinstance(earlier[-1], AIMessage) else ()
    answered = {one.tool_call_id for one in later if isinstance(one, ToolMessage)}
    lacking = (id for call in calls if (id := call["id"]) and id not in answered)
    return [*earlier, *(recorded[id] for id in lacking if id in recorded), *later]


def _spoken_calls(values: Mapping[str, Any], recorded: Mapping[str, ToolMessage]) -> Iterator[str]:
    messages = values.get("messages", ())
    results = {m.tool_call_id: m for m in messages if isinstance(m, ToolMessage)} | {**recorded}
    for call in (call for m in messages if isinstance(m, AIMessage) for call in m.tool_calls):
        if (result := results.get(call["id"] or "")) is not None:
            yield _line(call["name"], call["args"], result.text)


def _planned_calls(values: Mapping[str, Any], recorded: Mapping[str, ToolMessage]) -> Iterator[str]:
    """ReWOO keeps its calls in its notes."""
    match values.get("notes"):
        case {"plan": list(plan), "results": dict(results)}:
            results = results | {id: result.text for id, result in recorded.items()}
            for step in plan:
                match step:
                    case {"id": id, "tool": tool, "args": args} if id in results:
                        yield _line(tool, args, results[id])


def _line(tool: str, args: Any, result: str) -> str:
    given = json.dumps(args, ensure_ascii=False, default=str)
    return f"- {tool}({given[:_LONGEST]}): {result[:_LONGEST]}"
