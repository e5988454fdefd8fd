"""Asks for JSON that fits a JSON Schema, and validates it."""

from __future__ import annotations

import json
from typing import Any


def request_for(schema: dict[str, Any]) -> str:
    return f"Give your final answer as JSON alone, fitting this schema:\n{json.dumps(schema)}"


def located(path: Any, message: str) -> str:
    return f"{'.'.join(map(str, path))}: {message}" if path else message


def misfits(schema: dict[str, Any], data: Any) -> str:
    """How `data` differs from a JSON Schema. Empty if it fits."""
    from jsonschema.validators import validator_for
    from referencing import Registry

    validator = validator_for(schema)(schema, registry=Registry())  # which fetches no $ref
    return "\n".join(located(e.absolute_path, e.message) for e in validator.iter_errors(data))


def checked(schema: dict[str, Any]) -> dict[str, Any]:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    try:
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"output_schema is no valid JSON Schema: {error.message}") from None
    return schema
