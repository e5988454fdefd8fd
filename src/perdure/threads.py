"""Read and steer the threads of a database, without their graphs' code."""

from perdure._core.status import ThreadStatus
from perdure._model.errors import (
    KeyRequiredError,
    QueueFullError,
    ThreadMovedError,
    UnknownThreadError,
)
from perdure._storage.queue.spawns import ChildCounts
from perdure._threads.handles import RunEvent, RunHandle
from perdure._threads.service import Threads
from perdure._threads.views import OpenQuestion, ThreadView

__all__ = [
    "ChildCounts",
    "KeyRequiredError",
    "OpenQuestion",
    "QueueFullError",
    "RunEvent",
    "RunHandle",
    "ThreadMovedError",
    "ThreadStatus",
    "ThreadView",
    "Threads",
    "UnknownThreadError",
]
