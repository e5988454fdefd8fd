"""Live values to trees."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, Flag
from functools import cached_property
from typing import Any, Protocol

from perdure._model.errors import UnstorableValueError
from perdure._storage.codec import classes, kinds, trees
from perdure._storage.codec.trees import Tree
from perdure._storage.codec.watch import Watch

_TOO_DEEP = f"it contains itself, or is nested more than {trees.MAX_DEPTH} levels deep"


class Serializer(Protocol):
    """LangGraph's serializer interface."""

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]: ...

    def loads_typed(self, data: tuple[str, bytes]) -> Any: ...


class Unstorable(Exception):
    """Says what could not be stored. Whoever catches it knows the node and the key."""

    def __init__(self, value: Any, why: str = "") -> None:
        self.kind = type(value)
        self.why = why
        self.path: list[str] = []

    def explained(self, where: str) -> UnstorableValueError:
        inside = f" at {''.join(reversed(self.path))[:200]}" if self.path else ""
        advice = (
            f": {self.why}."
            if self.why
            else ". Store plain data, a dataclass or a pydantic model; or name the class in the "
            "state schema, or pass it to perdure.checkpoint.register(). A live resource belongs "
            "in the run's context, or under an UntrackedValue key."
        )
        module = "" if self.kind.__module__ == "builtins" else f"{self.kind.__module__}."
        return UnstorableValueError(
            f"Cannot store {where}: it holds a {module}{self.kind.__qualname__}{inside}{advice}"
        )


def is_text(value: str) -> bool:
    """Whether `value` has no lone surrogate."""
    try:
        return value.isascii() or bool(value.encode())
    except UnicodeEncodeError:
        return False


