"""The JSON of a request and of its reply."""

from __future__ import annotations

import json
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from perdure.server.bounds import Bounded, Items, at_most, up_to

Json = dict[str, Any]
Status = Literal["completed", "deferred", "limit_reached", "failed"]

PROVIDER_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}

THINKING_FIELDS = ("type", "thinking", "signature", "data")

Id = Annotated[str, Field(min_length=1, max_length=512)]
_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]{1,200}$")]
_HeaderValue = Annotated[str, Field(pattern=r"^[\t -~]*$", max_length=16_384)]
# They say where a request goes and where it ends, which is not the caller's to choose.
_OUR_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "expect")


class _Exact(Bounded):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


class Model(_Exact):
    provider: Literal["openai", "anthropic"]
    name: Id
    api_key: SecretStr
    base_url: str | None = None

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr) -> SecretStr:
        text = key.get_secret_value()
        if not (0 < len(text) <= 16_384 and all("!" <= character <= "~" for character in text)):
            raise ValueError("give this request's own key, in printable ASCII without spaces")
        return key

    @property
    def url(self) -> str:
        return PROVIDER_URLS[self.provider] if self.base_url is None else self.base_url


class Http(_Exact):
    url: str
    headers: Annotated[dict[_HeaderName, _HeaderValue] | None, at_most(100)] = Field(
        default=None, repr=False
    )

    @field_validator("headers")
    @classmethod
    def _none_of_ours(cls, headers: dict[str, str] | None) -> dict[str, str] | None:
        if ours := [name for name in headers or () if name.lower() in _OUR_HEADERS]:
            raise ValueError(f"the server sets {ours[0]} itself; leave it out")
        return headers


class Tool(_Exact):
    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    description: str | None = None
    parameters: Json | None = None
    effect: Literal["read", "write"] | None = None
    http: Http | None = None

    @property
    def endpoint(self) -> Http | None:
        """Where the server calls it. Only what is declared a read is ever called."""
        return self.http if self.effect == "read" else None


class Limits(_Exact):
    steps: int = Field(default=8, ge=1, le=1000, description="Model calls.")
    tool_calls: int = Field(default=20, ge=0, le=1000)
    tokens: int | None = Field(default=None, ge=1)
    seconds: float = Field(default=60, gt=0, le=3600)


class Function(BaseModel):
    name: Id
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        return json.dumps(given) if isinstance(given, dict) else given  # as `deferred` gives them


class Call(BaseModel):
    id: Id
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    """In OpenAI's chat format. Its other fields are ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Json] | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: Id | None = None
    thinking_blocks: Items[Json] | None = None  # Anthropic's, as a reply's `messages` gave them

    @model_validator(mode="before")
    @classmethod
    def _result_as_text(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and given.get("role") == "tool" and "content" in given):
            return given
        content = given["content"]
        parts = content if isinstance(content, list) and content else [None]
        if isinstance(content, str) or all(map(_is_text_part, parts)):
            return given
        return {**given, "content": json.dumps(content, ensure_ascii=False)}

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a tool message, and no other, has a tool_call_id")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message has tool_calls")
        return self

    def to_json(self) -> Json:
        return {"role": self.role, "content": None, **self.model_dump(exclude_none=True)}


class LoopRequest(_Exact):
    turn_id: Id = Field(description="The caller's id for this turn, the same on a retry.")
    model: Model
    prompt: str | None = Field(default=None, description="The system prompt.")
    history: Annotated[list[Message], up_to(100_000)] = Field(default=[])
    tools: Annotated[list[Tool], up_to(512)] = Field(default=[])
    limits: Limits = Limits()
    output_schema: Json | None = None
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _without_nulls({**given, "limits": _without_nulls(given.get("limits"))})

    @field_validator("history")
    @classmethod
    def _every_call_has_one_answer(cls, history: list[Message]) -> list[Message]:
        waiting: list[str] = []
        for n, message in enumerate(history):
            if message.tool_call_id in waiting:
                waiting.remove(str(message.tool_call_id))
            elif message.role == "tool":
                raise ValueError(
                    f"message {n} answers the call {message.tool_call_id!r}, which is unknown or "
                    f"already answered. The open calls are {waiting}"
                )
            elif waiting:
                break
            else:
                waiting = [call.id for call in message.tool_calls or ()]
                _check_distinct(waiting, f"message {n} has two calls with the id")
        if waiting:
            raise ValueError(
                f"the calls {waiting} are unanswered. Follow the assistant's message with "
                '{"role": "tool", "tool_call_id": ..., "content": ...} for each'
            )
        return history

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[Tool]) -> list[Tool]:
        _check_distinct([tool.name for tool in tools], "two tools are named")
        return tools

    @field_validator("output_schema")
    @classmethod
    def _names_its_draft(cls, schema: Json | None) -> Json | None:
        """The rest of its check may take long, and is left to `schemas`."""
        if schema is not None and not isinstance(schema.get("$schema", ""), str):
            raise ValueError("$schema must be text")
        return schema

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (self.prompt or self.history):
            raise ValueError("give a history, a prompt or both")
        return self


def _is_text_part(part: Any) -> bool:
    """A row of data may have a `type` too."""
    if not (isinstance(part, dict) and part.keys() <= {"type", "text", "cache_control"}):
        return False
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def _without_nulls(given: Any) -> Any:
    return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


def _check_distinct(names: list[str], problem: str) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"{problem} {name!r}")


class Deferred(BaseModel):
    call_id: str
    name: str
    arguments: Json
    idempotency_key: str


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    steps: int = 0
    tool_calls: int = 0


class LoopError(BaseModel):
    code: str
    message: str


class LoopReply(BaseModel):
    run_id: str
    status: Status
    output: Any
    messages: list[Json]
    deferred: list[Deferred]
    usage: Usage
    error: LoopError | None
