"""Connects the engine to langchain-core. Importing this module installs the connection."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, base, manager
from langchain_core.globals import get_debug
from langchain_core.messages import convert_to_messages
from langchain_core.runnables.base import Runnable, coerce_to_runnable
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import (
    _configure_hooks,
    _tracing_v2_is_enabled,
    register_configure_hook,
    tracing_v2_callback_var,
)
from langchain_core.utils.env import env_var_is_set
from langsmith._internal import _context as _langsmith
from langsmith.utils import get_env_var

from perdure._api.runnable import RunnableMethods
from perdure._drive import bridge
from perdure._drive.run import Run
from perdure._langchain import drawing, schemas, spans
from perdure._langchain.model_call.watcher import WatcherHook

__all__ = ["Runnable", "coerce_to_runnable", "drawing", "schemas"]


_TRACING_VARIABLES = [
    tracing_v2_callback_var,
    *(one for one in vars(_langsmith).values() if isinstance(one, ContextVar)),
]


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

    def listens(self, run: Run) -> bool:
        callbacks = run.config.get("callbacks")
        return bool(
            getattr(callbacks, "handlers", callbacks)
            or "messages" in run.modes
            or "tools" in run.modes
            or get_debug()
            or _is_patched(vars(base.BaseCallbackManager)["__init__"], base)
            or _is_patched(manager._configure, manager)
            or (_may_trace() and _tracing_v2_is_enabled())
            or any(_is_set(var, env) for var, _, _, env in _configure_hooks if var is not _WATCHER)
        )

    async def open_span(self, run: Run, input: Any) -> bridge.Span:
        return await spans.open_graph(run, input)


def _is_patched(function: Any, home: ModuleType) -> bool:
    """Tracers such as MLflow and OpenInference add themselves to each manager as it is made."""
    return type(function) is not FunctionType or function.__globals__ is not home.__dict__


def _may_trace() -> bool:
    """A quick no, since LangSmith takes as long to say it as a small graph takes to run."""
    return bool(
        any(map(ContextVar.get, _TRACING_VARIABLES))
        or getattr(_langsmith, "_GLOBAL_TRACING_ENABLED", True)
        or get_env_var("TRACING_V2", default=get_env_var("TRACING", default="")) == "true"
    )


def _is_set(variable: Any, env: str | None) -> bool:
    return variable.get() is not None or (env is not None and env_var_is_set(env))


class _Pulse(BaseCallbackHandler):
    run_inline = True

    def __init__(self, notify: Callable[[], None]) -> None:
        for name in dir(BaseCallbackHandler):
            if name.startswith("on_"):
                setattr(self, name, lambda *_, **__: notify())


_WATCHER: Any = WatcherHook()
register_configure_hook(_WATCHER, inheritable=False)
RunnableMethods.__bases__ = (Runnable,)
bridge.installed = _Bridge()


def as_message(spelled_out: dict[str, Any]) -> Any:
    return convert_to_messages([spelled_out])[0]
