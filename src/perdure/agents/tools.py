"""The `ToolNode` that runs an agent's tools behind its permissions."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from operator import is_
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from pydantic.v1 import ValidationError as ValidationErrorV1

from perdure._api.threads import async_driver
from perdure._drive.attempt import is_failure
from perdure._io import background
from perdure._io.driver import Driver
from perdure._langchain.model_call.tool_calls import error_reply
from perdure._langchain.tools.errors import ToolInvocationError
from perdure._langchain.tools.node import ToolNode, is_destructive, needs_approval
from perdure._langchain.tools.requests import ToolCallRequest
from perdure._langchain.tools.results import Shape
from perdure._model.crossings import TEAMWORK
from perdure._model.errors import EffectChangedError, StaleRunError, StorageError, UnknownPriceError
from perdure._plan.actions import is_async
from perdure.agents import approvals, arguments
from perdure.agents.events import EventKind, emit, has_listener
from perdure.agents.functions import of_function
from perdure.agents.mcp_servers import MCPServer, server_in
from perdure.agents.offered_tools import offered, own_name
from perdure.agents.permissions import PENDING, Approval, ToolCall

logger = logging.getLogger("perdure.agents")

_IS_PENDING = (
    "The call is pending and has not run: someone else must approve it first. Do not make it "
    "again. Tell the user that it waits for approval. You will be told of the outcome."
)
_OF_THE_ENGINE = (EffectChangedError, StaleRunError, StorageError, UnknownPriceError)


class Toolbox:
    """An agent's tools. Those of MCP servers are listed each time, since they may change."""

    def __init__(self, given: Iterable[Any]) -> None:
        self.given = [
            server_in(one) or (one if isinstance(one, BaseTool) else of_function(one))
            for one in given
        ]
        self.local = _distinct([one for one in self.given if isinstance(one, BaseTool)])
        for tool in self.local:
            arguments.check_parameters(tool)
        self.servers = [one for one in self.given if isinstance(one, MCPServer)]
        self._last: tuple[list[BaseTool], GuardedTools] | None = None

    def local_named(self, name: str) -> BaseTool | None:
        return next((tool for tool in self.local if tool.name == name), None)

    async def node(self, io: Driver) -> GuardedTools:
        remote = [one for server in self.servers for one in await server._tools(io)]
        last = self._last
        if last is None or len(last[0]) != len(remote) or not all(map(is_, last[0], remote)):
            last = self._last = remote, GuardedTools(_distinct([*self.local, *remote]))
        return last[1]


def _distinct(tools: Sequence[BaseTool]) -> Sequence[BaseTool]:
    names = [one.name for one in tools]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"Several tools are named {', '.join(map(repr, repeated))}. Rename one with "
            "tool(function, name=...), or give an MCP server a prefix."
        )
    return tools


class GuardedTools(ToolNode):
    """Each call passes the permissions first, and the model hears when a tool fails."""

    def __init__(self, tools: Sequence[BaseTool]) -> None:
        super().__init__(offered(tools), handle_tool_errors=False)
        self._by_own_name = {own_name(tool): tool for tool in self.tools_by_name.values()}

    def tool_named(self, own: str) -> BaseTool | None:
        return self._by_own_name.get(own)

    def _admit(self, tool: BaseTool) -> None:
        """A destructive tool is welcome, since this node asks."""

    def _find(self, name: str) -> BaseTool | None:
        return super()._find(name) or self.tool_named(name)

    def _recorded_as(self, tool: BaseTool) -> str:
        return own_name(tool)

    def _blocks(self, tool: BaseTool | None) -> bool:
        rules = approvals.RULES.get()  # async ones belong on the caller's event loop
        is_sync = getattr(tool, "coroutine", True) is None
        asks_others = isinstance(needs_approval(tool), Approval)
        return is_sync and not (asks_others or any(map(is_async, (rules.handler, *rules.policies))))

    async def _execute(
        self, io: Driver, shape: Shape, config: RunnableConfig, request: ToolCallRequest
    ) -> Any:
        given, tool = request.tool_call, request.tool
        name, marks = (own_name(tool), tool.metadata or {}) if tool else (given["name"], {})
        call = ToolCall(given["id"] or "", name, given["args"], is_destructive(tool))
        if has_listener():
            await emit(io, EventKind.TOOL_CALL, call=approvals.shown(call))
        attempt = partial(self._attempt, io, shape, config)
        if tool is not None and (unknown := arguments.unknown_in(tool, given["args"])):
            result = error_reply(
                given, f"Error: the call did not run. Fix its arguments.\n{unknown}"
            )
        elif tool is None or marks.get(TEAMWORK):
            result = await attempt(request)
        else:
            approval = mark if isinstance(mark := needs_approval(tool), Approval) else None
            decision = await approvals.decide(io, call, partial(_check_edit, tool), approval)
            if decision is PENDING:
                result = ToolMessage(_IS_PENDING, name=given["name"], tool_call_id=call.id)
            elif not decision.approved:
                denial = f"The call was denied and did not run. {decision.reason or ''}"
                result = error_reply(given, denial.strip())
            elif decision.args is None:
                result = await attempt(request)
            else:
                edited = request.override(tool_call={**given, "args": decision.args})
                result = _noting(decision.args, await attempt(edited))
        ok, output = getattr(result, "status", None) != "error", getattr(result, "content", None)
        told = {"call_id": call.id, "tool": call.tool, "ok": ok, "output": output}
        await emit(io, EventKind.TOOL_RESULT, result=told)
        return result

    async def _attempt(
        self, io: Driver, shape: Shape, config: RunnableConfig, request: ToolCallRequest
    ) -> Any:
        tool = request.tool
        try:
            if not io.is_async and getattr(tool, "func", True) is None:
                return background.block_on(super()._execute(async_driver(), shape, config, request))
            return await super()._execute(io, shape, config, request)
        except Exception as error:
            if not _is_for_the_model(error, tool):
                raise
            return error_reply(request.tool_call, _told(error, request.tool_call["name"]))


def _told(error: Exception, name: str) -> str:
    """Only an error that is meant for the model is quoted. Any other may hold a secret."""
    if isinstance(error, ToolInvocationError):
        return str(error)
    if isinstance(error, ToolException | ValidationErrorV1):
        return f"Error: {error}".strip()
    logger.error("Tool %r failed.", name, exc_info=error)
    return (
        f"Error: the tool failed with {type(error).__name__}, perhaps after doing part of its "
        "work. Try another way, or tell the user that it failed."
    )


def _is_for_the_model(error: Exception, tool: BaseTool | None) -> bool:
    """A failure of the engine or of a team's member stops the run, which can then be resumed."""
    if isinstance(error, ToolException):
        return True
    teamwork = tool is not None and (tool.metadata or {}).get(TEAMWORK)
    return is_failure(error) and not teamwork and not isinstance(error, _OF_THE_ENGINE)


def _noting(args: dict[str, Any], result: Any) -> Any:
    """The model must not report its own arguments as what was done."""
    if not isinstance(result, ToolMessage):
        return result
    note = f"[The approver changed the arguments to {json.dumps(args, default=str)}]"
    was = result.content
    content = f"{was}\n{note}" if isinstance(was, str) else [*was, {"type": "text", "text": note}]
    return result.model_copy(update={"content": content})


def _check_edit(tool: BaseTool, args: dict[str, Any]) -> None:
    if problems := arguments.misfit_of(tool, args):
        raise ValueError(
            f"The edited arguments do not fit {own_name(tool)!r}. Give them all. {problems}"
        )
