"""The copies of tools that an agent offers its model, with names that every provider takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import wraps
from typing import Any

from langchain_core.tools import BaseTool

from perdure._langchain.model_call.requests import LONGEST_NAME, spelled
from perdure._model.ids import digest
from perdure.agents.tool_content import content_of

_OWN_NAME = "perdure_name"  # in a copy's metadata


def offered(tools: Sequence[BaseTool]) -> list[BaseTool]:
    """A name that is valid stays. One that would be too long or not unique ends in a digest."""
    taken = Counter(spelled(tool.name) for tool in tools)
    copies = []
    for tool in tools:
        name = spelled(tool.name)
        is_unclear = name != tool.name and (taken[name] > 1 or not name.strip("_"))
        if is_unclear or not 0 < len(name) <= LONGEST_NAME:
            name = f"{name[: LONGEST_NAME - 9]}_{digest(tool.name)[:8]}"
        copies.append(_copy(tool, name))
    return copies


def own_name(tool: BaseTool) -> str:
    """What permissions, approvals and events call it."""
    return str((tool.metadata or {}).get(_OWN_NAME, tool.name))


def _by_field_name(schema: Any) -> Any:
    """LangChain shows a model the names of fields. Pydantic would drop one that has an alias."""
    if not any(field.validation_alias for field in getattr(schema, "model_fields", {}).values()):
        return schema
    body = {"model_config": {"populate_by_name": True}, "__doc__": schema.__doc__}
    return type(schema.__name__, (schema,), {**body, "__module__": schema.__module__})


def _copy(tool: BaseTool, name: str) -> BaseTool:
    """LangChain turns a result into text as soon as `_run` returns, so ours is made there."""

    def converted(result: Any) -> Any:
        if tool.response_format == "content":
            return content_of(result)
        is_pair = isinstance(result, tuple) and len(result) == 2
        return (content_of(result[0]), result[1]) if is_pair else result

    @wraps(tool._run)  # LangChain reads from the signature what to pass
    def run(*args: Any, **kwargs: Any) -> Any:
        return converted(tool._run(*args, **kwargs))

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        return converted(await tool._arun(*args, **kwargs))

    marks = {**(tool.metadata or {}), _OWN_NAME: tool.name} if name != tool.name else tool.metadata
    schema = _by_field_name(tool.args_schema)
    copy = tool.model_copy(update={"name": name, "metadata": marks, "args_schema": schema})
    vars(copy).update(_run=run, _arun=arun)
    return copy
