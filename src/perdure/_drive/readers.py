"""Who reads a stream. Only that task or thread may take its thread over with a new call."""

from __future__ import annotations

import sys
import threading
from contextvars import ContextVar
from typing import Any, NamedTuple

# A pool's thread serves many callers in turn, and web frameworks give each its own context.
_context_mark: ContextVar[object] = ContextVar("perdure_reader")


def running_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


class StreamReader(NamedTuple):
    thread: threading.Thread
    task: Any
    context_mark: object

    @classmethod
    def current(cls) -> StreamReader:
        if (mark := _context_mark.get(None)) is None:
            _context_mark.set(mark := object())
        return cls(threading.current_thread(), running_task(), mark)

    def is_current(self) -> bool:
        if self.thread is not threading.current_thread():
            return False
        if self.task is None:
            return self.context_mark is _context_mark.get(None)
        return running_task() in (self.task, None)  # without one, the reader's loop has stopped
