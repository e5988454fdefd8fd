"""Which errors of a tool go back to the model, and in what words."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

from langchain_core.tools import ToolException
from pydantic import ValidationError

from perdure._drive.attempt import is_failure
from perdure._model.hints import signature_of
from perdure._plan.actions import hints_of

# Models read these, and prompts are tuned to them, so they match LangGraph's.
INVALID_TOOL_NAME_ERROR_TEMPLATE = (
    "Error: {requested_tool} is not a valid tool, try one of [{available_tools}]."
)
"""What the model is told when it calls a tool that does not exist."""
TOOL_CALL_ERROR_TEMPLATE = "Error: {error}\n Please fix your mistakes."
"""What the model is told of an error that `handle_tool_errors` catches and does not word."""
_DETAILS = (
    " tool '{tool_name}' with kwargs {tool_kwargs} with error:\n"
    " {error}\n Please fix the error and try again."
)
TOOL_EXECUTION_ERROR_TEMPLATE = "Error executing" + _DETAILS
"""Words for a tool that failed as it ran, for your own handlers. `ToolNode` does not use them."""
TOOL_INVOCATION_ERROR_TEMPLATE = "Error invoking" + _DETAILS
"""What the model is told when its arguments do not fit the tool's schema."""

Handling = bool | str | Callable[..., Any] | type[Exception] | tuple[type[Exception], ...]


class ToolInvocationError(ToolException):
    """The model's arguments do not fit the tool's schema."""

    def __init__(
        self,
        tool_name: str,
        source: ValidationError,
        tool_kwargs: dict[str, Any],
        filtered_errors: Sequence[Any] | None = None,
    ) -> None:
        self.tool_name, self.source, self.tool_kwargs = tool_name, source, tool_kwargs
        self.filtered_errors = filtered_errors
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in filtered_errors or ()]
        self.message = TOOL_INVOCATION_ERROR_TEMPLATE.format(
            tool_name=tool_name,
            tool_kwargs=tool_kwargs,
            error=source if filtered_errors is None else "\n".join(faults),
        )
        super().__init__(self.message)


def unknown_tool(name: str, known: Iterable[str]) -> str:
    return INVALID_TOOL_NAME_ERROR_TEMPLATE.format(
        requested_tool=name, available_tools=", ".join(known)
    )


def faults_of_model(error: ValidationError, supplied: set[str]) -> list[dict[str, Any]]:
    """The details of `error`, without the injected arguments, which the model must not see."""
    faults = [dict(e) for e in error.errors() if not supplied.intersection(e["loc"][:1])]
    for fault in faults:
        if isinstance(given := fault.get("input"), dict):
            fault["input"] = {name: v for name, v in given.items() if name not in supplied}
    return faults


def report_bad_arguments(error: ToolInvocationError) -> str:
    """The default handler: the model hears of its own mistakes, and other errors stop the run."""
    return error.message


class ErrorPolicy:
    def __init__(self, handling: Handling | None) -> None:
        self._kinds: tuple[type[Exception], ...] = (Exception,)
        self._words: Callable[[Any], Any] = lambda e: TOOL_CALL_ERROR_TEMPLATE.format(error=repr(e))
        if not handling:
            self._kinds = ()
        elif isinstance(handling, type | tuple):
            self._kinds = _exceptions(handling if isinstance(handling, tuple) else (handling,))
        elif isinstance(handling, str):
            self._words = lambda _: handling
        elif callable(handling):
            self._kinds, self._words = _handled_types(handling), handling
        elif handling is not True:
            raise ValueError(
                "handle_tool_errors must be a bool, a text, a function, an exception class or "
                f"a tuple of those classes, not {handling!r}."
            )

    def content_or_raise(self, error: Exception) -> Any:
        if not (isinstance(error, self._kinds) and is_failure(error)):
            raise error
        return self._words(error)


def _handled_types(handler: Callable[..., Any]) -> tuple[type[Exception], ...]:
    """The exceptions that the annotation of the handler's parameter names."""
    try:
        first = next(iter(signature_of(handler).parameters), "")
    except ValueError:  # a built-in
        first = ""
    hint = hints_of(handler).get(first, Any)
    if hint is Any or hint is BaseException:
        return (Exception,)
    return _exceptions(get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,))


def _exceptions(kinds: tuple[Any, ...]) -> tuple[type[Exception], ...]:
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise ValueError(
                f"handle_tool_errors names {kind!r}, which is no exception class. Name one, such "
                "as ValueError, or several, in a tuple or as the union that a handler takes."
            )
    return kinds
