"""Field paths, which pick the texts of a value to embed: `a.b`, `a[0]`, `a[*].b`, `{a,b}`, `$`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_TOKEN = re.compile(r"\[[^\]]*\]?|\{(?:[^{}]|\{[^{}]*\})*\}?|[^.\[{]+")


def tokenize_path(path: str) -> list[str]:
    """Splits the path of an indexed field, such as `"parts[*].text"`, into its parts."""
    return _TOKEN.findall(path)


def get_text_at_path(obj: Any, path: str | list[str]) -> list[str]:
    """The text of each part of `obj` that the path reaches. Containers read as JSON."""
    if not path or path == "$":
        return [_json(obj)]
    parts = _reach(obj, tokenize_path(path) if isinstance(path, str) else path)
    return [
        _json(part) if isinstance(part, Mapping | list | tuple) else str(part)
        for part in parts
        if part is not None
    ]


def _reach(start: Any, tokens: list[str]) -> list[Any]:
    parts = [start]
    for token in tokens:
        parts = [inner for part in parts for inner in _step(part, token)]
    return parts


def _step(part: Any, token: str) -> Iterator[Any]:
    if isinstance(part, list | tuple):
        if token in ("*", "[*]"):
            yield from part
        elif token.startswith("["):
            with suppress(ValueError, IndexError):
                yield part[int(token[1:-1])]
    elif isinstance(part, Mapping):
        if token == "*":
            yield from part.values()
        elif token.startswith("{"):
            for choice in filter(str.strip, token[1:-1].split(",")):
                yield from _reach(part, tokenize_path(choice.strip()))
        elif token in part:
            yield part[token]


def _json(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True, ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
