"""The types of what streams yield, for type checkers."""

from typing import Any, Generic, Literal, NotRequired, TypedDict

from typing_extensions import TypeAliasType, TypeVar

from perdure._model.control import Interrupt
from perdure._model.generics import StateT

OutputT = TypeVar("OutputT", default=Any)

All = Literal["*"]
"""Every node, as the value of `interrupt_before` or `interrupt_after`."""
Checkpointer = Any
"""The `checkpointer` of `compile`: a saver, or None. In a subgraph, None uses the parent's saver
for each call, True also keeps the state between calls, and False stores nothing."""
StreamMode = Literal[
    "values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools"
]
"""What the chunks of `stream` hold."""


class TaskPayload(TypedDict):
    """The chunk of the stream mode `tasks` that says that a task has started."""

    id: str
    name: str
    input: Any
    triggers: tuple[str, ...]
    metadata: NotRequired[dict[str, Any]]


class TaskResultPayload(TypedDict):
    """The chunk of the stream mode `tasks` that says how a task has ended."""

    id: str
    name: str
    error: Any
    interrupts: list[dict[str, Any]]
    result: dict[str, Any]


class CheckpointTask(TypedDict):
    """A task of a streamed checkpoint, with its result, error or questions."""

    id: str
    name: str
    error: NotRequired[str]
    result: NotRequired[Any]
    interrupts: NotRequired[tuple[dict[str, Any], ...]]
    state: Any


class CheckpointPayload(TypedDict, Generic[StateT]):
    """A chunk of the stream mode `checkpoints`: the state, and what runs next."""

    config: dict[str, Any]
    parent_config: dict[str, Any] | None
    metadata: dict[str, Any]
    values: StateT
    next: list[str]
    tasks: list[CheckpointTask]


class DebugPayload(TypedDict, Generic[StateT]):
    """A chunk of the stream mode `debug`: a checkpoint or a task, with its step and time."""

    step: int
    timestamp: str
    type: Literal["checkpoint", "task", "task_result"]
    payload: CheckpointPayload[StateT] | TaskPayload | TaskResultPayload


class ToolsPayload(TypedDict):
    """A chunk of the stream mode `tools`: a call's start, output, end or error."""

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
    """What `stream(version="v2")` yields for the whole state after a step."""

    type: Literal["values"]
    data: OutputT
    interrupts: tuple[Interrupt[Any], ...]


class UpdatesStreamPart(_Part):
    """What `stream(version="v2")` yields for a node's update, under the node's name."""

    type: Literal["updates"]
    data: dict[str, Any]


class MessagesStreamPart(_Part):
    """What `stream(version="v2")` yields for a message or a token, with its metadata."""

    type: Literal["messages"]
    data: tuple[Any, dict[str, Any]]


class CustomStreamPart(_Part):
    """What `stream(version="v2")` yields for a value that a node gave to its writer."""

    type: Literal["custom"]
    data: Any


class CheckpointStreamPart(_Part, Generic[StateT]):
    """What `stream(version="v2")` yields for the mode `checkpoints`."""

    type: Literal["checkpoints"]
    data: CheckpointPayload[StateT]


class TasksStreamPart(_Part):
    """What `stream(version="v2")` yields for the mode `tasks`."""

    type: Literal["tasks"]
    data: TaskPayload | TaskResultPayload


class DebugStreamPart(_Part, Generic[StateT]):
    """What `stream(version="v2")` yields for the mode `debug`."""

    type: Literal["debug"]
    data: DebugPayload[StateT]


class ToolsStreamPart(_Part):
    """What `stream(version="v2")` yields for the mode `tools`."""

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
"""A chunk of `stream(version="v2")`, whose `type` names its mode."""
