"""A question as an elicitation's form, which has only flat fields, and the form as its answer."""

from __future__ import annotations

from typing import Any

import msgspec

from perdure.server import wire
from perdure.server.errors import Refused
from perdure.server.protocols.jobs import Question
from perdure.server.wire import Json

_FIELD = "answer"
_PLAIN = ("string", "number", "integer", "boolean")
_FORMATS = ("email", "uri", "date", "date-time")  # clients refuse a form with any other


def form_of(question: Question) -> Json:
    schema = question.schema or {"type": "string"}
    if fields := _fields(schema):
        return {"type": "object", "properties": fields, "required": schema.get("required", [])}
    as_json = {"type": "string", "description": f"JSON that fits {wire.text(schema)}"}
    field = _flat(schema, schema) or as_json
    return {"type": "object", "properties": {_FIELD: field}, "required": [_FIELD]}


def answer_in(question: Question, content: Json) -> Any:
    schema = question.schema or {"type": "string"}
    if _fields(schema):
        return content
    if _FIELD not in content:
        raise Refused(422, f"The form's field {_FIELD!r} is missing.")
    if _flat(schema, schema):
        return content[_FIELD]
    try:
        return msgspec.json.decode(content[_FIELD])
    except (msgspec.DecodeError, TypeError, RecursionError):
        raise Refused(422, f"The answer must be JSON that fits {wire.text(schema)}.") from None


def _fields(schema: Json) -> Json:
    """Empty unless each property can be a field."""
    fields = {name: _flat(one, schema) for name, one in schema.get("properties", {}).items()}
    return fields if all(fields.values()) else {}


def _flat(field: Any, root: Json) -> Json | None:
    if not isinstance(field, dict):
        return None
    options = [one for one in field.get("anyOf", ()) if one != {"type": "null"}]
    if len(options) == 1:
        field = {**options[0], **{key: field[key] for key in field.keys() - {"anyOf"}}}
    field = {**root.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], {}), **field}
    kind = field.get("type")
    if not (kind in _PLAIN or (kind == "array" and _are_choices(field.get("items")))):
        return None
    return {
        key: value
        for key, value in field.items()
        if key not in ("$ref", "$defs") and value is not None
        if key != "format" or value in _FORMATS
    }


def _are_choices(items: Any) -> bool:
    match items:
        case {"type": "string", "enum": _} | {"anyOf": [{"const": str(), "title": _}, *_]}:
            return True
    return False
