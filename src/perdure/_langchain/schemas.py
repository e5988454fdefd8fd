"""A graph's input, output and context, as pydantic models and as JSON Schema."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from langchain_core.runnables import RunnableConfig
from langchain_core.utils.pydantic import create_model_v2
from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict, is_typeddict

from perdure._model.channels import BaseChannel
from perdure._model.constants import ROOT
from perdure._model.hints import required_hints
from perdure._plan.schema import defaults_of, is_pydantic, is_record, keys_of


class _Lenient(GenerateJsonSchema):
    """State may hold objects that JSON cannot describe. Those read as "anything"."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def json_of(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_Lenient)


def model_of(name: str, kind: Any) -> type[BaseModel]:
    """`kind` if it is a model, or else a model whose root it is."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind
    return create_model_v2(name, root=readable(kind) or NoneType)


def model_with(name: str, fields: Mapping[str, tuple[Any, Any]]) -> type[BaseModel]:
    """A model from each field's type and default, which is `...` if it has none."""
    twins: dict[Any, Any] = {}
    definitions = {
        key: (_readable(kind, twins), default) for key, (kind, default) in fields.items()
    }
    return create_model_v2(name, field_definitions=definitions)


def config_model(name: str, context_schema: Any, include: Sequence[str]) -> type[BaseModel]:
    hints = required_hints(RunnableConfig)
    fields = {"configurable": context_schema} if context_schema else {}
    fields |= {key: hints[key] for key in hints if key in include and key != "configurable"}
    return model_with(name, {key: (kind, None) for key, kind in fields.items()})


def state_json(name: str, schema: Any, channels: Mapping[str, Any]) -> dict[str, Any]:
    if is_pydantic(schema) or is_typeddict(schema):
        return _own_json(schema)
    keys = [key for key in keys_of(schema) if isinstance(channels[key], BaseChannel)]
    defaults = {key: make() for key, make in defaults_of(schema).items()}
    kinds = {key: channels[key].UpdateType for key in keys}
    if keys == [ROOT]:
        return json_of(create_model_v2(name, root=(readable(kinds[ROOT]), None)))
    fields = {k: (t, defaults.get(k, None if _is_optional(t) else ...)) for k, t in kinds.items()}
    return json_of(model_with(name, fields))


def context_json(schema: Any) -> dict[str, Any]:
    if not (is_record(schema) or is_typeddict(schema)):
        raise ValueError(
            f"Cannot describe the context schema {schema!r}. "
            "Make it a TypedDict, a dataclass or a pydantic model."
        )
    return _own_json(schema)


def _own_json(schema: Any) -> dict[str, Any]:
    if is_pydantic(schema) and issubclass(schema, BaseModel):
        return json_of(schema)
    # Only a wrapper can tell pydantic to put up with the classes in a dataclass's fields.
    lenient = ConfigDict(arbitrary_types_allowed=True)
    wrapped = TypeAdapter(_of(list, (_readable(schema, {}),)), config=lenient)
    whole = wrapped.json_schema(schema_generator=_Lenient)
    definitions, reference = whole["$defs"], whole["items"]["$ref"]
    if repr(reference) in repr(definitions):  # it refers to itself
        return {"$defs": definitions, "$ref": reference}
    own: dict[str, Any] = definitions.pop(reference.rpartition("/")[2])
    return {"$defs": definitions, **own} if definitions else own


def _is_optional(kind: Any) -> bool:
    if get_origin(kind) is Annotated:
        return _is_optional(get_args(kind)[0])
    return get_origin(kind) in (Union, UnionType) and NoneType in get_args(kind)


def readable(kind: Any) -> Any:
    """The type as pydantic takes it: before Python 3.12 it refuses `typing.TypedDict`."""
    return _readable(kind, {})


def _readable(kind: Any, twins: dict[Any, Any], in_dict: bool = False) -> Any:
    if is_typeddict(kind) and sys.version_info < (3, 12):
        return twins.get(kind) or _twin(kind, twins)
    origin, arguments = get_origin(kind), get_args(kind)
    if getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly") and not in_dict:
        return _readable(arguments[0], twins)
    changed = tuple(_readable(part, twins, in_dict) for part in arguments)
    if all(map(operator.is_, arguments, changed)):
        return kind
    return reduce(operator.or_, changed) if origin is UnionType else _of(origin, changed)


def _of(origin: Any, arguments: tuple[Any, ...]) -> Any:
    return origin[arguments[0] if len(arguments) == 1 else arguments]


def _twin(kind: Any, twins: dict[Any, Any]) -> Any:
    make: Any = TypedDict
    twin = twins[kind] = make(kind.__name__, {})  # filled in below, as a field may refer to it
    for name in ("__doc__", "__module__", "__qualname__", "__required_keys__", "__optional_keys__"):
        setattr(twin, name, getattr(kind, name))
    with suppress(AttributeError):
        twin.__pydantic_config__ = kind.__pydantic_config__
    hints = required_hints(kind)
    twin.__annotations__ = {key: _readable(hint, twins, True) for key, hint in hints.items()}
    return twin
