"""What counts as a difference between a record and its replay, and how one is told."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import islice, takewhile, zip_longest
from operator import eq
from typing import Any, Literal

from perdure._model.crossings import Crossing, RecordedCall
from perdure._threads.changes import changes_in, dotted
from perdure._threads.data import TYPE, to_data

DivergenceKind = Literal["model", "tool", "effect", "question", "route", "state"]

# Of a message: what is new in each run, or tells only how it came.
_FLEETING = {
    *(TYPE, "id", "tool_call_id", "response_metadata", "usage_metadata"),
    *("tool_call_chunks", "chunk_position"),
}
_CHANGES, _CONTEXT, _LONGEST = 8, 80, 400  # that are told; and characters around and of each
_WHAT = {
    "model": "the call of the model",
    "tool": "the call of a tool",
    "effect": "the call of an effect",
    "question": "the question",
    "route": "what runs next",
    "state": "the state",
}


@dataclass(frozen=True)
class Divergence:
    """Where a replay first left its record. `str` of it is a readable diff.

    `turn` counts the thread's inputs from 1. A node in a subgraph follows its callers, as in
    "outer/inner". `expected` is the record's and `got` the replay's, both as JSON data. Either is
    None if that side made no such call.
    """

    turn: int
    node: str
    kind: DivergenceKind
    expected: Any
    got: Any

    @property
    def diff(self) -> str:
        """Lines of the record begin with "-", and those of the replay with "+"."""
        if self.expected is None or self.got is None:
            return "\n".join([f"- {_brief(self.expected)}", f"+ {_brief(self.got)}"])
        changes = islice(changes_in([], self.expected, self.got), _CHANGES)
        return "\n".join(line for change in changes for line in _told(change))

    def __str__(self) -> str:
        return (
            f"In turn {self.turn}, at node {self.node!r}, {_WHAT[self.kind]} differs.\n{self.diff}"
        )


def comparable(value: Any) -> Any:
    return _without_fleeting(to_data(value))


def _without_fleeting(data: Any) -> Any:
    if type(data) is list:
        return [*map(_without_fleeting, data)]
    if type(data) is not dict:
        return data
    if (
        str(data.get(TYPE)).startswith("langchain_core.messages")
        or {"content", "role"} <= data.keys()
    ):
        data = {k: v for k, v in data.items() if k not in _FLEETING and (v or k == "content")}
        data |= {"type": "ai"} if data.get("type") == "AIMessageChunk" else {}
    elif data.get("type") == "tool_call" or data.get("kind") == "approval":
        data = {key: item for key, item in data.items() if key != "id"}
    return {key: _without_fleeting(item) for key, item in data.items()}


def is_same(old: Any, new: Any) -> bool:
    with suppress(Exception):  # an array has no one answer
        if type(old) is type(new) and old == new:
            return True
    if type(old) is type(new) is list:
        return len(old) == len(new) and all(map(is_same, old, new))
    return bool(comparable(old) == comparable(new))


def is_same_call(recorded: RecordedCall, made: Crossing) -> bool:
    if recorded.kind != "model":
        return recorded.name == made.name and is_same(recorded.request, made.request)
    if not is_same([*recorded.messages], [*made.messages]):
        return False
    if _is_double(recorded, made):
        return True
    return is_same(
        [recorded.name, recorded.request, [*recorded.tools]], [*made[1:3], [*made.tools]]
    )


def _is_double(one: RecordedCall | Crossing, other: RecordedCall | Crossing) -> bool:
    """Whether one of the two is a test's fake, which has neither the other's tools nor its name."""
    kinds = [str(call.request.get("_type")) for call in (one, other)]
    is_fake = not (one.name and other.name) or any("fake" in k or k == "scripted" for k in kinds)
    return kinds[0] != kinds[1] and is_fake


def described(call: RecordedCall | Crossing, beside: RecordedCall | Crossing | None = None) -> Any:
    if call.kind == "question":
        return comparable({key: value for key, value in call.request.items() if value is not None})
    if call.kind != "model":
        return {"name": call.name, "args": comparable(call.request)}
    if beside is not None and _is_double(call, beside):
        return comparable({"messages": call.messages})
    asked = {"model": call.name, "parameters": call.request, "tools": call.tools}
    return comparable({"messages": call.messages, **asked})


def _told(change: dict[str, Any]) -> Iterator[str]:
    if path := dotted(change["path"]):
        yield f"{path}:"
    before, after = change.get("before"), change.get("after")
    if isinstance(before, str) and isinstance(after, str):
        yield from islice(_changed_lines(before.split("\n"), after.split("\n")), 2 * _CHANGES)
        return
    yield from [f"- {_brief(before)}"] * ("before" in change)
    yield from [f"+ {_brief(after)}"] * ("after" in change)


def _changed_lines(old: list[str], new: list[str]) -> Iterator[str]:
    for kind, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        pairs = zip_longest(old[start:end], new[new_start:new_end]) if kind != "equal" else ()
        for was, now in pairs:
            alike = takewhile(bool, map(eq, was or "", now or ""))
            skipped = max(sum(alike) - _CONTEXT, 0)
            for sign, line in (("-", was), ("+", now)):
                if line is not None:
                    yield f"{sign} {'…' * bool(skipped)}{_clipped(line[skipped:])}"


def _brief(data: Any) -> str:
    return "(nothing)" if data is None else _clipped(json.dumps(data, ensure_ascii=False))


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
