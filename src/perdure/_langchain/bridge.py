"""Connects the engine to langchain-core. Importing this module installs the connection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import convert_to_messages
from langchain_core.runnables.base import Runnable, coerce_to_runnable
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import (
    register_configure_hook,
)

from perdure._api.runnable import RunnableMethods
from perdure._drive import bridge
from perdure._drive.run import Run
from perdure._langchain import drawing, schemas, spans
from perdure._langchain.audience import is_heard
from perdure._langchain.model_call.watcher import WatcherHook

__all__ = ["Runnable", "coerce_to_runnable", "drawing", "schemas"]


class _Bridge:
    config = var_child_runnable_config

    def merge_callbacks(self, first: Any, second: Any) -> Any:
        if isinstance(first, list) and isinstance(second, list):
            return [*first, *(handler for handler in second if handler not in first)]
        if isinstance(first, list):
            first, second = second, first
        if not isinstance(second, list):
            return first.merge(second)
        merged = first.copy()
        for handler in second:
            merged.add_handler(handler, inherit=True)
        return merged

    def on_any_event(self, callbacks: Any, notify: Callable[[], None]) -> Any:
        return self.merge_callbacks(callbacks or [], [_Pulse(notify)])

    def is_heard(self, run: Run) -> bool:
        return is_heard(run.config)

    async def open_span(self, run: Run, input: Any) -> bridge.Span:
        return await spans.open_graph(run, input)


class _Pulse(BaseCallbackHandler):
    run_inline = True

    def __init__(self, notify: Callable[[], None]) -> None:
        for name in dir(BaseCallbackHandler):
            if name.startswith("on_"):
                setattr(self, name, lambda *_, **__: notify())


register_configure_hook(WatcherHook(), inheritable=False)  # type: ignore[arg-type]
RunnableMethods.__bases__ = (Runnable,)
bridge.installed = _Bridge()


def as_message(spelled_out: dict[str, Any]) -> Any:
    return convert_to_messages([spelled_out])[0]
