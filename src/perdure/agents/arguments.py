"""Checks a call's arguments against what the model was shown of its tool."""

from __future__ import annotations

from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel

from perdure._model.hints import signature_of
from perdure._model.json_schemas import misfits
from perdure._model.unknown_keys import unknown_keys

# LangChain takes these for its own, or renames them, and the function never gets them.
_NOT_PASSED = ("config", "self", "v__args", "v__kwargs")


def unknown_in(tool: BaseTool, args: dict[str, Any]) -> str:
    """Names the arguments that the tool would ignore. Empty if there are none."""
    if isinstance(tool, Tool) and tool.args_schema is None:  # it takes one, under any name
        return ""
    schema: Any = tool.tool_call_schema
    if not isinstance(schema, dict):
        schema = schema.model_json_schema() if issubclass(schema, BaseModel) else schema.schema()
        if getattr(tool.args_schema, "model_config", {}).get("extra") == "allow":
            schema = {**schema, "additionalProperties": True}
    return "\n".join(unknown_keys(schema, args))


def misfit_of(tool: BaseTool, args: dict[str, Any]) -> str:
    """Why the tool would not take these arguments. Empty if it would."""
    schema: Any = tool.tool_call_schema
    if unknown := unknown_in(tool, args):
        return unknown
    if isinstance(schema, dict):
        return misfits(schema, args)
    try:
        if issubclass(schema, BaseModel) and tool.args_schema is not None:
            schema.model_validate(args)
    except ValueError as error:
        return str(error)
    return ""


def check_parameters(tool: BaseTool) -> None:
    """Refuse a LangChain tool whose function would not get an argument that the model gives."""
    if type(tool) is not StructuredTool or not (function := tool.func or tool.coroutine):
        return
    schema: Any = tool.tool_call_schema
    shown = schema.get("properties", ()) if isinstance(schema, dict) else get_fields(schema)
    lost = [name.removeprefix("v__") for name in _NOT_PASSED if name in shown]
    if "model_config" in signature_of(function).parameters and "model_config" not in shown:
        lost.append("model_config")
    if lost:
        raise TypeError(
            f"LangChain would not pass tool {tool.name!r} its parameter {lost[0]!r}. Rename that, "
            "or give the agent the plain function or an MCPServer."
        )
