"""What a tool, and a wrapper around it, are handed."""

import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _DirectlyInjectedToolArg
from typing_extensions import TypedDict, TypeVar

from perdure._drive.current import emit_tool_delta
from perdure._model.control import Command
from perdure._model.runtime import ExecutionInfo, Runtime, ServerInfo, StreamWriter

if TYPE_CHECKING:
    from perdure._memory.memory import Memory

# Pydantic checks a tool's arguments against these, and warns of any that a default excludes.
ContextT = TypeVar("ContextT", default=Any)
StateT = TypeVar("StateT", default=Any)


@dataclass(repr=False)
class ToolRuntime(_DirectlyInjectedToolArg, Generic[ContextT, StateT]):
    """Passed to a tool's parameter of this type, which the model does not see."""

    state: StateT
    context: ContextT
    config: RunnableConfig
    stream_writer: StreamWriter
    tool_call_id: str | None
    store: Any
    tools: list[BaseTool] = field(default_factory=list)
    execution_info: ExecutionInfo | None = None
    server_info: ServerInfo | None = None
    user_id: str | None = None

    def __repr__(self) -> str:
        """LangChain prints a tool's arguments on each call, while other threads use the state."""
        return f"ToolRuntime(tool_call_id={self.tool_call_id!r})"

    @property
    def memory(self) -> "Memory":
        """What is remembered about this run's user, and about nobody else."""
        return Runtime(store=self.store, user_id=self.user_id).memory

    def emit_output_delta(self, delta: Any) -> None:
        """Send part of the tool's output to whoever streams the mode "tools"."""
        emit_tool_delta(self.tool_call_id or "", delta)


@dataclass
class ToolCallRequest:
    """A call on its way to a tool. `tool` is None if the node has none of that name."""

    tool_call: ToolCall
    tool: BaseTool | None
    state: Any
    runtime: ToolRuntime[Any, Any]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            warnings.warn(
                f"Setting attribute {name!r} on ToolCallRequest is deprecated. "
                "Use the override() method, which returns a changed copy.",
                DeprecationWarning,
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def override(self, **overrides: Any) -> "ToolCallRequest":
        """A copy with another `tool_call`, `tool` or `state`."""
        runtime = overrides.get("runtime", self.runtime)
        if "state" in overrides and isinstance(runtime, ToolRuntime):
            overrides["runtime"] = replace(runtime, state=overrides["state"])
        return replace(self, **overrides)


# The argument of a Send to a ToolNode: one call, and the state for its tool to see.
ToolCallWithContext = TypedDict(
    "ToolCallWithContext",
    {"tool_call": ToolCall, "__type": Literal["tool_call_with_context"], "state": Any},
)

Result = ToolMessage | Command[Any]
ToolCallWrapper = Callable[[ToolCallRequest, Callable[[ToolCallRequest], Result]], Result]
"""A `wrap_tool_call`. It is given a request and a function that runs one, which it may call
any number of times, and it returns the call's result."""
AsyncToolCallWrapper = Callable[
    [ToolCallRequest, Callable[[ToolCallRequest], Awaitable[Result]]], Awaitable[Result]
]
"""An `awrap_tool_call`: the async form of `ToolCallWrapper`."""
