"""The tools with which a model remembers and recalls. The user is the run's, never the model's."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from perdure._drive.current import get_runtime
from perdure._memory.facts import Fact, moment
from perdure._memory.memory import Memory
from perdure._model.constants import ANONYMOUS

_SHOWN = ("subject", "predicate", "object", "valid_from", "valid_until")


def memory_tools(memory: Memory | None = None) -> list[BaseTool]:
    """`remember` and `recall`, on `memory` or, without one, on `runtime.memory`."""

    return _tools(lambda: get_runtime().memory) if memory is None else tools_on(memory)


def tools_on(memory: Memory, follows_run: bool = False) -> list[BaseTool]:
    """With `follows_run`, the store of a server or of a calling graph replaces the memory's."""

    def own() -> Memory:
        runtime = get_runtime()
        replaced = follows_run and runtime.store is not memory.store
        return (Memory(runtime.store) if replaced else memory).for_user(
            runtime.user_id or ANONYMOUS
        )

    return _tools(own)


def _tools(own: Callable[[], Memory]) -> list[BaseTool]:

    def remember(
        subject: Annotated[str, 'Who or what the fact is about; "user" for the user.'],
        predicate: Annotated[str, 'A short relation, such as "lives_in" or "likes".'],
        object: Annotated[str, 'Its value, such as "Paris".'],
        replace: Annotated[
            bool, "True if it takes the place of the earlier value; false if both can hold."
        ] = True,
        valid_from: Annotated[str | None, "Since when it holds (ISO 8601), if not now."] = None,
    ) -> str:
        """Store a lasting fact about the user or their world, for later conversations."""
        fact = _checked(Fact, subject, predicate, object, valid_from=valid_from or None)
        return f"Remembered: {own().remember(fact, replace=replace)}"

    def recall(
        query: Annotated[str, "What to look for. Empty for the newest facts."] = "",
        valid_at: Annotated[str | None, "The time to ask about (ISO 8601), if not now."] = None,
    ) -> str:
        """Look up facts that were stored in this or earlier conversations with the user."""
        facts = own().recall_facts(query, valid_at=_checked(moment, "valid_at", valid_at or None))
        if not facts:
            return "No stored fact matches. An empty query lists the newest."
        shown = [{name: fact.to_dict()[name] for name in _SHOWN} for fact in facts]
        return json.dumps(shown, ensure_ascii=False)

    return [StructuredTool.from_function(f, handle_tool_error=True) for f in (remember, recall)]


def _checked(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A model's bad argument goes back to the model, and does not end the run."""
    try:
        return make(*args, **kwargs)
    except ValueError as error:
        raise ToolException(str(error)) from None
