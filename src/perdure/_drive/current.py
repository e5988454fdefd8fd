"""What code inside a node can ask for without being handed it."""

from __future__ import annotations

from typing import Any

from perdure._drive.scope import CURRENT, ambient_config, current_scope
from perdure._model.constants import CONF, CONFIG_KEY_RUNTIME
from perdure._model.runtime import DEFAULT_RUNTIME, ContextT, Runtime, StreamWriter


def get_config() -> dict[str, Any]:
    """The config of the running node, tool or task."""
    return ambient_config() or current_scope("get_config").config()


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The run's `Runtime`. `context_schema` only tells type checkers what its context is."""
    runtime: Runtime[ContextT] = get_config().get(CONF, {}).get(CONFIG_KEY_RUNTIME, DEFAULT_RUNTIME)
    return runtime


def emit_tool_delta(tool_call_id: str, delta: Any) -> None:
    """Send part of a running tool's output to whoever streams the mode "tools"."""
    if (scope := CURRENT.get()) is not None:
        scope.write(
            {"event": "tool-output-delta", "tool_call_id": tool_call_id, "delta": delta}, "tools"
        )


def get_store() -> Any:
    """The store that the graph was compiled with, or None."""
    return get_runtime().store


def get_stream_writer() -> StreamWriter:
    """A function that sends its argument to whoever streams the mode "custom"."""
    return get_runtime().stream_writer
