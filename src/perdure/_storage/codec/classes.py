"""Finds the class that a stored name means, without importing or calling what the data names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from importlib import import_module
from types import BuiltinMethodType, MemberDescriptorType
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

BUILT_IN_BASES = (str, bytes, int, float, list, dict, tuple, set, frozenset)
_IMMUTABLE_TYPE = 1 << 8

# langchain-core loads these lazily, so a process may read a message before it has made one.
_LANGCHAIN_MODULES = {
    "langchain_core.agents",
    "langchain_core.documents.base",
    *(
        f"langchain_core.messages.{name}"
        for name in ("ai", "base", "chat", "function", "human", "modifier", "system", "tool")
    ),
}


class Registration(NamedTuple):
    kind: type
    encode: Callable[[Any], Any] | None
    decode: Callable[[Any], Any] | None


registered: dict[str, Registration] = {}
_stored_here: WeakValueDictionary[str, type] = WeakValueDictionary()


def register(
    kind: type[T],
    *,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Let instances of `kind` be stored. Works as a class decorator too.

    Without `encode` and `decode` their attributes are stored. With them, `encode` returns any
    storable value, and `decode` gets that value back.
    """
    if (encode is None) != (decode is None):
        raise TypeError(f"register({kind.__name__}) needs both encode and decode, or neither.")
    registered[name_of(kind)] = Registration(kind, encode, decode)
    return kind


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def remember(kind: type) -> str:
    """The name to store for `kind`. This process can then read it even if it is a local class."""
    name = name_of(kind)
    if _stored_here.get(name) is not kind:
        _stored_here[name] = kind
    return name


def is_data(kind: type) -> bool:
    """Whether instances are plainly data, and so need not be declared or registered."""
    return (
        hasattr(kind, "__pydantic_fields__")
        or hasattr(kind, "__dataclass_fields__")
        or hasattr(kind, "__fields_set__")  # pydantic 1
        or issubclass(kind, Enum | BaseException)
        or (issubclass(kind, BUILT_IN_BASES) and is_all_attributes(kind))
    )


def is_all_attributes(kind: type) -> bool:
    """Whether an instance has no state but its attributes and the value of a built-in base."""
    written_in_c = [
        base
        for base in kind.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), BuiltinMethodType)
    ]
    return kind not in written_in_c and all(
        base in (object, Generic, *BUILT_IN_BASES) for base in written_in_c
    )


def resolve(name: str, declared: Mapping[str, type] | None) -> type | None:
    """`declared` holds the classes of the graph that reads; with None, no class is looked up."""
    if declared is None:
        return None
    if name in declared:
        return declared[name]
    if name in registered:
        return registered[name].kind
    module, _, qualname = name.partition(":")
    if module in _LANGCHAIN_MODULES:
        with suppress(ImportError):
            import_module(module)
    found = _imported(module, qualname) or _stored_here.get(name)
    if found is not None and is_data(found):
        return found
    # The file may have been run as a script then, and be imported by name now, or the reverse.
    namesakes = [kind for kind in declared.values() if kind.__qualname__ == qualname]
    if len(namesakes) == 1:
        return namesakes[0]
    found = _imported("__main__", qualname)
    if found is not None and is_data(found):
        return found
    return resolve(name.partition("[")[0], declared) if "[" in qualname else None


def _imported(module: str, qualname: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        # Not getattr, which a module may answer by importing.
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    return found if isinstance(found, type) else None


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


class Unresolved(dict[str, Any]):
    """A value whose class is absent: its fields, and the class's name under "__type__".

    Stored again, it is the value that it was.
    """

    def __init__(self, name: str = "", fields: Mapping[str, Any] | None = None, tree: Any = None):
        super().__init__({"__type__": name, **(fields or {})})
        self.tree = tree

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This stored {self.get('__type__')} has no attribute {name!r}, because its class was "
            "not found. Import its module before the run, or name it in the state schema."
        )
