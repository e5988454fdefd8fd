"""Builds the agent's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from perdure._api.builder import StateGraph
from perdure._api.graph import CompiledStateGraph
from perdure._langchain.pair import FunctionPair
from perdure._langchain.react import models, state
from perdure._langchain.react.nodes import ModelNodes
from perdure._langchain.react.routes import Routes
from perdure._langchain.tools.node import ToolNode
from perdure._model.constants import END, START
from perdure._model.deprecation import LangGraphDeprecatedSinceV10, renamed_argument

_STRUCTURE = "generate_structured_response"


def create_react_agent(
    model: str | Runnable[Any, Any] | Callable[..., Any],
    tools: Sequence[BaseTool | Callable[..., Any] | dict[str, Any]] | ToolNode,
    *,
    prompt: models.Prompt | None = None,
    response_format: Any = None,
    pre_model_hook: Any = None,
    post_model_hook: Any = None,
    state_schema: type[Any] | None = None,
    context_schema: type[Any] | None = None,
    checkpointer: Any = None,
    store: Any = None,
    interrupt_before: list[str] | None = None,
    interrupt_after: list[str] | None = None,
    debug: bool = False,
    version: Literal["v1", "v2"] = "v2",
    name: str | None = None,
    **legacy: Any,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """A graph that calls `model`, runs the tools that it asks for, and repeats until it answers.

    `model` is a chat model, a "provider:name", or a function of (state, runtime) that returns a
    model with its tools bound. The hooks are nodes before and after each call of the model.
    With `response_format`, a schema or (instruction, schema), one more call fills the key
    "structured_response". Version "v2" makes a Send of each tool call.
    """
    context_schema = renamed_argument(
        legacy, "config_schema", "context_schema", context_schema, LangGraphDeprecatedSinceV10
    )
    if legacy:
        raise TypeError(f"create_react_agent() got unexpected keyword arguments: {list(legacy)}")
    if version not in ("v1", "v2"):
        raise ValueError(f"Invalid version {version!r}. Use 'v1' or 'v2'.")
    schema = state.checked_schema(state_schema, structured=response_format is not None)
    tool_node, builtin = _sorted_tools(tools)
    if isinstance(model, str | Runnable) or not callable(model):
        model = models.with_tools(model, list(tool_node.tools_by_name.values()), builtin)
    nodes = ModelNodes(model, models.prompt_runnable(prompt), response_format, name)
    builder: StateGraph[Any, Any, Any, Any] = StateGraph(schema, context_schema)
    _wire(builder, nodes, tool_node, pre_model_hook, post_model_hook, fans_out=version == "v2")
    return builder.compile(
        checkpointer,
        store=store,
        interrupt_before=interrupt_before,
        interrupt_after=interrupt_after,
        debug=debug,
        name=name,
    )


def _sorted_tools(tools: Any) -> tuple[ToolNode, list[dict[str, Any]]]:
    """Those that run here, and those that the model's provider runs."""
    if isinstance(tools, ToolNode):
        return tools, []
    tools = list(tools)
    builtin = [tool for tool in tools if isinstance(tool, dict)]
    return ToolNode([tool for tool in tools if not isinstance(tool, dict)]), builtin


def _wire(
    builder: StateGraph[Any, Any, Any, Any],
    nodes: ModelNodes,
    tools: ToolNode,
    before: Any,
    after: Any,
    fans_out: bool,
) -> None:
    seen = state.with_model_input(builder.state_schema) if before else builder.state_schema
    builder.add_node("agent", FunctionPair.of(nodes.call_model, "call_model"), input_schema=seen)
    if tools.tools_by_name:
        builder.add_node("tools", tools)
    for name, hook in (("pre_model_hook", before), ("post_model_hook", after)):
        if hook is not None:
            builder.add_node(name, hook)
    if nodes.response_format is not None:
        builder.add_node(_STRUCTURE, FunctionPair.of(nodes.structure, _STRUCTURE))
    line = [
        name for name in ("pre_model_hook", "agent", "post_model_hook") if name in builder.nodes
    ]
    for source, target in pairwise([START, *line]):
        builder.add_edge(source, target)
    direct = frozenset(name for name, tool in tools.tools_by_name.items() if tool.return_direct)
    routes = Routes(line[0], _STRUCTURE if _STRUCTURE in builder.nodes else END, fans_out, direct)
    if not tools.tools_by_name:
        builder.add_edge(line[-1], routes.last)
        return
    if after is None:
        builder.add_conditional_edges("agent", routes.should_continue, ["tools", routes.last])
    else:
        ends = [routes.first, "tools", routes.last]
        builder.add_conditional_edges(line[-1], routes.post_model_hook_router, ends)
    if direct:
        builder.add_conditional_edges("tools", routes.route_tool_responses, [routes.first, END])
    else:
        builder.add_edge("tools", routes.first)
