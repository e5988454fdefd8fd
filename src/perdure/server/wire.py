"""JSON as clients send it and expect it."""

from __future__ import annotations

import dataclasses
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import msgspec

from perdure._model.control import Interrupt, Send
from perdure._model.secrets import holds_password, looks_secret
from perdure._threads import inspection
from perdure._threads.data import to_data
from perdure.server.auth import User
from perdure.server.errors import Refused
from perdure.server.settings import MAX_DEPTH, MAX_VALUES

Json = dict[str, Any]

_DEEPEST = 200
_NO_MARKS = bytes(set(range(256)) - set(b',[{"'))


def parse(body: bytes) -> Any:
    """A request's body as plain data: no NaN, no broken text, and within the limits."""
    if _count_values(body) > MAX_VALUES and _count_values(_without_text(body)) > MAX_VALUES:
        raise Refused(422, f"The body has more than {MAX_VALUES:,} values. Send less at a time.")
    try:
        data = msgspec.json.decode(body.removeprefix(BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refused(422, f"The body is not valid JSON in UTF-8: {error}") from None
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


def dumps(value: Any) -> bytes:
    return msgspec.json.encode(plain(value))


def plain(value: Any, depth: int = 0) -> Any:
    """Messages, models and dataclasses become their fields, with no mark of their class."""
    kind = type(value)
    if value is None or kind is bool or kind is float or (kind is str and value.isascii()):
        return value
    if depth > _DEEPEST:
        return "..."
    if kind is dict:
        return {_key(key): plain(item, depth + 1) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [plain(item, depth + 1) for item in value]
    simpler = _simpler(value)
    return to_data(value) if simpler is value else plain(simpler, depth + 1)


def _key(key: Any) -> str:
    name = plain(key)
    return name if type(name) is str else msgspec.json.encode(name).decode()


def _simpler(value: Any) -> Any:
    if isinstance(value, User):
        return {"identity": value.identity}  # the rest may be credentials
    if isinstance(value, Interrupt):
        schema = {"response_schema": value.response_schema} if value.response_schema else {}
        return {"value": value.value, "id": value.id, **schema}
    if isinstance(value, Send):
        return {"node": value.node, "input": value.arg}
    if isinstance(value, BaseException):
        return failure(value)
    if isinstance(value, Enum):
        return value.value
    if hasattr(type(value), "__pydantic_fields_set__"):
        try:
            return value.model_dump()
        except Exception:  # the user's serializer
            return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, list | tuple) else value


def failure(error: BaseException) -> Json:
    return {"error": type(error).__name__, "message": to_data(str(error))}


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: without_secrets(v) for k, v in value.items() if not _is_secret([k, v])}
    if isinstance(value, list):
        return [without_secrets(item) for item in value if not _is_secret(item)]
    return value


def _is_secret(item: Any) -> bool:
    """A URL with a password, or a name and its value: an entry, or a pair such as a header."""
    match item:
        case [str(name), value]:
            return looks_secret(name) or holds_password(value)
    return holds_password(item)


def moment(seconds: float | None) -> str | None:
    return None if seconds is None else inspection.moment(seconds)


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
