"""Reads a state schema: its keys, the channel of each, and their declared defaults."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

from perdure._model.channels import (
    BaseChannel,
    BinaryOperatorAggregate,
    DeltaChannel,
    LastValue,
)
from perdure._model.constants import ROOT
from perdure._model.foreign import native_marker
from perdure._model.hints import required_hints, signature_of
from perdure._model.managed import ManagedValueSpec, is_managed_value

Key = BaseChannel | ManagedValueSpec

_QUALIFIERS = {"Required", "NotRequired", "ReadOnly"}  # from typing or typing_extensions


def is_pydantic(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__pydantic_fields__")


def is_record(kind: object) -> bool:
    """Whether nodes get an instance of this schema, and not a dict."""
    return is_pydantic(kind) or (isinstance(kind, type) and dataclasses.is_dataclass(kind))


def annotations_of(schema: Any) -> dict[str, Any] | None:
    """The schema's fields, or None if the state is one bare value."""
    if get_origin(schema) is Annotated:
        return None
    schema = get_origin(schema) or schema
    if is_pydantic(schema):
        return {name: field.rebuild_annotation() for name, field in schema.model_fields.items()}
    if not isinstance(schema, type):
        return None
    hints = required_hints(schema)
    if not hints and not hasattr(schema, "__total__") and not is_record(schema):
        return None
    return {name: hint for name, hint in hints.items() if not _is_class_variable(hint)}


def _is_class_variable(annotation: Any) -> bool:
    return ClassVar in (annotation, get_origin(annotation))


def keys_of(schema: Any) -> dict[str, Key]:
    annotations = annotations_of(schema)
    if annotations is None:
        annotations = {ROOT: schema}
    return {name: _key(name, annotation) for name, annotation in annotations.items()}


def _key(name: str, annotation: Any) -> Key:
    bare = _unwrap(annotation)[0]
    channel: BaseChannel = LastValue(annotation)
    for marker in map(partial(native_marker, name), _markers(annotation)):
        if is_managed_value(marker):
            return marker
        if isinstance(marker, BaseChannel):
            channel = copy(marker)
            if isinstance(channel, DeltaChannel):
                channel.typ = bare
            break
        if isinstance(marker, type) and issubclass(marker, BaseChannel):
            channel = marker(bare)
            break
        if _is_reducer(name, marker):
            channel = BinaryOperatorAggregate(bare, marker)
    channel.key = name
    return channel


def _unwrap(annotation: Any) -> tuple[Any, list[Any]]:
    """The type under all wrappers, and the `Annotated` metadata met on the way."""
    metadata: list[Any] = []
    while True:
        origin = get_origin(annotation)
        if origin is Annotated:
            annotation, *inner = get_args(annotation)
            metadata[:0] = inner
        elif getattr(origin, "_name", None) in _QUALIFIERS:
            (annotation,) = get_args(annotation)
        elif type(annotation).__name__ == "TypeAliasType":
            annotation = annotation.__value__
        else:
            return annotation, metadata


def _markers(annotation: Any) -> Iterator[Any]:
    bare, metadata = _unwrap(annotation)
    if get_origin(bare) in (Union, UnionType):
        members = [member for member in get_args(bare) if member is not NoneType]
        if len(members) == 1:
            yield from _markers(members[0])
    yield from metadata


def _is_reducer(key: str, marker: Any) -> bool:
    if not callable(marker) or isinstance(marker, type):
        return False
    try:
        signature = signature_of(marker)
    except ValueError:  # built-ins such as `max` publish none
        return True
    try:
        signature.bind(None, None)
    except TypeError:
        if inspect.isroutine(marker):
            raise ValueError(
                f"Invalid reducer for key {key!r}: it must take (value, update), "
                f"but takes {signature}."
            ) from None
        return False
    return True


def defaults_of(schema: Any) -> dict[str, Callable[[], Any]]:
    """A factory for each default that a dataclass or pydantic schema declares."""
    if is_pydantic(schema):
        return {
            name: partial(field.get_default, call_default_factory=True)
            for name, field in schema.model_fields.items()
            if not field.is_required()
            and not getattr(field, "default_factory_takes_validated_data", False)
        }
    factories: dict[str, Callable[[], Any]] = {}
    for field in dataclasses.fields(schema) if is_record(schema) else ():
        if field.default_factory is not dataclasses.MISSING:
            factories[field.name] = field.default_factory
        elif field.default is not dataclasses.MISSING:
            factories[field.name] = partial(deepcopy, field.default)
    return factories


def constructor_of(schema: Any) -> Callable[[dict[str, Any]], Any] | None:
    """What turns a dict of values into the schema's own type, if that is not a dict."""
    if not is_record(schema):
        return None
    if is_pydantic(schema):
        return lambda values: schema(**values)
    taken = {field.name for field in dataclasses.fields(schema) if field.init}
    return lambda values: schema(**{k: v for k, v in values.items() if k in taken})
