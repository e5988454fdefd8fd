"""`output_schema`: asks for JSON of a shape, finds it in a reply, and validates it."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableSequence
from langchain_core.tools import BaseTool
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from perdure._langchain.model_call.clients import with_each_fallback
from perdure._langchain.model_call.requests import tool_name
from perdure._langchain.schemas import readable
from perdure._model.errors import PerdureError
from perdure._model.ids import digest
from perdure._model.json_answers import final_answer
from perdure._model.json_schemas import checked, located, misfits, request_for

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
            self.json = checked(dict(given))
            return
        try:
            self._adapter = TypeAdapter(readable(given))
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
        return request_for(self.json)

    @property
    def _title(self) -> str:
        return tool_name(str(self.json.get("title", "answer")))

    @property
    def _named(self) -> dict[str, Any] | None:
        """The schema as providers take it, if they do: they want an object."""
        is_object = self.json.get("type") == "object" and "properties" in self.json
        return {**self.json, "title": self._title} if is_object else None

    def bound_to(self, model: Any) -> Any:
        """`model` with its provider's structured output switched on, if it has any."""
        return with_each_fallback(model, self._bound_to) if self._named else model

    def _bound_to(self, chat: Any) -> Any:
        with suppress(NotImplementedError, AttributeError, KeyError):
            # The chain's parser is left out: a reply that fails is wanted, and so is its usage.
            raw = chat.with_structured_output(self._named, include_raw=True).first.steps__["raw"]
            return raw.first if isinstance(raw, RunnableSequence) else raw
        return chat

    def tool_beside(self, tools: Sequence[BaseTool]) -> dict[str, Any] | None:
        """A tool that takes the result, for a call in which the model may also use others."""
        if self._named is None or any(one.name == self._title for one in tools):
            return None
        told = "Give your final answer. Call it alone, and last."
        function = {"name": self._title, "description": told, "parameters": self.json}
        return {"type": "function", "function": function}

    def as_text(self, reply: AIMessage) -> AIMessage:
        """With a result that came as a call of a tool with the schema's name as its text."""
        if [call["name"] for call in reply.tool_calls] != [self._title] or reply.invalid_tool_calls:
            return reply
        text = json.dumps(reply.tool_calls[0]["args"], ensure_ascii=False)
        return reply.model_copy(update={"content": text, "tool_calls": [], "additional_kwargs": {}})

    def find(self, text: str) -> Any:
        """The final answer in `text`, as data. Raises `ValueError` with what is wrong."""
        return final_answer(text, self._problem_of)

    def _problem_of(self, data: Any) -> str:
        try:
            self.parse(data)
        except ValidationError as error:
            return "\n".join(located(fault["loc"], fault["msg"]) for fault in error.errors())
        except ValueError as error:
            return str(error) or repr(error)
        return ""

    def parse(self, data: Any) -> Any:
        if self._adapter is not None:
            return self._adapter.validate_json(json.dumps(data))
        if problems := misfits(self.json, data):
            raise ValueError(problems)
        return data


_of_class = lru_cache(maxsize=256)(OutputSchema)
