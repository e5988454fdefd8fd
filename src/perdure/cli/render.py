"""JSON data as lines for people to read."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from perdure._threads.data import TYPE
from perdure.cli.terminal import Line, Part, lines_of, visible

_STYLES = {
    "done": "green",
    "paused": "yellow",
    **dict.fromkeys(("pending", "new"), "dim"),
    **dict.fromkeys(("queued", "running"), "cyan"),
}
_MARKS = {"done": "✓", "paused": "?", "error": "✗", "pending": "·"}
_SHORT = 72  # a value that fits in this many characters stays on one line
_GLANCE = 400  # no screen is wider


def status(name: str, width: int = 0) -> Part:
    return (name.ljust(width), _STYLES.get(name, "red"))


def mark(name: str) -> tuple[str, str]:
    return (_MARKS[name], _STYLES.get(name, "red"))


def local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"


def command(*words: str) -> str:
    """A `perdure` command line that is safe to paste."""
    return " ".join(["perdure", *map(quoted, words)])


def quoted(word: str) -> str:
    if visible(word) == word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def compact(data: Any) -> str:
    if _is_message(data):
        return _message(data)
    if isinstance(data, list):
        return f"[{', '.join(map(compact, data))}]"
    if not isinstance(data, dict):
        return json.dumps(data, ensure_ascii=False)
    fields = ", ".join(f"{key}: {compact(item)}" for key, item in data.items() if key != TYPE)
    return f"{_class_name(data)}({fields})" if TYPE in data else f"{{{fields}}}"


def glance(result: Any) -> str:
    """What a task returned, for a single line."""
    if isinstance(result, dict) and list(result) == ["messages"]:
        messages = result["messages"]
        messages = messages if isinstance(messages, list) else [messages]
        if messages and all(map(_is_message, messages)):
            return "; ".join(map(compact, messages))[:_GLANCE]
    return "" if result is None else compact(result)[:_GLANCE]


def block(data: Any, indent: str = "  ") -> Iterator[Line]:
    """The whole of a value, as an outline."""
    if isinstance(data, dict) and data and not _is_message(data):
        if TYPE in data:
            yield [indent, (_class_name(data), "magenta")]
        for key, item in data.items():
            if key != TYPE:
                yield from _entry((f"{key}:", "cyan"), item, indent)
    elif isinstance(data, list) and data:
        for item in data:
            yield from _entry(("-", "dim"), item, indent)
    else:
        text = data if isinstance(data, str) and data else compact(data)
        yield from ([indent, line] for line in lines_of(text))


def _entry(label: Part, item: Any, indent: str) -> Iterator[Line]:
    text = compact(item)
    if isinstance(item, str):
        fits = "\n" not in item
    elif isinstance(item, list):
        fits = len(text) <= _SHORT and not any(map(_is_message, item))
    else:
        fits = len(text) <= _SHORT or not isinstance(item, dict) or _is_message(item)
    first, *rest = lines_of(text) if fits and _is_message(item) else [text if fits else ""]
    yield [indent, label, f" {first}" if fits else ""]
    yield from ([indent, "  ", line] for line in rest)
    if not fits:
        yield from block(item, indent + "  ")


def _class_name(data: dict[str, Any]) -> str:
    return str(data[TYPE]).partition(":")[2] or str(data[TYPE])


def _is_message(data: Any) -> bool:
    return (
        isinstance(data, dict)
        and str(data.get(TYPE)).startswith("langchain_core.messages.")
        and {"type", "content"} <= data.keys()
    )


def _message(message: dict[str, Any]) -> str:
    content = message["content"]
    said = [content if isinstance(content, str) else compact(content)] if content else []
    for call in message.get("tool_calls") or ():
        said.append(f"calls {call.get('name')}({compact(call.get('args'))[1:-1]})")
    name = f" {message['name']}" if message.get("name") else ""
    return f"{message['type']}{name}: {' '.join(said)}"
