"""The types of what streams yield, for type checkers."""

from typing import Any, Generic, Literal, NotRequired, TypedDict

from typing_extensions import TypeAliasType, TypeVar

from perdure._model.control import Interrupt

StateT = TypeVar("StateT", default=Any)
OutputT = TypeVar("OutputT", default=Any)

All = Literal["*"]
Checkpointer = Any
StreamMode = Literal[
    "values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools"
]


class TaskPayload(TypedDict):
    id: str
    name: str
    input: Any
    triggers: tuple[str, ...]
    metadata: NotRequired[dict[str, Any]]


class TaskResultPayload(TypedDict):
    id: str
    name: str
    error: Any
    interrupts: list[dict[str, Any]]
    result: dict[str, Any]


class CheckpointTask(TypedDict):
    id: str
    name: str
    error: NotRequired[str]
    result: NotRequired[Any]
    interrupts: NotRequired[tuple[dict[str, Any], ...]]
    state: Any


class CheckpointPayload(TypedDict, Generic[StateT]):
    config: dict[str, Any]
    parent_config: dict[str, Any] | None
    metadata: dict[str, Any]
    values: StateT
    next: list[str]
    tasks: list[CheckpointTask]


class DebugPayload(TypedDict, Generic[StateT]):
    step: int
    timestamp: str
    type: Literal["checkpoint", "task", "task_result"]
    payload: CheckpointPayload[StateT] | TaskPayload | TaskResultPayload


class ToolsPayload(TypedDict):
    event: Literal["tool-started", "tool-output-delta", "tool-finished", "tool-error"]
    tool_call_id: str
    tool_name: NotRequired[str]
    input: NotRequired[dict[str, Any]]
    delta: NotRequired[Any]
    output: NotRequired[Any]
    message: NotRequired[str]


class _Part(TypedDict):
    ns: tuple[str, ...]


class ValuesStreamPart(_Part, Generic[OutputT]):
    type: Literal["values"]
    data: OutputT
    interrupts: tuple[Interrupt[Any], ...]


class UpdatesStreamPart(_Part):
    type: Literal["updates"]
    data: dict[str, Any]


class MessagesStreamPart(_Part):
    type: Literal["messages"]
    data: tuple[Any, dict[str, Any]]


class CustomStreamPart(_Part):
    type: Literal["custom"]
    data: Any


class CheckpointStreamPart(_Part, Generic[StateT]):
    type: Literal["checkpoints"]
    data: CheckpointPayload[StateT]


class TasksStreamPart(_Part):
    type: Literal["tasks"]
    data: TaskPayload | TaskResultPayload


class DebugStreamPart(_Part, Generic[StateT]):
    type: Literal["debug"]
    data: DebugPayload[StateT]


class ToolsStreamPart(_Part):
    type: Literal["tools"]
    data: ToolsPayload


StreamPart = TypeAliasType(
    "StreamPart",
    ValuesStreamPart[OutputT]
    | UpdatesStreamPart
    | MessagesStreamPart
    | CustomStreamPart
    | CheckpointStreamPart[StateT]
    | TasksStreamPart
    | DebugStreamPart[StateT]
    | ToolsStreamPart,
    type_params=(StateT, OutputT),
)
