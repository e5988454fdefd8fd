"""Asks for JSON that fits a JSON Schema, finds it in a text, and validates it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_MOST_TRIES = 200  # places in one reply where JSON might begin


def request_for(schema: dict[str, Any]) -> str:
    return f"Give your final answer as JSON alone, fitting this schema:\n{json.dumps(schema)}"


def last_fitting(text: str, problem_of: Callable[[Any], str]) -> Any:
    """The last JSON in `text` that has no problem. Raises `ValueError` with what is wrong."""
    problems = []
    for data in reversed(list(_json_in(text))):
        if not (problem := problem_of(data)):
            return data
        problems.append((len(json.dumps(data)), problem))
    raise ValueError(max(problems)[1] if problems else "The reply holds no valid JSON.")


def _json_in(text: str) -> Iterator[Any]:
    """The whole text if it is JSON, and otherwise each object and array among its words."""
    with suppress(ValueError, RecursionError):
        yield json.loads(re.sub(r"\A\s*```\w*\s|```\s*\Z", "", text))
        return
    decoder, opening, at = json.JSONDecoder(), re.compile(r"[{\[]"), 0
    for _ in range(_MOST_TRIES):
        if (found := opening.search(text, at)) is None:
            return
        try:
            data, at = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            at = max(error.pos, found.end())  # a part of broken JSON is not the answer
        except (ValueError, RecursionError):
            return
        else:
            yield data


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
