"""Calls a tool that was made from a function below LangChain's callbacks, if nobody hears them."""

from __future__ import annotations

from contextvars import copy_context
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tools import StructuredTool

from perdure._drive import outside
from perdure._drive.scope import TaskScope
from perdure._io.driver import Driver
from perdure._langchain.audience import Originals, is_unheard
from perdure._langchain.model_call.recording import tool_crossing
from perdure._langchain.tools.injection import Injection, plain_arguments
from perdure._plan.actions import Action

_SKIPPED = Originals("langchain_core.", "invoke", "ainvoke", "run", "arun", "_parse_input")


def may_call(io: Driver, scope: TaskScope, tool: Any, config: Any) -> bool:
    """For a plain tool. What else LangChain can do with a result or an error is left to it."""
    return bool(
        (tool.coroutine if io.is_async else tool.func)
        and tool.response_format == "content"
        and not (tool.handle_tool_error or tool.handle_validation_error)
        and _SKIPPED.are_in(tool)
        and is_unheard(scope, config, tool)
    )


async def call(
    io: Driver,
    scope: TaskScope,
    injection: Injection,
    args: dict[str, Any],
    call_id: str | None,
    config: Any,
) -> Any:
    from langchain_core.tools.base import FILTERED_ARGS, _format_output

    tool: Any = injection.tool

    async def make() -> Any:
        whole, context = ensure_config(config), copy_context()
        # Without a parent, `dispatch_custom_event` would raise.
        manager = (AsyncCallbackManager if io.is_async else CallbackManager)([], None, uuid4())
        context.run(var_child_runnable_config.set, {**whole, "callbacks": manager})
        plain = plain_arguments(tool, dict(args)) if type(tool) is StructuredTool else None
        given, named = ((), plain) if plain else tool._to_args_and_kwargs(dict(args), call_id)
        action = Action(tool, tool._run, tool._arun)
        content = await io.call(action, context, given, named | {"config": whole}, None)
        return _format_output(content, None, call_id, tool.name, "success")

    if scope.run.setup.records:
        may_hide = injection.hidden or not args.keys().isdisjoint(FILTERED_ARGS)
        shown = tool._filter_injected_args(args) if may_hide else args
        if crossing := tool_crossing(tool.name, shown, tool.metadata):
            return await outside.cross(scope, io, crossing, make)
    return await make()
