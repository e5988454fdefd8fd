"""Turns what `create_react_agent` takes as a model and as a prompt into Runnables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableSequence
from langchain_core.tools import BaseTool

from perdure._langchain.model_call.clients import with_each_fallback
from perdure._langchain.pair import FunctionPair
from perdure._langchain.tools.injection import value_in
from perdure._plan.actions import is_async

Prompt = SystemMessage | str | Callable[..., Any] | Runnable[Any, Any]
"""The `prompt` of `create_react_agent`: a system message or its text, or a function or
`Runnable` that makes the model's input from the state."""
PROMPT_RUNNABLE_NAME = "Prompt"
"""The name under which tracers see an agent's prompt being applied."""


def prompt_runnable(prompt: Prompt | None) -> Runnable[Any, Any]:
    """From the state to the model's input."""
    if isinstance(prompt, Runnable):
        return prompt
    if callable(prompt):
        func, afunc = (None, prompt) if is_async(prompt) else (prompt, None)
        return FunctionPair(func, afunc, name=PROMPT_RUNNABLE_NAME)
    if not isinstance(prompt, SystemMessage | str | None):
        raise ValueError(
            f"Got unexpected type for `prompt`: {type(prompt)}. "
            "Give a text, a SystemMessage, a function of the state or a Runnable."
        )
    system = SystemMessage(prompt) if isinstance(prompt, str) else prompt

    async def prepend(io: Any, state: Any, config: Any) -> list[Any]:
        return [*([system] if system else []), *value_in(state, "messages")]

    return FunctionPair.of(prepend, PROMPT_RUNNABLE_NAME)


def with_tools(model: Any, tools: Sequence[BaseTool], builtin: Sequence[dict[str, Any]]) -> Any:
    """A model that knows the tools. `builtin` are those that its provider runs."""
    if isinstance(model, str):
        model = _named(model)
    if not (should_bind_tools(model, tools, len(builtin)) and (tools or builtin)):
        return model
    if not hasattr(model, "bind_tools"):
        raise TypeError(
            f"The model, a {type(model).__name__}, has no bind_tools(). Give a chat model, a name "
            "such as 'openai:gpt-5', or a chain around a model that has the tools bound."
        )
    return with_each_fallback(model, lambda chat: chat.bind_tools([*tools, *builtin]))


def _named(name: str) -> Any:
    try:
        chat_models = import_module("langchain.chat_models")
    except ImportError as error:
        raise ImportError(
            f"Naming a model ({name!r}) needs the package langchain: `pip install langchain`. "
            "Or pass a chat model object."
        ) from error
    return chat_models.init_chat_model(name)


def should_bind_tools(model: Any, tools: Sequence[BaseTool], num_builtin: int = 0) -> bool:
    """False if the model has these tools bound already. Raises if it has others."""
    model = _model_step(model)
    bound = model.kwargs.get("tools") if isinstance(model, RunnableBinding) else None
    if bound is None:
        return True
    names = [name for entry in bound for name in _bound_names(entry)]
    if (count := len(names) - num_builtin) != len(tools):
        raise ValueError(
            f"The model has {count} tools bound, but the agent was given {len(tools)}. "
            "Give both the same tools, or pass the model without bind_tools()."
        )
    if missing := {tool.name for tool in tools}.difference(names):
        raise ValueError(f"Missing tools {missing} in the model.bind_tools(). Bind them too.")
    return False


def _bound_names(entry: Any) -> list[str | None]:
    """Each provider has its own format, and Google's holds several tools in one entry."""
    if group := value_in(entry, "function_declarations"):
        return [value_in(declaration, "name") for declaration in group]
    return [value_in(value_in(entry, "function") or value_in(entry, "toolSpec") or entry, "name")]


def _model_step(model: Any) -> Any:
    steps = model.steps if isinstance(model, RunnableSequence) else ()
    return next((s for s in steps if isinstance(s, RunnableBinding | BaseChatModel)), model)


def bare_model(model: Any) -> Any:
    """The chat model inside a chain or a binding."""
    model = _model_step(model)
    while isinstance(model, RunnableBinding):
        model = model.bound
    if not hasattr(model, "with_structured_output"):
        raise TypeError(f"response_format needs a chat model, not a {type(model).__name__}.")
    return model
