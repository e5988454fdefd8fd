"""The types whose subclasses can be stored: as their attributes, and a plain value of the base.

Only the base's own methods are used, so nothing that a subclass overrides runs or is believed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from types import BuiltinMethodType
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

_IMMUTABLE_TYPE = 1 << 8


class Base(NamedTuple):
    type: type
    plain: Callable[[Any], Any]  # an instance of a subclass, as one of the base itself
    make: Callable[[Any, Any], Any]  # the reverse
    mutable: bool = False


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=1024)(function)


def _immutable(base: Any, plain: Callable[[Any], Any]) -> Base:
    return Base(base, plain, base.__new__)


def _mutable(base: Any, arguments: Callable[[Any], tuple[Any, ...]]) -> Base:
    def make(kind: type, plain: Any) -> Any:
        instance = base.__new__(kind)
        base.__init__(instance, *arguments(plain))
        return instance

    return Base(base, lambda value: base(*arguments(value)), make, True)


def _reduced(base: Any) -> Base:
    def arguments(value: Any) -> Any:
        if "__reduce_ex__" in vars(base):  # the one that keeps a datetime's fold
            return base.__reduce_ex__(value, 4)[1]
        return base.__reduce__(value)[1]

    def make(kind: type, plain: Any) -> Any:
        instance = base.__new__(kind, *arguments(plain))
        if base.__init__ is not object.__init__:
            base.__init__(instance, *arguments(plain))
        return instance

    return Base(base, lambda value: base(*arguments(value)), make)


def _all() -> Iterator[Base]:
    import datetime
    import pathlib
    from collections import OrderedDict, defaultdict, deque
    from decimal import Decimal

    def make_ordered(kind: Any, plain: Any) -> Any:
        instance = OrderedDict.__new__(kind)
        for key, item in plain.items():
            OrderedDict.__setitem__(instance, key, item)
        return instance

    yield _immutable(str, str.__str__)
    yield _immutable(bytes, lambda v: bytes(memoryview(v)))
    yield _immutable(int, int.__int__)
    yield _immutable(float, float.__float__)
    yield _immutable(complex, complex.__complex__)
    yield _immutable(tuple, lambda v: tuple(tuple.__iter__(v)))
    yield _immutable(frozenset, lambda v: frozenset(frozenset.__iter__(v)))
    yield _mutable(list, lambda v: (list.__iter__(v),))
    yield _mutable(dict, lambda v: (dict.items(v),))
    yield _mutable(set, lambda v: (set.__iter__(v),))
    yield _mutable(bytearray, lambda v: (memoryview(v),))
    yield _mutable(deque, lambda v: (deque.__iter__(v), v.maxlen))
    yield _mutable(defaultdict, lambda v: (v.default_factory, dict.items(v)))
    yield Base(OrderedDict, lambda v: OrderedDict(OrderedDict.items(v)), make_ordered, True)
    yield from map(_reduced, (datetime.datetime, datetime.date, datetime.time, datetime.timedelta))
    yield from map(_reduced, (Decimal, pathlib.PurePosixPath, pathlib.PureWindowsPath))


@cache
def _table() -> dict[type, Base]:
    return {base.type: base for base in _all()}


@per_class
def base_of(kind: type) -> Base | None:
    return next((_table()[base] for base in kind.__mro__[1:] if base in _table()), None)


@per_class
def is_all_attributes(kind: type) -> bool:
    """Whether an instance has no state but its attributes and the value of its base."""
    if issubclass(kind, BaseException):
        return all(base.__module__ == "builtins" or not _allocates(base) for base in kind.__mro__)
    base = base_of(kind)
    understood = (Generic, *(base.type if base else object).__mro__)
    return not _written_in_c(kind) and all(
        parent in understood or not _written_in_c(parent) for parent in kind.__mro__
    )


def _allocates(kind: type) -> bool:
    return isinstance(vars(kind).get("__new__"), BuiltinMethodType)


def _written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or _allocates(kind)


def field_names(kind: type) -> tuple[str, ...] | None:
    """Of a named tuple, which is stored by name so that it survives a change of its class."""
    names = getattr(kind, "_fields", None) if issubclass(kind, tuple) else None
    return names if type(names) is tuple else None
