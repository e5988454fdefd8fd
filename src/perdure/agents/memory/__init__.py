"""Facts about users, partitioned by `user_id`. Plain graphs reach them as `runtime.memory`."""

from perdure._memory.facts import Fact
from perdure._memory.memory import Forgotten, Memory, MemoryExport
from perdure._model.constants import ANONYMOUS
from perdure.agents.memory.tools import memory_tools

__all__ = [
    "ANONYMOUS",
    "Fact",
    "Forgotten",
    "Memory",
    "MemoryExport",
    "memory_tools",
]
