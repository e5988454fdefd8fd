"""The states of a tool-calling agent."""

from collections.abc import Sequence
from dataclasses import field, make_dataclass
from types import new_class
from typing import Annotated, Any, NotRequired

from langchain_core.messages import AnyMessage, BaseMessage
from pydantic import BaseModel, create_model
from typing_extensions import TypedDict, TypeVar

from perdure._langchain.messages import add_messages
from perdure._model.managed import RemainingSteps
from perdure._plan.schema import annotations_of

StructuredResponse = dict[str, Any] | BaseModel
"""What an agent with a `response_format` returns under `structured_response`."""
StructuredResponseSchema = dict[str, Any] | type[BaseModel]
"""The `response_format` of `create_react_agent`: a JSON Schema, or a pydantic class."""

MODEL_INPUT = "llm_input_messages"  # what a pre-model hook wants the model to see instead


class AgentState(TypedDict):
    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: NotRequired[RemainingSteps]


class AgentStatePydantic(BaseModel):
    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: RemainingSteps = 25


class AgentStateWithStructuredResponse(AgentState):
    structured_response: StructuredResponse


class AgentStateWithStructuredResponsePydantic(AgentStatePydantic):
    structured_response: StructuredResponse | None = None


StateSchema = TypeVar("StateSchema", bound=AgentState | AgentStatePydantic)
"""The type of an agent's state, which has at least `messages` and `remaining_steps`."""
StateSchemaType = type[StateSchema]
"""The `state_schema` of `create_react_agent`: the class of the agent's state."""


def checked_schema(schema: Any, structured: bool) -> Any:
    standard = AgentStateWithStructuredResponse if structured else AgentState
    if schema is None:
        return standard
    if missing := set(standard.__annotations__).difference(annotations_of(schema) or ()):
        raise ValueError(
            f"Missing required key(s) {missing} in state_schema. "
            f"Add them, or subclass {standard.__name__}."
        )
    return schema


def with_model_input(schema: Any) -> Any:
    """`schema`, and the key that only a pre-model hook writes and only the model reads."""
    name, hint = "CallModelInputSchema", list[AnyMessage]
    if issubclass(schema, BaseModel):
        fields: dict[str, Any] = {MODEL_INPUT: (hint, [])}
        return create_model(name, __base__=schema, **fields)
    if (params := getattr(schema, "__dataclass_params__", None)) is not None:
        added: Any = (MODEL_INPUT, hint, field(default_factory=list, kw_only=True))
        return make_dataclass(name, [added], bases=(schema,), frozen=params.frozen)
    body = {"__annotations__": {MODEL_INPUT: hint}, "__module__": __name__}
    return new_class(name, (schema,), exec_body=lambda namespace: namespace.update(body))
