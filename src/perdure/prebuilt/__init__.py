"""Ready-made nodes and agents."""

from perdure._langchain.tools.transformer import ToolCallTransformer
from perdure.prebuilt.chat_agent_executor import create_react_agent
from perdure.prebuilt.tool_node import (
    InjectedState,
    InjectedStore,
    ToolNode,
    ToolRuntime,
    tools_condition,
)
from perdure.prebuilt.tool_validator import ValidationNode

__all__ = [
    "InjectedState",
    "InjectedStore",
    "ToolCallTransformer",
    "ToolNode",
    "ToolRuntime",
    "ValidationNode",
    "create_react_agent",
    "tools_condition",
]
