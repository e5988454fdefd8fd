"""Live values to trees."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, Flag
from functools import cached_property
from typing import Any, Protocol

from perdure._model.errors import UnstorableValueError
from perdure._storage.codec import bases, classes, kinds, trees
from perdure._storage.codec.trees import Tree
from perdure._storage.codec.watch import Watch

_TOO_DEEP = f"it contains itself, or is nested more than {trees.MAX_DEPTH} levels deep"
_TAG_SIZE = 3  # bytes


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


def too_large(value: Any, limit: int = trees.MAX_VALUE) -> Unstorable:
    return Unstorable(
        value,
        f"it is too large, and the limit is {limit >> 20} MB. An object counts as often as it "
        "appears. Keep large data in a file or a store, and its name in the state",
    )


def _refusal(value: Any, error: Exception, limit: int) -> Unstorable:
    return too_large(value, limit) if type(error) is _TooLarge else Unstorable(value, _TOO_DEEP)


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

    def freeze(self, value: Any, watch: Watch | None = None, limit: int = trees.MAX_VALUE) -> Tree:
        """`watch` is shown every mutable part of `value`."""
        if type(value) is int and -(2**63) <= value < 2**64:
            return value
        return Freezing(self._declared, self._fallback).freeze(value, watch, limit)

    def freeze_as(self, what: str, value: Any, limit: int = trees.MAX_VALUE) -> Tree:
        """Raises the error for users, which names `what`."""
        try:
            return self.freeze(value, None, limit)
        except Unstorable as error:
            raise error.explained(what) from None

    def at_once(self) -> Freezing:
        """For values that one thread freezes in one go. What they have in common is frozen once."""
        return Freezing(self._declared, self._fallback)


class _TooLarge(Exception):
    pass


class Freezing:
    """Counts bytes as it goes, and walks no object twice, so that a vast value is refused early."""

    __slots__ = ("_declared", "_fallback", "_frozen", "_left")

    def __init__(self, declared: Mapping[str, type], fallback: Serializer | None) -> None:
        self._declared = declared
        self._fallback = fallback
        self._left = 0  # bytes; some of those that give a length are not counted
        # By id: the tree, its size, the room that it had, and the object, lest its id be reused.
        self._frozen: dict[int, tuple[Tree, int, int, Any]] = {}

    def freeze(self, value: Any, watch: Watch | None = None, limit: int = trees.MAX_VALUE) -> Tree:
        kind = type(value)
        if (kind is str and len(value) < limit and value.isascii()) or (
            kind is int and -(2**63) <= value < 2**64
        ):
            return value
        self._left = limit
        try:
            tree = self._tree(value, watch, trees.MAX_DEPTH)
        except (RecursionError, _TooLarge) as error:
            raise _refusal(value, error, limit) from None
        if self._left < 0:
            raise too_large(value, limit)
        return tree

    def freeze_items(self, items: list[Any], start: int, watch: Watch, limit: int) -> list[Tree]:
        """The trees of a list's items from `start` on. The list itself is not watched."""
        self._left = limit
        try:
            tree = self._items([], items[start:], watch, trees.MAX_DEPTH - 1, -start)
        except (RecursionError, _TooLarge) as error:
            raise _refusal(items, error, limit) from None
        if self._left < 0:
            raise too_large(items, limit)
        return tree

    def _tree(self, value: Any, watch: Watch | None, room: int) -> Tree:
        kind = type(value)
        if (kind is str and value.isascii()) or kind is bytes:
            self._left -= len(value) + 1
            return value
        if kind is int and -(2**63) <= value < 2**64:
            self._left -= value.bit_length() // 8 + 1
            return value
        if value is None or kind is bool or kind is float:
            self._left -= 9 if kind is float else 1
            return value
        left, known = self._left, self._frozen.get(id(value))
        self._left -= 1
        if known is not None and known[2] <= room:
            tree, self._left = known[0], left - known[1]
        elif room <= 0 and kind is not str and kind is not int:
            raise RecursionError
        elif kind is dict:
            if watch is not None:
                watch.mapping(value)
            tree = self._dict(value, watch, room - 1) if value else {}
        elif kind is list:
            if watch is not None:
                watch.container(value)
            tree = self._items([], value, watch, room - 1) if value else []
        else:
            tree = self._other(value, kind, watch, room)
        if self._left < 0:
            raise _TooLarge
        if tree and (known is None or room < known[2]):
            self._frozen[id(value)] = (tree, left - self._left, room, value)
        return tree

    def _other(self, value: Any, kind: type, watch: Watch | None, room: int) -> Tree:
        if kind is str:
            self._left -= len(encoded := value.encode("utf-8", "surrogatepass"))
            return value if is_text(value) else [trees.TEXT, encoded]
        self._left -= _TAG_SIZE
        if kind is int:
            self._left -= (length := value.bit_length() // 8 + 1)
            return [trees.INTEGER, value.to_bytes(length, signed=True)]
        if kind is tuple:
            return self._items([trees.TUPLE], value, watch, room - 1)
        if kind is set or kind is frozenset:
            if watch is not None:
                watch.container(value)
            items = sorted(self._items([], value, watch, room - 1), key=trees.pack)
            return [trees.SET if kind is set else trees.FROZENSET, *items]
        tree = self._instance(value, kind, watch, room - 2)
        self._left -= len(tree[2 if tree[0] is trees.FOREIGN else 1])  # its bytes, or its name
        return tree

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
        tree: dict[str, Tree] = {}
        size = 0
        try:
            for key, item in value.items():
                if type(key) is not str or not (key.isascii() or is_text(key)):
                    break
                if type(item) is str and item.isascii():  # as most are
                    tree[key], size = item, size + len(item) + len(key) + 2
                elif watch is None and room > 0 and type(item) in (dict, list) and not item:
                    tree[key], size = item.copy(), size + len(key) + 2
                else:
                    tree[key] = None if item is None else self._tree(item, watch, room)
                    size += len(key) + 1
            else:
                self._left -= size
                return tree
            self._left -= size
            pairs: list[Tree] = [trees.MAP, *map(list, tree.items())]
            for key, item in list(value.items())[len(tree) :]:
                pairs.append([self._tree(key, watch, room), self._tree(item, watch, room)])
        except Unstorable as error:
            error.path.append(f"[{_shown(key)}]")
            raise
        return pairs

    def _instance(self, value: Any, kind: type, watch: Watch | None, room: int) -> Tree:
        registration = classes.registered.get(classes.name_of(kind)) if classes.registered else None
        if registration is not None and registration.encode is not None:
            _blind(watch)
            encoded = self._tree(_converted(registration.encode, value), None, room)
            return [trees.CUSTOM, classes.name_of(kind), encoded]
        if hasattr(kind, "__pydantic_validator__") and hasattr(value, "__pydantic_fields_set__"):
            return self._model(value, kind, watch, room)
        if kind is classes.Unresolved:
            return self._items(value.tree[:2], value.parts, watch, room + 2)
        if isinstance(value, Enum):
            plain = type(value._value_) in (str, int, float, bool)
            name = None if isinstance(value, Flag) else value._name_
            stored = self._tree(value._value_, None, room) if plain else None
            return [trees.ENUM, classes.remember(kind), name, stored]
        if (known := kinds.kind_of(kind)) is not None:
            return self._known(value, known, watch, room)
        named = registration is not None or self._declared.get(classes.name_of(kind)) is kind
        if classes.is_data(kind) or (named and bases.is_all_attributes(kind)):
            return self._object(value, kind, watch, room)
        if self._fallback is None:
            raise Unstorable(value)
        _blind(watch)
        return [trees.FOREIGN, *_converted(self._fallback.dumps_typed, value)]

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
            watch.container(fields.values())  # the class fixes their names
            watch.size(given)
        if len(fields) > len(kind.__pydantic_fields__):
            fields = _without_cached(kind, fields)
        tree = [trees.MODEL, classes.remember(kind), self._dict(fields, watch, room)]
        extra = getattr(value, "__pydantic_extra__", None)
        names = [*fields, *extra] if extra else fields
        tree.append([n for n, name in enumerate(names) if name not in given])
        tree.append(self._tree(extra, watch, room + 1))
        private = getattr(value, "__pydantic_private__", None)
        tree.append(None if private is None else self._tree(private, watch, room + 1))
        return tree

    def _object(self, value: Any, kind: type, watch: Watch | None, room: int) -> Tree:
        attributes = getattr(value, "__dict__", {})
        slots = _slot_values(value, kind)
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
        elif base := bases.base_of(kind):
            if base.mutable:
                _blind(watch)
            plain, names = base.plain(value), bases.field_names(kind)
            if names is not None and len(names) == len(plain):
                plain = dict(zip(names, plain, strict=True))
            tree.append(self._tree(plain, watch, room + 1))
        return tree


def _slot_values(value: Any, kind: type) -> dict[str, Any]:
    found = {}
    for name, slot in classes.slots_of(kind).items():
        try:
            item = slot.__get__(value)
        except AttributeError:
            continue
        # A built-in exception shows an unset member as None, but prints one that is set to None.
        if item is not None or "__slots__" in vars(slot.__objclass__):
            found[name] = item
    return found


def _converted(convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except RecursionError:
        raise
    except Exception as error:
        raise Unstorable(value, f"encoding it raised {error!r:.200}") from error


def _shown(key: Any) -> str:
    try:
        return f"{key!r:.40}"
    except ValueError:  # an int with more digits than Python prints
        return "..."


def _blind(watch: Watch | None) -> None:
    if watch is not None:
        watch.blind = True


def _without_cached(kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if name != "__orig_class__" and not isinstance(getattr(kind, name, None), cached_property)
    }
