"""Trees to live values. Objects are filled in directly: no constructor or validator runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from enum import Enum, Flag
from typing import Any

from msgspec.msgpack import Ext

from perdure._storage.codec import classes, kinds, trees
from perdure._storage.codec.classes import BUILT_IN_BASES, Unresolved
from perdure._storage.codec.freeze import Serializer
from perdure._storage.codec.trees import Tree

_CONTAINERS = {trees.TUPLE.code: tuple, trees.SET.code: set, trees.FROZENSET.code: frozenset}
_set = object.__setattr__


class Thawer:
    """With None for `declared`, every class counts as absent, and its instances read as data."""

    def __init__(
        self, declared: Mapping[str, type] | None, fallback: Serializer | None = None
    ) -> None:
        self._declared = declared
        self._fallback = fallback
        self._resolved: dict[str, type | None] = {}

    def thaw(self, tree: Tree) -> Any:
        kind = type(tree)
        if kind is dict:
            fields = {}
            for key, item in tree.items():
                fields[key] = self.thaw(item) if type(item) in (list, dict) else item
            return fields
        if kind is not list:
            return tree
        if not tree:
            return []
        if type(tree[0]) is not Ext:
            return list(map(self.thaw, tree))
        code = tree[0].code
        if code in _CONTAINERS:
            return _CONTAINERS[code](map(self.thaw, tree[1:]))
        if code == trees.MAP.code:
            return dict(map(self.thaw, tree[1:]))
        if code == trees.INTEGER.code:
            return int.from_bytes(tree[1], signed=True)
        if code == trees.TEXT.code:
            return tree[1].decode("utf-8", "surrogatepass")
        if code == trees.FOREIGN.code and self._fallback is not None:
            return self._fallback.loads_typed((tree[1], tree[2]))
        return self._named(code, tree[1], list(map(self.thaw, tree[2:])), tree)

    def _named(self, code: int, name: str, parts: list[Any], tree: Tree) -> Any:
        if code == trees.VALUE.code:
            known = kinds.kind_named(name)
            return known.build(*parts) if known else Unresolved(name, {"value": parts}, tree)
        if code in (trees.CUSTOM.code, trees.FOREIGN.code):
            registration = classes.registered.get(name) if self._declared is not None else None
            if registration is None or registration.decode is None:
                return Unresolved(name, {"value": parts[0]}, tree)
            return registration.decode(parts[0])
        if name not in self._resolved:
            self._resolved[name] = classes.resolve(name, self._declared)
        kind = self._resolved[name]
        if code == trees.ENUM.code:
            member = _member(kind, *parts) if kind and issubclass(kind, Enum) else None
            absent = {"name": parts[0], "value": parts[1]}
            return Unresolved(name, absent, tree) if member is None else member
        is_model = kind is not None and hasattr(kind, "__pydantic_fields_set__")
        if code == trees.MODEL.code:
            fields = {**parts[0], **(parts[2] or {})} if parts[2] else parts[0]
            return _model(kind, *parts) if is_model else Unresolved(name, fields, tree)
        if code != trees.OBJECT.code:
            raise ValueError(f"unknown tag {code}")
        if kind is None or is_model or issubclass(kind, Enum):
            return Unresolved(name, {**parts[0], **dict(zip(["value"], parts[1:]))}, tree)  # noqa: B905
        return _object(kind, *parts)


def _member(kind: type[Enum], name: str | None, value: Any) -> Any:
    if name is not None and name in kind.__members__:
        return kind.__members__[name]
    if issubclass(kind, Flag):
        return kind(value)
    return next((member for member in kind if value is not None and member.value == value), None)


def _model(kind: Any, fields: dict[str, Any], unset: list[int], extra: Any, private: Any) -> Any:
    given = {name for n, name in enumerate(fields) if n not in unset}
    if fields.keys() != kind.__pydantic_fields__.keys():  # the class has changed since
        for name, field in kind.__pydantic_fields__.items():
            if name not in fields and not field.is_required():
                fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    model = object.__new__(kind)
    _set(model, "__dict__", fields)
    _set(model, "__pydantic_fields_set__", given.union(extra) if extra else given)
    if not kind.__pydantic_root_model__:
        _set(model, "__pydantic_extra__", extra)
    if private is not None or not kind.__pydantic_root_model__:
        _set(model, "__pydantic_private__", private)
    return model


def _object(kind: Any, fields: dict[str, Any], *base_value: Any) -> Any:
    if issubclass(kind, BaseException):
        built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        instance = built_in.__new__(kind, *base_value[0])
        instance.args = base_value[0]
    elif base := next((base for base in BUILT_IN_BASES if issubclass(kind, base)), None):
        instance = base.__new__(kind, *base_value)
        if base in (list, dict, set):
            base.__init__(instance, *base_value)
    else:
        instance = object.__new__(kind)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name not in fields:  # the class has gained it since
            if field.default_factory is not dataclasses.MISSING:
                fields[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING and field.init:
                fields[field.name] = field.default
    slots = classes.slots_of(kind)
    for name, value in fields.items():
        if name in slots:
            slots[name].__set__(instance, value)
        elif hasattr(instance, "__dict__"):
            instance.__dict__[name] = value
    return instance
