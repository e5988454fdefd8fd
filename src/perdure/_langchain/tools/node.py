"""`ToolNode` and `tools_condition`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, Literal, cast

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools import tool as as_tool
from pydantic import ValidationError

from perdure._api.threads import async_driver
from perdure._core import state as states
from perdure._drive.attempt import is_failure
from perdure._drive.scope import CURRENT, scope_of
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._langchain import pair
from perdure._langchain.model_call import tool_calls
from perdure._langchain.tools import batch, errors, unheard
from perdure._langchain.tools.injection import Injection, value_in
from perdure._langchain.tools.requests import (
    AsyncToolCallWrapper,
    ToolCallRequest,
    ToolCallWrapper,
    ToolRuntime,
)
from perdure._langchain.tools.results import Shape
from perdure._model.withheld import runtime_class

NEEDS_APPROVAL = "perdure_needs_approval"  # in the metadata of a `@tool(destructive=True)`
_WRAPPED = ("__wrapped__", "func", "coroutine", "bound")  # where a wrapper keeps what it calls
_CALL_TYPES = ("tool_call", "invalid_tool_call")


class ToolNode(pair.FunctionPair):
    """Runs the tool calls of the last AI message side by side, and returns their replies.

    In a graph each call is a task of its own: it has its own interrupts, and once it has
    finished it does not run again. The input is a state with messages, a list of messages or
    a list of tool calls.

    `handle_tool_errors` says which errors become replies to the model: by default only invalid
    arguments. A wrapper is called as `wrapper(request, execute)` in place of each call.
    """

    _only_makes_calls = True  # which a subclass may not

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        name: str = "tools",
        tags: list[str] | None = None,
        handle_tool_errors: errors.Handling = errors.report_bad_arguments,
        messages_key: str = "messages",
        wrap_tool_call: ToolCallWrapper | None = None,
        awrap_tool_call: AsyncToolCallWrapper | None = None,
    ) -> None:
        super().__init__(self._func, self._afunc, name=name, tags=tags, trace=False)
        made = [tool if isinstance(tool, BaseTool) else as_tool(tool) for tool in tools]
        for tool in made:
            self._admit(tool)
        self._tools_by_name = {tool.name: tool for tool in made}
        self._injections = {tool.name: Injection(tool) for tool in made}
        self._errors = errors.ErrorPolicy(handle_tool_errors)
        # Libraries that rebuild a ToolNode read these two.
        self._handle_tool_errors, self._messages_key = handle_tool_errors, messages_key
        self._wrap_tool_call, self._awrap_tool_call = wrap_tool_call, awrap_tool_call

    @property
    def tools_by_name(self) -> dict[str, BaseTool]:
        """The node's tools, by the names that a model calls them."""
        return self._tools_by_name

    def _admit(self, tool: BaseTool) -> None:
        if needs_approval(tool):
            raise TypeError(
                f"Tool {tool.name!r} is destructive, and a ToolNode or create_react_agent would "
                "run it without approval. Give it to a perdure.agents.Agent, which asks. Or drop "
                "destructive=True, and ask with interrupt() in the tool or in wrap_tool_call."
            )

    def _find(self, name: str) -> BaseTool | None:
        return self.tools_by_name.get(name)

    def _recorded_as(self, tool: BaseTool) -> str:
        return tool.name

    def _func(self, input: Any, config: RunnableConfig) -> Any:
        if self._awrap_tool_call is not None and self._wrap_tool_call is None:
            raise TypeError(
                f"ToolNode {self.name!r} has only awrap_tool_call, which a sync run cannot apply, "
                "so no tool was run. Use ainvoke or astream, or give it wrap_tool_call too."
            )
        return drive(self._run(SYNC, input, dict(config)))

    async def _afunc(self, input: Any, config: RunnableConfig) -> Any:
        return await self._run(async_driver(), input, dict(config))

    async def _run(self, io: Driver, input: Any, config: dict[str, Any]) -> Any:
        calls, state = _calls_and_state(input, self._messages_key, config)
        shape = Shape(self._messages_key, bare=isinstance(input, list) and state is input)
        jobs = []
        for call in _judged(calls, state, self._messages_key):
            if tool_calls.is_invalid(call):
                jobs.append(batch.Job(call, "tool", partial(_refuse, call), blocks=False))
                continue
            tool = self._find(call["name"])
            run = partial(self._answer, call, state, shape)
            name = self._recorded_as(tool) if tool else "tool"
            jobs.append(batch.Job(call, name, run, self._blocks(tool)))
        return await batch.run_all(io, config, jobs, shape)

    def _blocks(self, tool: BaseTool | None) -> bool:
        if self._awrap_tool_call is not None:
            return False
        is_plain = type(tool) in (StructuredTool, Tool) and not getattr(tool, "coroutine", None)
        return is_plain or self._wrap_tool_call is not None

    async def _answer(
        self, call: ToolCall, state: Any, shape: Shape, io: Driver, config: dict[str, Any]
    ) -> Any:
        request = self._request(call, state, config)
        execute = partial(self._execute, io, shape, request.runtime.config)
        try:
            if io.is_async and self._awrap_tool_call is not None:
                return await self._awrap_tool_call(request, execute)
            if self._wrap_tool_call is not None:
                return self._wrap_tool_call(request, lambda request: drive(execute(request)))
        except Exception as error:
            return tool_calls.error_reply(call, self._errors.content_or_raise(error))
        return await execute(request)

    def _request(self, call: ToolCall, state: Any, config: dict[str, Any]) -> ToolCallRequest:
        metadata = {**(config.get("metadata") or {}), "lc_tool_call_id": call["id"]}
        config = {**config, "metadata": metadata}
        config.pop("run_id", None)  # it can name only one run
        outer = pair.runtime_in(config)
        runtime = runtime_class(ToolRuntime, outer.context)(
            state=state,
            context=outer.context,
            config=cast("RunnableConfig", config),
            stream_writer=outer.stream_writer,
            tool_call_id=call["id"],
            store=outer.store,
            tools=list(self.tools_by_name.values()),
            execution_info=outer.execution_info,
            server_info=outer.server_info,
            user_id=outer.user_id,
        )
        return ToolCallRequest(call, self._find(call["name"]), state, runtime)

    async def _execute(
        self, io: Driver, shape: Shape, config: RunnableConfig, request: ToolCallRequest
    ) -> Any:
        call = request.tool_call
        tool = request.tool or self._find(call["name"])
        if tool is None:
            return tool_calls.error_reply(
                call, errors.unknown_tool(call["name"], self.tools_by_name)
            )
        injection = self._injections.get(tool.name)
        if injection is None or injection.tool is not tool:
            self._admit(tool)
            injection = Injection(tool)
        args = injection.arguments(call["args"], request.runtime, shape.key)
        try:
            return shape.checked(await _invoke(io, injection, call, args, config), call)
        except Exception as error:
            return tool_calls.error_reply(call, self._errors.content_or_raise(error))


