"""The arguments of a tool that come from the run, and never from the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin
from weakref import WeakKeyDictionary

from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel

from perdure._langchain.tools.requests import ToolRuntime
from perdure._model.constants import MISSING
from perdure._model.foreign import rebuilt
from perdure._model.hints import required_hints, signature_of

_PACKAGES = ("langchain_core.", "perdure.")
_plain_schemas: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


class InjectedState(InjectedToolArg):
    """`Annotated[T, InjectedState]` is given the state; `InjectedState("key")`, one key of it."""

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """`Annotated[BaseStore, InjectedStore]` is given the graph's store."""


class Injection:
    """One tool's signature, read once."""

    def __init__(self, tool: BaseTool) -> None:
        self.tool, self.is_plain = tool, _is_plain(tool)
        self.state: dict[str, str | None] = {}  # by parameter: the key, or None for all of it
        self.store: list[str] = []
        self.runtime: dict[str, Any] = {}  # by parameter: LangGraph's class, if it wants that
        self.hidden: set[str] = set()  # whatever the model sends for these is dropped
        schema = tool.get_input_schema()
        for name, hint in {**_hints(tool), **get_all_basemodel_annotations(schema)}.items():
            self._read(name, list(_marks(hint)))
        self.optional = {name for name, f in get_fields(schema).items() if not _is_required(f)}

    def _read(self, name: str, marks: list[Any]) -> None:
        states = [mark for mark in marks if _is(mark, InjectedState)]
        if len(states) > 1:
            raise ValueError(
                f"Parameter {name!r} of tool {self.tool.name!r} is annotated with InjectedState "
                "more than once. Use one parameter for each key."
            )
        if states:
            self.state[name] = getattr(states[0], "field", None)
        elif any(_is(mark, InjectedStore) for mark in marks):
            self.store.append(name)
        elif name == "runtime" or any(_is(mark, ToolRuntime) for mark in marks):
            self.runtime[name] = next(filter(_is_langgraphs, marks), None)
        elif not any(_is(mark, (InjectedToolArg, _DirectlyInjectedToolArg)) for mark in marks):
            return
        self.hidden.add(name)

    @property
    def supplied(self) -> set[str]:
        return {*self.state, *self.store, *self.runtime}

    def arguments(self, given: Any, runtime: ToolRuntime[Any, Any], messages_key: str) -> Any:
        if not self.hidden:
            return given
        if self.store and runtime.store is None:
            raise ValueError(
                f"Cannot inject store into tool {self.tool.name!r}: there is none. "
                "Please compile your graph with a store."
            )
        return {
            **{name: value for name, value in given.items() if name not in self.hidden},
            **self._from_state(runtime.state, messages_key),
            **dict.fromkeys(self.store, runtime.store),
            **{n: rebuilt(runtime, kind) if kind else runtime for n, kind in self.runtime.items()},
        }

    def _from_state(self, state: Any, messages_key: str) -> dict[str, Any]:
        if isinstance(state, list):
            if others := [key for key in self.state.values() if key not in (None, messages_key)]:
                raise ValueError(
                    f"Invalid input to ToolNode. Tool {self.tool.name} requires graph state dict "
                    f"as input, with the keys {others}, but got a list of messages."
                )
            state = {messages_key: state}
        found = {}
        for name, key in self.state.items():
            value = value_in(state, key, MISSING) if key else state
            if value is not MISSING:
                found[name] = value
            elif name not in self.optional:
                error = KeyError(key) if isinstance(state, Mapping) else AttributeError(key)
                error.add_note(
                    f"Tool {self.tool.name!r} needs {key!r} from the state, which lacks it. "
                    f"Set that key first, or give the parameter {name!r} a default."
                )
                raise error
        return found


def value_in(state: Any, key: str, default: Any = None) -> Any:
    return state.get(key, default) if isinstance(state, Mapping) else getattr(state, key, default)


def plain_arguments(tool: BaseTool, given: Any) -> dict[str, Any] | None:
    """Validated, as the tool's function takes them. None unless they are just its schema's fields.

    LangChain gives the same, but searches the schema for injected arguments on each call.
    """
    schema: Any = tool.args_schema
    if not (type(given) is dict and isinstance(schema, type) and issubclass(schema, BaseModel)):
        return None
    if (is_plain := _plain_schemas.get(schema)) is None:
        is_plain = _plain_schemas[schema] = _is_plain_schema(schema)
    if not is_plain or getattr(tool, "_injected_args_keys", True):
        return None
    valid = schema.model_validate(given)
    return {name: getattr(valid, name) for name in schema.model_fields}


def _is_plain_schema(schema: type[BaseModel]) -> bool:
    """LangChain passes on the keys that a dump has, and has rules for two names."""
    fields, config = schema.model_fields, schema.model_config
    marks = (
        mark for hint in get_all_basemodel_annotations(schema).values() for mark in _marks(hint)
    )
    return bool(fields) and not (
        fields.keys() & {"args", "kwargs"}
        or any(field.exclude or getattr(field, "exclude_if", None) for field in fields.values())
        or config.get("extra") == "allow"
        or config.get("serialize_by_alias")
        or schema.model_computed_fields
        or schema.__pydantic_root_model__
        or schema.__pydantic_decorators__.model_serializers
        or any(_is(mark, (InjectedToolArg, _DirectlyInjectedToolArg)) for mark in marks)
    )


def _is_plain(tool: BaseTool) -> bool:
    """Whether it is only a function, which does not ask for LangChain's callbacks."""
    if not (isinstance(tool, StructuredTool) and type(tool).__module__.startswith(_PACKAGES)):
        return False
    try:
        functions = filter(None, (tool.func, tool.coroutine))
        return all("callbacks" not in signature_of(one).parameters for one in functions)
    except (TypeError, ValueError):  # it publishes no signature
        return False


def _hints(tool: BaseTool) -> dict[str, Any]:
    """A tool with a schema of its own may declare injected parameters only on its function."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    with suppress(NameError, TypeError):
        hints = required_hints(function)
        return {name: hint for name, hint in hints.items() if name != "return"}
    return {}


def _marks(hint: Any) -> Iterator[Any]:
    """The classes and `Annotated` metadata at the top of an annotation."""
    origin = get_origin(hint)
    if origin in (Annotated, Union, UnionType):
        for part in get_args(hint):
            yield from _marks(part)
    else:
        yield origin or hint


def _is(mark: Any, kind: type | tuple[type, ...]) -> bool:
    """A tool from a library may have the real LangGraph's mark of the same name."""
    given = mark if isinstance(mark, type) else type(mark)
    if _is_langgraphs(given) and isinstance(kind, type):
        return given.__name__ == kind.__name__
    return issubclass(given, kind)


def _is_langgraphs(mark: Any) -> bool:
    return getattr(mark, "__module__", "") == "langgraph.prebuilt.tool_node"


def _is_required(field: Any) -> bool:
    return bool(field.is_required() if hasattr(field, "is_required") else field.required)
