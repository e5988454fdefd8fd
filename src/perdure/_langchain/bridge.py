"""Connects the engine to langchain-core. Importing this module installs the connection."""

from __future__ import annotations

from typing import Any

from langchain_core.runnables.base import Runnable, coerce_to_runnable
from langchain_core.runnables.config import merge_configs, var_child_runnable_config

from perdure._api.graph import Pregel
from perdure._drive import bridge
from perdure._drive.run import Run
from perdure._drive.scope import Scope

__all__ = ["Runnable", "coerce_to_runnable"]


class _Bridge:
    config = var_child_runnable_config

    def merge_callbacks(self, first: Any, second: Any) -> Any:
        return merge_configs({"callbacks": first}, {"callbacks": second})["callbacks"]

    def on_any_event(self, callbacks: Any, notify: Any) -> Any:
        return callbacks

    async def open_span(self, run: Run, input: Any) -> bridge.Span | None:
        return None

    def note_input(self, scope: Scope, input: Any) -> None: ...

    def note_output(self, scope: Scope, output: Any) -> None: ...


Runnable.register(Pregel)
bridge.installed = _Bridge()