class Freezer:
    def __init__(self, declared: Mapping[str, type], fallback: Serializer | None = None) -> None:
        self._declared = declared
        self._fallback = fallback

    def freeze(self, value: Any, watch: Watch | None = None) -> Tree:
        """`watch` is shown every mutable part of `value`."""
        try:
            return self._tree(value, watch, trees.MAX_DEPTH)
        except RecursionError:
            raise Unstorable(value, _TOO_DEEP) from None

    def freeze_items(self, items: list[Any], start: int, watch: Watch) -> list[Tree]:
        """The trees of a list's items from `start` on. The list itself is not watched."""
        try:
            return self._items([], items[start:], watch, trees.MAX_DEPTH - 1, -start)
        except RecursionError:
            raise Unstorable(items, _TOO_DEEP) from None

    def _tree(self, value: Any, watch: Watch | None, room: int) -> Tree:
        kind = type(value)
        if kind is str:
            if value.isascii() or is_text(value):
                return value
            return [trees.TEXT, value.encode("utf-8", "surrogatepass")]
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            return [trees.INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
        if value is None or kind is bool or kind is float or kind is bytes:
            return value
        if not room:
            raise RecursionError
        if kind is dict:
            if watch is not None:
                watch.mapping(value)
            return self._dict(value, watch, room - 1) if value else {}
        if kind is list:
            if watch is not None:
                watch.container(value)
            return self._items([], value, watch, room - 1) if value else []
        if kind is tuple:
            return self._items([trees.TUPLE], value, watch, room - 1)
        if kind is set or kind is frozenset:
            if watch is not None:
                watch.container(value)
            items = sorted(self._items([], value, watch, room - 1), key=trees.pack)
            return [trees.SET if kind is set else trees.FROZENSET, *items]
        return self._instance(value, kind, watch, room - 1)

    def _items(
        self, tree: list[Tree], items: Any, watch: Watch | None, room: int, offset: int = 0
    ) -> list[Tree]:
        start = len(tree) + offset
        try:
            for item in items:
                tree.append(self._tree(item, watch, room))
        except Unstorable as error:
            error.path.append(f"[{len(tree) - start}]")
            raise
        return tree

    def _dict(self, value: Mapping[Any, Any], watch: Watch | None, room: int) -> Tree:
        tree = {}
        try:
            for key, item in value.items():
                if type(key) is not str or not (key.isascii() or is_text(key)):
                    break
                tree[key] = self._tree(item, watch, room)
            else:
                return tree
            pairs: list[Tree] = [trees.MAP, *map(list, tree.items())]
            for key, item in list(value.items())[len(tree) :]:
                pairs.append([self._tree(key, watch, room), self._tree(item, watch, room)])
        except Unstorable as error:
            error.path.append(f"[{key!r:.40}]")
            raise
        return pairs

    def _instance(self, value: Any, kind: type, watch: Watch | None, room: int) -> Tree:
        registration = classes.registered.get(classes.name_of(kind)) if classes.registered else None
        if registration is not None and registration.encode is not None:
            _blind(watch)
            encoded = self._tree(registration.encode(value), None, room)
            return [trees.CUSTOM, classes.name_of(kind), encoded]
        if hasattr(kind, "__pydantic_validator__") and hasattr(value, "__pydantic_fields_set__"):
            return self._model(value, kind, watch, room)
        if kind is classes.Unresolved:
            return value.tree
        if isinstance(value, Enum):
            plain = type(value._value_) in (str, int, float, bool)
            name = None if isinstance(value, Flag) else value._name_
            stored = self._tree(value._value_, None, room) if plain else None
            return [trees.ENUM, classes.remember(kind), name, stored]
        if (known := kinds.kind_of(kind)) is not None:
            return self._known(value, known, watch, room)
        named = registration is not None or self._declared.get(classes.name_of(kind)) is kind
        if classes.is_data(kind) or (named and classes.is_all_attributes(kind)):
            return self._object(value, kind, watch, room)
        if self._fallback is None:
            raise Unstorable(value)
        _blind(watch)
        return [trees.FOREIGN, *self._fallback.dumps_typed(value)]

    def _known(self, value: Any, known: kinds.Kind, watch: Watch | None, room: int) -> Tree:
        if known.mutable:
            _blind(watch)
        try:
            parts = known.parts(value)
        except ValueError as error:
            raise Unstorable(value, str(error)) from None
        return [trees.VALUE, known.name, *(self._tree(part, None, room + 1) for part in parts)]

    def _model(self, value: Any, kind: Any, watch: Watch | None, room: int) -> Tree:
        fields, given = value.__dict__, value.__pydantic_fields_set__
        if watch is not None:
            watch.attribute(value, "__dict__")
            watch.mapping(fields)
            watch.container(given)
        if len(fields) > len(kind.__pydantic_fields__):
            fields = _without_cached(kind, fields)
        tree = [trees.MODEL, classes.remember(kind), self._dict(fields, watch, room)]
        tree.append([n for n, name in enumerate(fields) if name not in given])
        for part in ("__pydantic_extra__", "__pydantic_private__"):
            tree.append(self._tree(getattr(value, part, None), watch, room + 1))
        return tree

    def _object(self, value: Any, kind: type, watch: Watch | None, room: int) -> Tree:
        attributes = getattr(value, "__dict__", {})
        slots = {
            name: getattr(value, name) for name in classes.slots_of(kind) if hasattr(value, name)
        }
        if watch is not None:
            watch.mapping(attributes)
            for name in (*slots, *(["__dict__"] if hasattr(value, "__dict__") else ())):
                watch.attribute(value, name)
            watch.blind |= len(slots) < len(classes.slots_of(kind))
        fields = self._dict({**_without_cached(kind, attributes), **slots}, watch, room)
        tree = [trees.OBJECT, classes.remember(kind), fields]
        if isinstance(value, BaseException):
            _blind(watch)
            arguments: Any = BaseException.__reduce__(value)[1]
            tree.append(self._tree(arguments, None, room))
        elif base := next(
            (base for base in classes.BUILT_IN_BASES if isinstance(value, base)), None
        ):
            if base in (list, dict, set):
                _blind(watch)
            plain = str.__str__(value) if base is str else base(value)
            tree.append(self._tree(plain, watch, room + 1))
        return tree


def _blind(watch: Watch | None) -> None:
    if watch is not None:
        watch.blind = True


def _without_cached(kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if name != "__orig_class__" and not isinstance(getattr(kind, name, None), cached_property)
    }
