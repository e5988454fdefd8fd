"""A conventional shape for questions about tool calls, and for their answers."""

from perdure._langchain.tools.inbox import (
    ActionRequest,
    HumanInterrupt,
    HumanInterruptConfig,
    HumanResponse,
)

__all__ = ["ActionRequest", "HumanInterrupt", "HumanInterruptConfig", "HumanResponse"]
