"""What a node can learn about its run."""

from perdure._drive.current import get_runtime
from perdure._model.runtime import (
    DEFAULT_RUNTIME,
    BaseUser,
    ExecutionInfo,
    RunControl,
    Runtime,
    ServerInfo,
)

__all__ = [
    "DEFAULT_RUNTIME",
    "BaseUser",
    "ExecutionInfo",
    "RunControl",
    "Runtime",
    "ServerInfo",
    "get_runtime",
]
