"""Any text, in a form that every database can hold and index."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

# Bytes of a namespace or a task's key, and of a signal's name. Postgres indexes 2,704 in all.
_PART, SIGNAL_NAME = 1000, 64

MARK = "\x1b"  # begins what is escaped
_UNSAFE = re.compile("[\x00\x1b\ud800-\udfff]")
_ESCAPED = re.compile("\x1b([0-9a-f]{4})")


def escape(text: str) -> str:
    """Databases hold neither NUL nor lone surrogates in text."""
    return _UNSAFE.sub(lambda m: f"\x1b{ord(m[0]):04x}", text) if not text.isprintable() else text


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda m: chr(int(m[1], 16)), text) if MARK in text else text


def each(change: Callable[[str], str], values: Sequence[Any]) -> list[Any]:
    return [change(value) if isinstance(value, str) else value for value in values]


def indexed(text: str, most: int = _PART) -> tuple[str, str | None]:
    """What an index holds of `text` and, if that is only a digest, the whole of it."""
    text = escape(text)
    if len(text) <= most // 4 or len(text.encode()) <= most:
        return text, None
    return f"\x1b#{sha256(text.encode()).hexdigest()[:48]}", text


def short(text: str, most: int = _PART) -> str:
    return indexed(text, most)[0]
