"""`ValidationNode`: checks a model's tool calls against schemas, and runs nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool, create_schema_from_function
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel

from perdure._langchain.model_call.tool_calls import is_invalid, judged_calls, refusal_of
from perdure._langchain.pair import FunctionPair
from perdure._langchain.tools.errors import unknown_tool
from perdure._langchain.tools.node import messages_in


class ValidationNode(FunctionPair):
    """Replies to each call with its validated arguments as JSON, or with what is wrong.

    A reply of the second kind has `additional_kwargs["is_error"]`, and its text comes from
    `format_error(error, call, schema)`.
    """

    def __init__(
        self,
        schemas: Sequence[BaseTool | type[BaseModel] | Callable[..., Any]],
        *,
        format_error: Callable[[BaseException, ToolCall, Any], str] | None = None,
        name: str = "validation",
        tags: list[str] | None = None,
    ) -> None:
        super().__init__(self._func, name=name, tags=tags, trace=False)
        self.schemas_by_name: dict[str, Any] = dict(map(_named_schema, schemas))
        self._format_error = format_error or _ask_for_a_fix

    def _func(self, input: Any) -> Any:
        last = messages_in(input, "messages")[-1]
        if not isinstance(last, AIMessage):
            raise ValueError("Last message is not an AIMessage, so it has no calls to validate.")
        replies = [self._reply(call) for call in judged_calls(last)]
        return replies if isinstance(input, list) else {"messages": replies}

    def _reply(self, call: Any) -> ToolMessage:
        def reply(text: str, **marks: bool) -> ToolMessage:
            return ToolMessage(
                text, name=call["name"], tool_call_id=call["id"], additional_kwargs=marks
            )

        if is_invalid(call):
            return refusal_of(call).model_copy(update={"additional_kwargs": {"is_error": True}})
        if (schema := self.schemas_by_name.get(call["name"])) is None:
            return reply(unknown_tool(call["name"], self.schemas_by_name), is_error=True)
        try:
            if issubclass(schema, BaseModel):
                return reply(schema.model_validate(call["args"]).model_dump_json())
            return reply(schema.validate(call["args"]).json())
        except ValueError as error:  # the base of both pydantic versions' errors
            return reply(self._format_error(error, call, schema), is_error=True)


def _ask_for_a_fix(error: BaseException, call: ToolCall, schema: Any) -> str:
    return f"{error!r}\n\nRespond after fixing all validation errors."


def _named_schema(given: Any) -> tuple[str, Any]:
    if isinstance(given, BaseTool):
        if not (isinstance(given.args_schema, type) and is_basemodel_subclass(given.args_schema)):
            raise ValueError(f"Tool {given.name!r} needs a pydantic model as its args_schema.")
        return given.name, given.args_schema
    if not callable(given):
        raise ValueError(
            f"ValidationNode takes pydantic models, tools and functions, not {given!r:.100}."
        )
    is_model = is_basemodel_subclass(given)
    return given.__name__, given if is_model else create_schema_from_function("Validation", given)
