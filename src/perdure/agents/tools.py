"""The `ToolNode` that runs an agent's tools behind its permissions."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from pydantic import BaseModel

from perdure._api.threads import async_driver
from perdure._drive.attempt import is_failure
from perdure._drive.driver import Driver
from perdure._langchain.tools.errors import ToolInvocationError
from perdure._langchain.tools.node import ToolNode
from perdure._langchain.tools.requests import ToolCallRequest
from perdure._langchain.tools.results import Shape
from perdure._model.errors import EffectChangedError, StaleRunError, StorageError, UnknownPriceError
from perdure._model.json_schemas import misfits
from perdure._plan.actions import is_async
from perdure.agents import approvals, loops
from perdure.agents.events import EventKind, emit
from perdure.agents.functions import of_function
from perdure.agents.mcp_servers import MCPServer, server_in
from perdure.agents.permissions import ToolCall

TEAMWORK = "perdure_teamwork"  # in a tool's metadata: it is part of an architecture
_OF_THE_ENGINE = (EffectChangedError, StaleRunError, StorageError, UnknownPriceError)


class Toolbox:
    """An agent's tools. Those of MCP servers are listed when they are first needed."""

    def __init__(self, given: Iterable[Any]) -> None:
        self.given = [
            server_in(one) or (one if isinstance(one, BaseTool) else of_function(one))
            for one in given
        ]
        self.local = _distinct([one for one in self.given if isinstance(one, BaseTool)])
        self.servers = [one for one in self.given if isinstance(one, MCPServer)]
        self._node: GuardedTools | None = None

    async def node(self, io: Driver) -> GuardedTools:
        if self._node is None:
            remote = [one for server in self.servers for one in await server._tools(io)]
            self._node = GuardedTools(_distinct([*self.local, *remote]), handle_tool_errors=False)
        return self._node


def _distinct(tools: Sequence[BaseTool]) -> Sequence[BaseTool]:
    names = [one.name for one in tools]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"Several tools are named {', '.join(map(repr, repeated))}. Rename one with "
            "tool(function, name=...), or give an MCP server a prefix."
        )
    return tools


class GuardedTools(ToolNode):
    """Each call passes the permissions first, and a tool's error goes back to the model."""

    def _blocks(self, tool: BaseTool | None) -> bool:
        rules = approvals.RULES.get()  # async ones belong on the caller's event loop
        is_sync = getattr(tool, "coroutine", True) is None
        return is_sync and not any(map(is_async, (rules.handler, *rules.policies)))

    async def _execute(
        self, io: Driver, shape: Shape, config: RunnableConfig, request: ToolCallRequest
    ) -> Any:
        given = request.tool_call
        marks = (request.tool and request.tool.metadata) or {}
        call = ToolCall(
            given["id"] or "", given["name"], given["args"], bool(marks.get("destructive"))
        )
        await emit(io, EventKind.TOOL_CALL, call=approvals.shown(call))
        if request.tool is None or marks.get(TEAMWORK):
            result = await self._attempt(io, shape, config, request)
        else:
            decision = await approvals.decide(io, call, partial(_check_edit, request.tool))
            if not decision.approved:
                result = _error(
                    call, f"The call was denied and did not run. {decision.reason or ''}"
                )
            elif decision.args is None:
                result = await self._attempt(io, shape, config, request)
            else:
                edited = request.override(tool_call={**given, "args": decision.args})
                result = _noting(decision.args, await self._attempt(io, shape, config, edited))
        ok, output = getattr(result, "status", None) != "error", getattr(result, "content", None)
        told = {"call_id": call.id, "tool": call.tool, "ok": ok, "output": output}
        await emit(io, EventKind.TOOL_RESULT, result=told)
        return result

    async def _attempt(
        self, io: Driver, shape: Shape, config: RunnableConfig, request: ToolCallRequest
    ) -> Any:
        tool, given = request.tool, request.tool_call
        try:
            if not io.is_async and getattr(tool, "func", True) is None:
                return loops.block_on(super()._execute(async_driver(), shape, config, request))
            return await super()._execute(io, shape, config, request)
        except Exception as error:
            if not _is_for_the_model(error, tool):
                raise
            call = ToolCall(given["id"] or "", given["name"], given["args"])
            unfit = isinstance(error, ToolInvocationError)
            return _error(call, str(error) if unfit else f"Error: {type(error).__name__}: {error}")


def _is_for_the_model(error: Exception, tool: BaseTool | None) -> bool:
    """A failure of the engine or of a team's member stops the run, which can then be resumed."""
    if isinstance(error, ToolException):
        return True
    teamwork = tool is not None and (tool.metadata or {}).get(TEAMWORK)
    return is_failure(error) and not teamwork and not isinstance(error, _OF_THE_ENGINE)


def _error(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text.strip(), name=call.tool, tool_call_id=call.id, status="error")


def _noting(args: dict[str, Any], result: Any) -> Any:
    """The model must not report its own arguments as what was done."""
    if not isinstance(result, ToolMessage):
        return result
    note = f"[The approver changed the arguments to {json.dumps(args, default=str)}]"
    was = result.content
    content = f"{was}\n{note}" if isinstance(was, str) else [*was, {"type": "text", "text": note}]
    return result.model_copy(update={"content": content})


def _check_edit(tool: BaseTool, args: dict[str, Any]) -> None:
    schema: Any = tool.tool_call_schema
    if isinstance(schema, dict):
        problems = misfits(schema, args)
    elif unknown := sorted(map(str, args.keys() - tool.args.keys())):
        problems = f"It has no parameter {', '.join(unknown)}."
    else:
        problems = ""
        try:
            if issubclass(schema, BaseModel):
                schema.model_validate(args)
        except ValueError as error:
            problems = str(error)
    if problems:
        raise ValueError(
            f"The edited arguments do not fit {tool.name!r}. Give them all. {problems}"
        )
