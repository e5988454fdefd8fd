"""JSON as clients send it and expect it."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Iterable
from typing import Any

import msgspec

from perdure._threads import inspection
from perdure.server.errors import Refused
from perdure.server.settings import MAX_DEPTH, MAX_VALUES

Json = dict[str, Any]

_NO_MARKS = bytes(set(range(256)) - set(b',[{"'))


class NoJson(Refused):
    """As opposed to JSON that is beyond the limits."""


def parse(body: bytes) -> Any:
    """A request's body as plain data: no NaN, no broken text, and within the limits."""
    if _count_values(body) > MAX_VALUES and _count_values(_without_text(body)) > MAX_VALUES:
        raise Refused(422, f"The body has more than {MAX_VALUES:,} values. Send less at a time.")
    try:
        data = msgspec.json.decode(body.removeprefix(BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise NoJson(422, f"The body is not valid JSON in UTF-8: {error}") from None
    level = [data]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for one in level
            if type(one) in (dict, list)
            for item in (one.values() if type(one) is dict else one)
            if type(item) in (dict, list)
        ]
        if not level:
            return data
    raise _too_deep()


def _count_values(json: bytes) -> int:
    """At most. Decoded, a value of 3 bytes can take 70, so they are counted before that."""
    return sum(map(json.count, (b",", b"[", b"{")))


def _without_text(json: bytes) -> bytes:
    """Only the marks that `_count_values` counts, and only those outside strings."""
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NO_MARKS).replace(b'""', b"")
    if marks.count(b'"') > 4 * MAX_VALUES:  # more strings than there may be keys and values
        return marks
    return b"".join(marks.split(b'"')[::2])


def _too_deep() -> Refused:
    return Refused(422, f"The body is nested more than {MAX_DEPTH} levels deep.")


def moment(seconds: float | None) -> str | None:
    """A sleep or the end of a cron may name any datetime at all."""
    return None if seconds is None else inspection.moment(seconds)


def text(data: Any) -> str:
    return msgspec.json.encode(data).decode()


def selected(item: Json, fields: Iterable[str] | None) -> Json:
    """Only these fields. A field with dots in it keeps that part of a nested object."""
    if not fields:
        return item
    parts: dict[str, list[str]] = {}
    for field in fields:
        key, _, rest = field.partition(".")
        parts.setdefault(key, []).append(rest)
    return {
        key: selected(item[key], rests) if all(rests) and type(item[key]) is dict else item[key]
        for key, rests in parts.items()
        if key in item
    }
