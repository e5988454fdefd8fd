"""The parts of A2A's messages and artifacts, to and from a graph's values."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from a2a.helpers import get_data_parts, get_text_parts, new_data_part
from a2a.types import Message, Part
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError

from perdure._core.answers import is_map
from perdure._model.json_schemas import misfits
from perdure.server.protocols.jobs import Question
from perdure.server.protocols.offers import Offer, reply_in
from perdure.server.wire import Json


def input_in(message: Message, offer: Offer) -> Any:
    """Data is the graph's input. Text and files are a message, or else its one text field."""
    data, fields = get_data_parts(message.parts), offer.fields
    said = [part for part in message.parts if not part.HasField("data")]
    if fields is None:
        return _sole_value(message)
    if not all(isinstance(one, dict) for one in data):
        raise InvalidParamsError(f"A data part must be an object with {', '.join(fields)}.")
    input = {key: value for one in data for key, value in one.items()}
    if said and "messages" in fields:
        is_text = len(said) == 1 and said[0].HasField("text")
        new = {"role": "user", "content": said[0].text if is_text else [*map(_block, said)]}
        earlier = input.get("messages", [])
        return {**input, "messages": [*earlier, new] if isinstance(earlier, list) else earlier}
    if said:
        field, texts = text_field(offer), get_text_parts(said)
        if field is None or field in input or len(texts) < len(said):
            raise ContentTypeNotSupportedError(
                f"{offer.name} takes a data part, which may have: {', '.join(fields)}."
            )
        input[field] = "\n".join(texts)
    return input


def text_field(offer: Offer) -> str | None:
    fields = offer.fields or {}
    names = offer.input.get("required") or list(fields)
    return names[0] if len(names) == 1 and fields[names[0]].get("type") == "string" else None


def answers_in(message: Message, questions: Sequence[Question]) -> Json:
    """One question takes the message's value. Several take a data part with answers by id."""
    value = _sole_value(message)
    if is_map(value, ()) or (isinstance(value, dict) and any(q.id in value for q in questions)):
        return dict(value)
    if len(questions) != 1:
        ids = ", ".join(question.id for question in questions)
        raise InvalidParamsError(f"Send a data part with an answer under each of the ids {ids}.")
    id, _, schema = questions[0]
    if schema and get_text_parts(message.parts) and misfits(schema, value):
        with suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(value)
    return {id: value}


def _sole_value(message: Message) -> Any:
    data, texts = get_data_parts(message.parts), get_text_parts(message.parts)
    if len(texts) == len(message.parts):
        return "\n".join(texts)
    if len(data) == len(message.parts) == 1 and data[0] is not None:
        return data[0]
    raise ContentTypeNotSupportedError("Send either text or one data part.")


def _block(part: Part) -> Json:
    if part.HasField("text"):
        return {"type": "text", "text": part.text}
    kind = part.media_type.partition("/")[0]
    block = {"type": kind if kind in ("image", "audio", "video") else "file"}
    block["mime_type"] = part.media_type or "application/octet-stream"
    if part.HasField("url"):
        return {**block, "url": part.url}
    return {**block, "base64": b64encode(part.raw).decode()}


def parts_of(output: Any) -> list[Part]:
    """What it says last, and as data all else but the conversation."""
    parts = [_part(block) for block in reply_in(output)]
    if parts and isinstance(output, dict):
        rest = {key: value for key, value in output.items() if key != "messages"}
        return [*parts, new_data_part(rest)] if rest else parts
    return parts or [new_data_part(output)]


def _part(block: Json) -> Part:
    if "text" in block:
        return Part(text=block["text"])
    if "base64" in block:
        return Part(raw=b64decode(block["base64"]), media_type=block.get("mime_type"))
    if "url" in block:
        return Part(url=block["url"], media_type=block.get("mime_type"))
    return new_data_part(block)
