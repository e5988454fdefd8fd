"""Trees to live values. Objects are filled in directly: no constructor or validator runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from enum import Enum, Flag
from typing import Any

from msgspec.msgpack import Ext

from perdure._storage.codec import bases, classes, kinds, trees
from perdure._storage.codec.classes import Unresolved
from perdure._storage.codec.freeze import Freezer, Serializer
from perdure._storage.codec.trees import Tree

_CONTAINERS = {trees.TUPLE.code: tuple, trees.SET.code: set, trees.FROZENSET.code: frozenset}
_NESTED = frozenset({list, dict})
_MODEL_PARTS: tuple[Any, ...] = (dict, list, dict | None, dict | None)
_MODEL = trees.MODEL.code
_NO_MORE: tuple[Any, ...] = ([{}, None], [None, None])
_set = object.__setattr__


class Thawer:
    """With None for `declared`, every class counts as absent, and its instances read as data.

    A tree that no Freezer made raises one of `trees.MALFORMED`.
    """

    def __init__(
        self, declared: Mapping[str, type] | None, fallback: Serializer | None = None
    ) -> None:
        self._declared = declared
        self._fallback = fallback
        self._resolved: dict[str, type | None] = {}
        self._shapes: dict[tuple[Any, ...], tuple[type, set[str]]] = {}  # see `_model_like_last`

    def freezer(self) -> Freezer:
        """One that stores what this reads."""
        return Freezer(self._declared or {}, self._fallback)

    def thaw(self, tree: Tree) -> Any:
        kind = type(tree)
        if kind is dict:
            fields = tree.copy()
            for key, item in tree.items():
                if type(item) in _NESTED:
                    fields[key] = self.thaw(item) if item else item.copy()
            return fields
        if kind is not list:
            return tree
        if not tree:
            return []
        if type(tree[0]) is not Ext:
            return self._each(tree)
        code = tree[0].code
        if code == _MODEL and _has_only_fields(tree):
            return self._model_like_last(tree)
        if code in _CONTAINERS:
            return _CONTAINERS[code](map(self.thaw, tree[1:]))
        if code == trees.MAP.code:
            return {self.thaw(key): self.thaw(item) for key, item in tree[1:]}
        if code == trees.INTEGER.code:
            return int.from_bytes(tree[1], signed=True)
        if code == trees.TEXT.code:
            return tree[1].decode("utf-8", "surrogatepass")
        return self._instance(code, tree)

    def _model_like_last(self, tree: Tree) -> Any:
        """Most models of a state have a few shapes, so the class is asked about each only once."""
        _, name, fields, unset, extra, _ = tree
        if (known := self._shapes.get(shape := (name, *fields, extra is None, *unset))) is None:
            model = self._instance(_MODEL, tree)
            if unset != trees.DUMPED and _is_as_stored(model, fields, extra):
                self._shapes[shape] = type(model), model.__pydantic_fields_set__.copy()
            return model
        model = object.__new__(known[0])
        _set(model, "__dict__", self.thaw(fields))
        _set(model, "__pydantic_fields_set__", known[1].copy())
        _set(model, "__pydantic_extra__", None if extra is None else {})
        _set(model, "__pydantic_private__", None)
        return model

    def _instance(self, code: int, tree: Tree) -> Any:
        try:
            if code == trees.FOREIGN.code and self._fallback is not None:
                return self._fallback.loads_typed((tree[1], tree[2]))
            value = self._named(code, tree[1], parts := self._each(tree[2:]), tree)
        except trees.MALFORMED:
            raise
        except Exception as error:  # each type has errors of its own for parts that do not fit
            raise ValueError(f"{tree[1]!r:.100} cannot be rebuilt: {error!r:.200}") from error
        if type(value) is Unresolved and value.tree is tree:
            value.parts = parts
        return value

    def _each(self, items: list[Tree]) -> list[Any]:
        return [self.thaw(item) if type(item) in _NESTED else item for item in items]

    def _named(self, code: int, name: str, parts: list[Any], tree: Tree) -> Any:
        if code == trees.VALUE.code:
            known = kinds.kind_named(name)
            if known is None or Unresolved in map(type, parts):
                return Unresolved(name, {"value": parts}, tree)
            return known.rebuild(parts)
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
        if code == _MODEL:
            if not all(map(isinstance, parts, _MODEL_PARTS)):
                raise ValueError(f"these are not the parts of a {name}")
            if kind is not None and parts[1] == trees.DUMPED:
                from perdure._storage.codec.dumped import instance

                if (found := instance(kind, parts[0])) is not None:
                    return found
            if kind is not None and classes.is_model(kind):
                return _model(kind, *parts)
            return _object_or_data(kind, name, tree, {**parts[0], **(parts[2] or {})})
        if code != trees.OBJECT.code:
            raise ValueError(f"unknown tag {code}")
        return _object_or_data(kind, name, tree, {**parts[0]}, *parts[1:])


def _has_only_fields(tree: Tree) -> bool:
    """Whether a model's tree is whole, and has no extra or private attributes."""
    return tree[4:] in _NO_MORE and type(tree[2]) is dict and type(tree[3]) is list


