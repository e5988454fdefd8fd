"""Copies of live values, so that what is stored shares nothing with what someone else holds."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from typing import Any

from perdure._model.constants import SCALARS
from perdure._storage.codec import bases, classes, kinds
from perdure._storage.codec.bases import per_class
from perdure._storage.codec.freeze import Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import same

MODEL_SLOTS = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")

_set = object.__setattr__


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_immutable, value))
    return kind in SCALARS or _never_changes(kind)


@per_class
def _never_changes(kind: type) -> bool:
    known = kinds.kind_of(kind)
    return issubclass(kind, Enum) or (known is not None and not known.mutable)


def is_plain_model(kind: type) -> bool:
    """Whether all of an instance is in its `MODEL_SLOTS`."""
    return _is_plain_model(kind) and not (
        classes.registered and classes.name_of(kind) in classes.registered
    )


@per_class
def _is_plain_model(kind: Any) -> bool:
    return (
        classes.is_model(kind)
        and not getattr(kind, "__pydantic_root_model__", True)
        and classes.slots_of(kind).keys() <= set(MODEL_SLOTS)
    )


@per_class
def _is_plain_dataclass(kind: type) -> bool:
    """Whether all of an instance is in its `__dict__`."""
    return (
        hasattr(kind, "__dataclass_fields__")
        and not issubclass(kind, BaseException | Enum)
        and bases.is_all_attributes(kind)
        and bases.base_of(kind) is None
        and not classes.slots_of(kind)
        and bool(kind.__dictoffset__)
    )


def copied(value: Any, thawer: Thawer, kept: Iterable[Any] = ()) -> Any:
    """`value`, with a copy of each part that could be both stored and edited, but those `kept`.

    What cannot be stored is a live resource, and stays itself. So does an exception, whose
    copy would have no traceback. Raises `RecursionError` if `value` contains itself.
    """
    return _copy(value, thawer, {id(one): one for one in kept})


def _copy(value: Any, thawer: Thawer, copies: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return value
    if id(value) in copies:
        return copies[id(value)]
    if kind is dict:
        twin = value.copy()
        for key, item in twin.items():
            if type(item) not in SCALARS:
                twin[key] = _copy(item, thawer, copies)
    elif kind is list and SCALARS.issuperset(map(type, value)):
        twin = value.copy()
    elif kind is list or kind is tuple:
        twin = kind([_copy(item, thawer, copies) for item in value])
    elif kind is set and SCALARS.issuperset(map(type, value)):
        twin = value.copy()
    elif is_plain_model(kind):
        twin = object.__new__(kind)
        for name in MODEL_SLOTS:
            _set(twin, name, _copy(getattr(value, name, None), thawer, copies))
    elif _is_plain_dataclass(kind):
        twin = object.__new__(kind)
        _set(twin, "__dict__", _copy(vars(value), thawer, copies))
    else:
        twin = _other(value, thawer)
    copies[id(value)] = twin
    return twin


def _other(value: Any, thawer: Thawer) -> Any:
    if isinstance(value, BaseException) or _never_changes(type(value)):
        return value
    freezer = thawer.freezer()
    try:
        tree = freezer.freeze(value)
    except Unstorable:
        return value
    # `deepcopy` keeps what an `encode` leaves out, such as a file's position. But it loses the
    # attributes of some subclasses, and a class may refuse it or answer with the same object.
    with suppress(Exception):
        if (twin := deepcopy(value)) is not value and same(freezer.freeze(twin), tree):
            return twin
    return thawer.thaw(tree)
