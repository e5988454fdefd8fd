"""`@tool`: a function as a LangChain tool, whatever its parameters are called."""

# Annotations are not postponed here, since LangChain would evaluate those of `_run` on each call.
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Annotated, Any, get_args, get_origin, overload

from langchain_core.runnables import RunnableConfig, run_in_executor
from langchain_core.tools import BaseTool, StructuredTool
from pydantic import BaseModel, ConfigDict, Field, create_model

from perdure._langchain.schemas import readable
from perdure._langchain.tools.injection import plain_arguments
from perdure._langchain.tools.node import NEEDS_APPROVAL, needs_approval
from perdure._langchain.tools.requests import ToolRuntime
from perdure._model.hints import required_hints, signature_of, written_hints
from perdure._plan.actions import is_async, name_of
from perdure.agents.permissions import Approval

_CONFIGS = (RunnableConfig, RunnableConfig | None)


class FunctionTool(StructuredTool):
    """Can still be called as the function that it was made from.

    Its arguments travel as one value, since LangChain has a `config` and `callbacks` of its own.
    """

    config_parameter: str | None = None  # the one that is annotated with RunnableConfig

    @property
    def function(self) -> Any:
        return self.func or self.coroutine

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        if (named := plain_arguments(self, tool_input)) is not None:
            return (((), named),), {}
        return (super()._to_args_and_kwargs(tool_input, tool_call_id),), {}

    def _run(self, given: Any, *, config: RunnableConfig) -> Any:  # type: ignore[override]
        return super()._run(config=config) if self.func is None else self._with(given, config)

    async def _arun(self, given: Any, *, config: RunnableConfig) -> Any:  # type: ignore[override]
        if self.coroutine is None:
            return await run_in_executor(config, self._with, given, config)
        return await self._with(given, config)

    def _with(self, given: Any, config: RunnableConfig) -> Any:
        args, kwargs = given
        injected = {self.config_parameter: config} if self.config_parameter else {}
        return self(*args, **kwargs, **injected)


@overload
def tool(
    function: Callable[..., Any] | BaseTool,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    destructive: bool = False,
    approval: Approval | None = None,
) -> BaseTool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    destructive: bool = False,
    approval: Approval | None = None,
) -> Callable[[Any], BaseTool]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    destructive: bool = False,
    approval: Approval | None = None,
) -> Any:
    """Make a tool of a sync or async function, or mark a copy of a LangChain tool.

    The model is shown its name, docstring and parameters. A `destructive` one needs its user's
    approval. With `approval` it needs someone else's, and the session goes on meanwhile.
    """
    if function is None or isinstance(function, str):
        return partial(
            tool,
            name=function or name,
            description=description,
            destructive=destructive,
            approval=approval,
        )
    made = function if isinstance(function, BaseTool) else of_function(function)
    if not isinstance(approval, Approval | None):
        raise TypeError(f"approval must be Approval(allowed=...), not {approval!r:.100}.")
    marks = {**(made.metadata or {}), **_marks(approval or needs_approval(made) or destructive)}
    changes = {"name": name, "description": description, "metadata": marks}
    return made.model_copy(update={key: value for key, value in changes.items() if value})


def _marks(approval: Approval | bool) -> dict[str, Any]:
    """Other libraries use the first key too, so only the second makes a ToolNode refuse it."""
    return {"destructive": True, NEEDS_APPROVAL: approval} if approval else {}


def of_function(function: Any) -> BaseTool:
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            "A tool is a function, a LangChain tool, an MCPServer or agent.as_tool(), "
            f"not {function!r:.100}."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"{function!r:.100} yields, and a tool must return its result. "
            "To report progress, use get_stream_writer()."
        )
    marks = _marks(needs_approval(function)) or None
    if isinstance(function, partial) and isinstance(inner := function.func, FunctionTool):
        function = partial(inner.function, *function.args, **function.keywords)
    elif isinstance(inspect.unwrap(function), BaseTool):
        raise TypeError(
            f"{function!r:.100} decorates a tool, whose parameters it hides. Put @tool above the "
            "other decorators."
        )
    if isinstance(function, partial) or not inspect.isroutine(function):  # 3.14 calls it a routine
        function = _as_function(function)
    name, hints = function.__name__.strip("<>"), required_hints(function)
    config = next((key for key, hint in hints.items() if hint in _CONFIGS), None)
    form: Any = {"coroutine" if is_async(function) else "func": function}
    return FunctionTool(
        name=name,
        description=inspect.getdoc(function) or name,
        args_schema=_arguments(name, function, hints, config),
        config_parameter=config,
        metadata=marks,
        **form,
    )


def _arguments(
    name: str, function: Any, hints: dict[str, Any], config: str | None
) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for key, parameter in signature_of(function).parameters.items():
        hint, is_required = hints.get(key, Any), parameter.default is parameter.empty
        if key == config or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if key.startswith("_") or parameter.kind == parameter.POSITIONAL_ONLY:
            if not is_required:
                continue
            raise TypeError(
                f"A model cannot give tool {name!r} its parameter {key!r}, which starts with '_' "
                "or is positional only. Change that, or give it a default."
            )
        if key in ("Config", "model_config"):
            raise TypeError(
                f"Pydantic reserves the name of parameter {key!r} of tool {name!r}. Rename it."
            )
        if key == "runtime" and hint in (str, int, float, str | None):
            raise TypeError(
                f"In tool {name!r}, a parameter named 'runtime' gets the ToolRuntime. Rename it."
            )
        notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        if text := next((note for note in notes if isinstance(note, str)), None):
            hint = Annotated[hint, Field(description=text)]
        # The types of a runtime's state and context are for the reader, and need no validating.
        hint = ToolRuntime if get_origin(hint) is ToolRuntime else readable(hint)
        fields[key] = hint, ... if is_required else parameter.default
    return create_model(name, __config__=ConfigDict(arbitrary_types_allowed=True), **fields)


def _as_function(given: Any) -> Any:
    """A partial or a callable object. What a partial has filled in is hidden from the model."""
    source = given.func if isinstance(given, partial) else given.__call__
    signature, filled = signature_of(given), getattr(given, "keywords", {})
    left = {name: p for name, p in signature.parameters.items() if name not in filled}

    async def awaited(**kwargs: Any) -> Any:
        return await given(**kwargs)

    function: Any = wraps(source)(awaited if is_async(given) else lambda **kwargs: given(**kwargs))
    function.__name__ = name_of(getattr(given, "func", given))
    function.__signature__ = signature.replace(parameters=list(left.values()))
    function.__annotations__ = {k: v for k, v in written_hints(source).items() if k in left}
    return function