def _is_as_stored(model: Any, fields: dict[str, Any], extra: Any) -> bool:
    """Whether its class is there, and has added nothing to it."""
    return (
        classes.is_model(kind := type(model))
        and not getattr(kind, "__pydantic_root_model__", True)
        and kind.__pydantic_fields__.keys() == fields.keys()
        and (model.__pydantic_extra__, model.__pydantic_private__) == (extra, None)
    )


def _member(kind: type[Enum], name: str | None, value: Any) -> Any:
    if name is not None and name in kind.__members__:
        return kind.__members__[name]
    if issubclass(kind, Flag):
        return kind(value)
    return next((member for member in kind if value is not None and member.value == value), None)


def _model(kind: Any, fields: dict[str, Any], unset: list[int], extra: Any, private: Any) -> Any:
    given = {
        name for n, name in enumerate({**fields, **extra} if extra else fields) if n not in unset
    }
    if fields.keys() != kind.__pydantic_fields__.keys():
        fields = _current_fields(kind, fields, extra or {})
        given &= {*kind.__pydantic_fields__, *(extra or ())}
    if extra is None and kind.model_config.get("extra") == "allow":
        extra = {}
    if kind.__private_attributes__:
        private = _current_private(kind, private or {})
    model = object.__new__(kind)
    _set(model, "__dict__", fields)
    _set(model, "__pydantic_fields_set__", given)
    if not kind.__pydantic_root_model__:
        _set(model, "__pydantic_extra__", extra)
    if private is not None or not kind.__pydantic_root_model__:
        _set(model, "__pydantic_private__", private)
    return model


def _current_fields(kind: Any, stored: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """For a class that has changed. A field that it lost stays readable, as a bare attribute."""
    fields = {}
    for name, field in kind.__pydantic_fields__.items():
        if name in stored or name in extra:
            fields[name] = stored[name] if name in stored else extra.pop(name)
        elif not field.is_required():
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    return {**fields, **stored}


def _current_private(kind: Any, private: dict[str, Any]) -> dict[str, Any]:
    from pydantic_core import PydanticUndefined

    for name, attribute in kind.__private_attributes__.items():
        if name not in private:
            if attribute.default_factory is not None:
                private[name] = attribute.default_factory()
            elif attribute.default is not PydanticUndefined:
                private[name] = attribute.get_default()
    return private


def _object_or_data(kind: Any, name: str, tree: Tree, fields: dict[str, Any], *base: Any) -> Any:
    if kind is not None and classes.is_model(kind) and not base:  # it was a dataclass
        return _model(kind, fields, [], None, None)
    instance = None if kind is None else _blank(kind, *base)
    if instance is None:
        return Unresolved(name, {**fields, "value": base[0]} if base else fields, tree)
    slots = classes.slots_of(kind)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name not in fields:  # the class has gained it since
            if field.default_factory is not dataclasses.MISSING:
                fields[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING and (field.init or field.name in slots):
                fields[field.name] = field.default
    for key, value in fields.items():
        if key in slots:
            slots[key].__set__(instance, value)
        elif kind.__dictoffset__:
            vars(instance)[key] = value
    return instance


def _blank(kind: Any, *stored: Any) -> Any:
    """An instance without its attributes, or None if the class no longer fits what was stored."""
    if issubclass(kind, Enum) or classes.is_model(kind) or not bases.is_all_attributes(kind):
        return None
    if issubclass(kind, BaseException):
        if [*map(type, stored)] != [tuple]:
            return None
        built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error = built_in.__new__(kind, *stored[0])
        vars(BaseException)["args"].__set__(error, stored[0])
        return error
    base = bases.base_of(kind)
    if base is None or not stored:
        return object.__new__(kind) if base is None and not stored else None
    (plain,) = stored
    if type(plain) is dict and (names := bases.field_names(kind)) is not None:
        plain = {**getattr(kind, "_field_defaults", {}), **plain}
        plain = tuple(plain[name] for name in names) if plain.keys() >= set(names) else None
    return base.make(kind, plain) if type(plain) is base.type else None