def is_destructive(given: Any) -> bool:
    """By our mark, or by the one that other libraries and MCP servers give a tool."""
    marks = given.metadata if isinstance(given, BaseTool) else None
    return bool((marks or {}).get("destructive") or needs_approval(given))


def needs_approval(given: Any) -> Any:
    """The mark of a tool that needs approval, also through a partial, decorator or binding.

    That is True, or else says who must approve.
    """
    if isinstance(given, BaseTool) and (mark := (given.metadata or {}).get(NEEDS_APPROVAL)):
        marks = [mark]
    elif isinstance(given, partial):
        marks = [needs_approval(given.func)]
    elif isinstance(given, FunctionType) and given.__module__ == as_tool.__module__:
        marks = [needs_approval(cell.cell_contents) for cell in given.__closure__ or ()]
    else:
        own = getattr(given, "__dict__", {})
        marks = [needs_approval(own[name]) for name in _WRAPPED if name in own]
    return next((mark for mark in marks if not isinstance(mark, bool)), any(marks))


async def _invoke(
    io: Driver, injection: Injection, call: ToolCall, args: Any, config: RunnableConfig
) -> Any:
    tool, scope = injection.tool, CURRENT.get()
    try:
        if (
            scope
            and injection.is_plain
            and type(args) is dict
            and unheard.may_call(io, scope, tool, config)
        ):
            return await unheard.call(io, scope, injection, args, call["id"], config)
        return await pair.run(io, tool, {**call, "args": args, "type": "tool_call"}, config)
    except ValidationError as error:
        if not is_failure(error):
            raise
        faults = errors.faults_of_model(error, injection.supplied)
        raise errors.ToolInvocationError(call["name"], error, call["args"], faults) from error


async def _refuse(call: ToolCall, io: Driver, config: dict[str, Any]) -> ToolMessage:
    return tool_calls.refusal_of(call)


def _judged(calls: list[Any], state: Any, key: str) -> list[Any]:
    """With those invalid that the last reply did not write whole, however they were handed in."""
    messages = state if isinstance(state, list) else value_in(state, key)
    for message in reversed(messages) if isinstance(messages, list | tuple) else ():
        if isinstance(message, AIMessage):
            return tool_calls.judged(calls, message)
    return calls


def _calls_and_state(input: Any, key: str, config: dict[str, Any]) -> tuple[list[Any], Any]:
    if isinstance(input, dict) and input.get("__type") == "tool_call_with_context":
        return [input["tool_call"]], input["state"]
    messages = messages_in(input, key)
    last = messages[-1]
    if messages is input and isinstance(last, dict) and last.get("type") in _CALL_TYPES:
        return list(messages), _graph_state(config)
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return tool_calls.all_calls(message), input
    raise ValueError("No AIMessage found in input. A ToolNode runs the tool calls of the last one.")


def _graph_state(config: dict[str, Any]) -> Any:
    """What the node would have been given, had a Send not brought it bare tool calls."""
    if (scope := scope_of(config)) is None:
        return {}
    view = scope.top.node.view
    return scope.completed(view, states.read(scope.run.plan, view, scope.step.values))


def messages_in(state: Any, key: str) -> Sequence[Any]:
    messages: Sequence[Any] = state if isinstance(state, list) else value_in(state, key)
    if not messages:
        raise ValueError(
            f"No message found in input. Expected a list of messages, or a state that has some "
            f"under {key!r}; name another key with messages_key."
        )
    return messages


def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """A router: to the node "tools" if the last message calls any, otherwise to the end."""
    calls = tool_calls.all_calls(messages_in(state, messages_key)[-1])
    return "tools" if calls else "__end__"
