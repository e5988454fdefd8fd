"""`@tool`, and the `ToolNode` that runs an agent's tools behind its permissions."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, overload

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, ToolException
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
from perdure._plan.actions import is_async, name_of
from perdure.agents import approvals, loops
from perdure.agents.events import EventKind, emit
from perdure.agents.mcp_servers import MCPServer, server_in
from perdure.agents.permissions import ToolCall

TEAMWORK = "perdure_teamwork"  # in a tool's metadata: it is part of an architecture
_OF_THE_ENGINE = (EffectChangedError, StaleRunError, StorageError, UnknownPriceError)


class FunctionTool(StructuredTool):
    """A LangChain tool that can still be called as the function that it was made from."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.func or self.coroutine
        assert function is not None
        return function(*args, **kwargs)


@overload
def tool(
    function: Callable[..., Any] | BaseTool,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    destructive: bool = False,
) -> BaseTool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, destructive: bool = False
) -> Callable[[Any], BaseTool]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    destructive: bool = False,
) -> Any:
    """Make a tool of a sync or async function, or mark a copy of a LangChain tool.

    The model is shown its name, docstring and parameters. A `destructive` one needs approval.
    """
    if function is None or isinstance(function, str):
        return partial(
            tool, name=function or name, description=description, destructive=destructive
        )
    made = function if isinstance(function, BaseTool) else _of_function(function)
    marks = {**(made.metadata or {}), **({"destructive": True} if destructive else {})}
    changes = {"name": name, "description": description, "metadata": marks}
    return made.model_copy(update={key: value for key, value in changes.items() if value})


def _of_function(function: Any) -> BaseTool:
    if not callable(function):
        raise TypeError(
            "A tool is a function, a LangChain tool, an MCPServer or agent.as_tool(), "
            f"not {function!r:.100}."
        )
    if not inspect.isroutine(function):
        function = _as_function(function)
    name = function.__name__.strip("<>")
    form: Any = {"coroutine" if is_async(function) else "func": function}
    return FunctionTool.from_function(
        name=name, description=inspect.getdoc(function) or name, **form
    )


def _as_function(given: Any) -> Any:
    """A partial or a callable object. What a partial has filled in is hidden from the model."""
    source = given.func if isinstance(given, partial) else given.__call__
    signature, filled = inspect.signature(given), getattr(given, "keywords", {})
    left = {name: p for name, p in signature.parameters.items() if name not in filled}

    async def awaited(**kwargs: Any) -> Any:
        return await given(**kwargs)

    function: Any = wraps(source)(awaited if is_async(given) else lambda **kwargs: given(**kwargs))
    function.__name__ = name_of(getattr(given, "func", given))
    function.__signature__ = signature.replace(parameters=list(left.values()))
    function.__annotations__ = {k: v for k, v in source.__annotations__.items() if k in left}
    return function


class Toolbox:
    """An agent's tools. Those of MCP servers are listed when they are first needed."""

    def __init__(self, given: Iterable[Any]) -> None:
        self.given = [
            server_in(one) or (one if isinstance(one, BaseTool) else _of_function(one))
            for one in given
        ]
        self.local = _distinct([one for one in self.given if isinstance(one, BaseTool)])
        self.servers = [one for one in self.given if isinstance(one, MCPServer)]
        self._node: GuardedTools | None = None

    async def node(self, io: Driver) -> GuardedTools:
        if self._node is None:
            remote = [one for server in self.servers for one in await server.list_tools(io)]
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
