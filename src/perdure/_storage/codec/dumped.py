"""Instances from the fields that LangGraph stored for them.

LangGraph stores a pydantic model as its `model_dump()`, in which nested models and dataclasses
are dicts, and it stores every tuple as a list. The class's annotations say what they were, so no
constructor or validator runs. The exception is a model with serializers of its own, whose work only
its validators can undo.
"""

from __future__ import annotations

import dataclasses
from collections import abc, deque
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from typing_extensions import is_typeddict

from perdure._model.hints import required_hints
from perdure._storage.codec import bases, classes
from perdure._storage.codec.thaw import _model, _object_or_data

_SEQUENCES = (list, deque, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)


def instance(kind: Any, dump: dict[str, Any]) -> Any:
    """None if `kind` cannot have such fields."""
    if classes.is_model(kind) and kind.__pydantic_root_model__ and dump.keys() != {"root"}:
        dump = {"root": dump}
    if classes.is_model(kind) and _has_serializers(kind):
        with suppress(ValueError, TypeError):  # LangGraph then leaves the fields as they are, too
            given = dump["root"] if kind.__pydantic_root_model__ else dump
            return kind.model_validate(given, strict=False, by_name=True)
    hints = _hints(kind)
    fields = {name: _restored(hints.get(name), value) for name, value in dump.items()}
    if classes.is_model(kind):
        known = {*kind.__pydantic_fields__, *kind.model_computed_fields}
        extra = {name: value for name, value in fields.items() if name not in known}
        if kind.model_config.get("extra") != "allow":
            extra = {}
        dropped = {*extra, *kind.model_computed_fields}
        own = {name: value for name, value in fields.items() if name not in dropped}
        return _model(kind, own, [], extra or None, None)
    as_base = ({}, fields) if bases.field_names(kind) is not None else (fields,)
    found = _object_or_data(kind, "", None, *as_base)
    return None if type(found) is classes.Unresolved else found


@bases.per_class
def _has_serializers(kind: Any) -> bool:
    """Of those that `model_dump()` uses."""
    from pydantic import PlainSerializer, WrapSerializer

    def marks(hint: Any) -> bool:
        if isinstance(hint, PlainSerializer | WrapSerializer):
            return "json" not in hint.when_used
        return any(map(marks, get_args(hint)))

    decorators = kind.__pydantic_decorators__
    methods = (*decorators.field_serializers.values(), *decorators.model_serializers.values())
    fields = kind.__pydantic_fields__.values()
    return any("json" not in method.info.when_used for method in methods) or any(
        marks(hint) for field in fields for hint in (field.annotation, *field.metadata)
    )


def _hints(kind: Any) -> dict[str, Any]:
    if classes.is_model(kind):
        return {name: field.annotation for name, field in kind.__pydantic_fields__.items()}
    with suppress(Exception):  # an annotation may name what cannot be imported here
        return required_hints(kind)
    return {}


def _restored(hint: Any, value: Any) -> Any:
    origin, given = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return _restored(given[0], value)
    if hasattr(hint, "__value__"):  # made by a `type` statement
        return _restored(hint.__value__, value)
    if origin in (Union, UnionType):
        return _restored(next((one for one in given if _fits(one, value)), None), value)
    if _is_root_model(origin) and not isinstance(value, origin):
        return instance(origin, {"root": value})
    if type(value) is dict:
        return _from_dict(origin, given, value)
    if type(value) is not list:
        return value
    if origin is tuple:
        each = given if len(given) == len(value) and ... not in given else given[:1] * len(value)
        return tuple(map(_restored, each, value)) if each else tuple(value)
    return (
        [_restored(given[0], item) for item in value] if origin in _SEQUENCES and given else value
    )


def _from_dict(origin: Any, given: tuple[Any, ...], value: dict[Any, Any]) -> Any:
    if _is_record(origin):
        found = instance(origin, value)
        return value if found is None else found
    if is_typeddict(origin):
        hints = _hints(origin)
        return {key: _restored(hints.get(key), item) for key, item in value.items()}
    if _is_mapping(origin) and len(given) == 2:
        return {key: _restored(given[1], item) for key, item in value.items()}
    return value


def _fits(hint: Any, value: Any) -> bool:
    """Whether `value` could be the dump of this member of a union."""
    origin, given = get_origin(hint) or hint, get_args(hint)
    if origin in (Annotated, Union, UnionType):
        return any(_fits(one, value) for one in (given[:1] if origin is Annotated else given))
    if origin is Literal:
        return value in given
    if _is_root_model(origin):
        return _fits(_hints(origin)["root"], value)
    if type(value) is list:
        each = origin in _SEQUENCES and given and _is_record(given[0])
        return (
            all(_fits(given[0], one) for one in value) if each else origin in (*_SEQUENCES, tuple)
        )
    if type(value) is not dict:
        return isinstance(origin, type) and origin is type(value)
    if not _is_record(origin):
        return is_typeddict(origin) or _is_mapping(origin)
    hints = _hints(origin)
    names = {*hints, *getattr(origin, "model_computed_fields", ())}
    is_open = getattr(origin, "model_config", {}).get("extra") == "allow"
    tags = [name for name in hints if get_origin(hints[name]) is Literal]
    same = value.keys() >= names if is_open else value.keys() == names
    return same and all(_fits(hints[name], value[name]) for name in tags)


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (classes.is_model(kind) or dataclasses.is_dataclass(kind))


def _is_root_model(kind: Any) -> bool:
    return _is_record(kind) and getattr(kind, "__pydantic_root_model__", False)


def _is_mapping(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, abc.Mapping)
