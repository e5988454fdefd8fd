"""`output_schema`: asks for JSON of a shape, finds it in a reply, and validates it."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from langchain_core.messages import AIMessage
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from perdure._model.errors import PerdureError
from perdure._model.ids import digest

_MOST_TRIES = 200  # places in one reply where JSON might begin
_seen: dict[tuple[str, str], OutputSchema] = {}  # also the types that have no importable name


class OutputValidationError(PerdureError, ValueError):
    """No reply fitted the schema. `raw` is the last one."""

    def __init__(self, message: str, raw: str = "") -> None:
        super().__init__(message)
        self.raw = raw


class OutputSchema:
    """A type that pydantic can validate, or a JSON Schema."""

    def __init__(self, given: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None
        self._where = ""
        if isinstance(given, Mapping):
            self.json = _checked(dict(given))
            return
        try:
            self._adapter = TypeAdapter(given)
            self.json = self._adapter.json_schema()
        except (PydanticUserError, SyntaxError) as error:
            raise TypeError(
                "output_schema must be a pydantic model, a dataclass, a TypedDict, a type such as "
                f"list[str] or a JSON Schema, not {given!r:.100}."
            ) from error
        is_class = isinstance(given, type)
        self._where = f"{given.__module__}:{given.__qualname__}" if is_class else repr(given)

    @classmethod
    def of(cls, given: Any) -> OutputSchema:
        """Remembers those of classes, since making one takes longer than a step."""
        return _of_class(given) if isinstance(given, type) else cls(given)

    def stored(self) -> dict[str, str]:
        """What another process needs to go on with it."""
        text = json.dumps(self.json)
        if self._adapter is not None:
            _seen[self._where, digest(text)] = self
        return {"type": self._where, "json": text}

    @classmethod
    def restored(cls, stored: Mapping[str, str]) -> OutputSchema:
        """With its type if this process has that, and otherwise as a JSON Schema."""
        if known := _seen.get((stored["type"], digest(stored["json"]))):
            return known
        module, _, path = stored["type"].partition(":")
        found: Any = sys.modules.get(module)  # stored data never causes an import
        for name in path.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        with suppress(TypeError):
            if isinstance(found, type) and (typed := cls(found)).stored() == stored:
                return typed
        return cls(json.loads(stored["json"]))

    @property
    def request(self) -> str:
        return (
            f"Give your final answer as JSON alone, fitting this schema:\n{json.dumps(self.json)}"
        )

    @property
    def _title(self) -> str:
        return re.sub(r"[^\w-]", "_", str(self.json.get("title", "answer")), flags=re.A)[:64]

    def bound_to(self, chat: Any) -> Any:
        """`chat` with its provider's structured output switched on, if it has any."""
        if self.json.get("type") == "object" and "properties" in self.json:
            with suppress(NotImplementedError, AttributeError, KeyError):
                named = {**self.json, "title": self._title}
                # The chain's parser is left out: a reply that fails is wanted, and so is its usage.
                return chat.with_structured_output(named, include_raw=True).first.steps__["raw"]
        return chat

    def as_text(self, reply: AIMessage) -> AIMessage:
        """Some providers give structured output as a call of a tool with the schema's name."""
        if [call["name"] for call in reply.tool_calls] != [self._title]:
            return reply
        text = json.dumps(reply.tool_calls[0]["args"], ensure_ascii=False)
        return reply.model_copy(update={"content": text, "tool_calls": [], "additional_kwargs": {}})

    def find(self, text: str) -> Any:
        """The last JSON in `text` that fits, as data. Raises `ValueError` with what is wrong."""
        problems = []
        for data in reversed(list(json_in(text))):
            try:
                self.parse(data)
            except ValueError as error:
                problems.append((len(json.dumps(data)), _problem(error)))
            else:
                return data
        raise ValueError(max(problems)[1] if problems else "The reply holds no valid JSON.")

    def parse(self, data: Any) -> Any:
        if self._adapter is not None:
            return self._adapter.validate_json(json.dumps(data))
        if problems := misfits(self.json, data):
            raise ValueError(problems)
        return data


_of_class = lru_cache(maxsize=256)(OutputSchema)


def json_in(text: str) -> Iterator[Any]:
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


def _problem(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    return "\n".join(_line(fault["loc"], fault["msg"]) for fault in error.errors())


def _line(path: Any, message: str) -> str:
    return f"{'.'.join(map(str, path))}: {message}" if path else message


def misfits(schema: dict[str, Any], data: Any) -> str:
    """How `data` differs from a JSON Schema. Empty if it fits."""
    from jsonschema.validators import validator_for
    from referencing import Registry

    validator = validator_for(schema)(schema, registry=Registry())  # which fetches no $ref
    return "\n".join(_line(e.absolute_path, e.message) for e in validator.iter_errors(data))


def _checked(schema: dict[str, Any]) -> dict[str, Any]:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    try:
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"output_schema is no valid JSON Schema: {error.message}") from None
    return schema
