"""Finds the class that a stored name means, without importing or calling what the data names."""

from __future__ import annotations

import sys
from collections import ChainMap, UserDict, UserList, UserString, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from importlib import import_module
from types import MemberDescriptorType
from typing import Any, NamedTuple, NoReturn, TypeVar
from weakref import WeakValueDictionary

from perdure._storage.codec.bases import base_of, is_all_attributes, per_class
from perdure._storage.codec.trees import pack

T = TypeVar("T")

# Of a built-in exception: the first is any object at all, and the others follow from its args.
_UNSTORED_MEMBERS = {"obj", "__suppress_context__", "message", "exceptions", "__weakref__"}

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
# Nothing else may hold a local class, or one like Page[int], once its instances are gone.
_kept_alive: deque[type] = deque(maxlen=1024)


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
    if not isinstance(kind, type):
        raise TypeError(f"register() takes a class, not {kind!r:.100}.")
    if encode is None and decode is None and not is_all_attributes(kind):
        raise TypeError(
            f"register({kind.__name__}) needs encode and decode, because an instance has state "
            "that its attributes do not show."
        )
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
        _kept_alive.append(kind)
    return name


@per_class
def is_data(kind: type) -> bool:
    """Whether instances are plainly data, and so need not be declared or registered."""
    from fractions import Fraction
    from uuid import UUID

    if issubclass(kind, Enum) or is_model(kind):
        return True
    return is_all_attributes(kind) and (
        hasattr(kind, "__dataclass_fields__")
        or hasattr(kind, "__fields_set__")  # pydantic 1
        or base_of(kind) is not None
        or issubclass(kind, BaseException)
        or not {ChainMap, Fraction, UserDict, UserList, UserString, UUID}.isdisjoint(kind.__mro__)
    )


def is_model(kind: type) -> bool:
    return hasattr(kind, "__pydantic_fields_set__")


def resolve(name: str, declared: Mapping[str, type] | None) -> type | None:
    """`declared` holds the classes of the graph that reads; with None, no class is looked up."""
    if declared is None:
        return None
    name = name.replace("perdure._api.memory.", "perdure._memory.")  # as format 1 names a Fact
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


@per_class
def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    """The attributes that live outside `__dict__`, except those that make up the base's value."""
    base = base_of(kind)
    return {
        name: member
        for owner in kind.__mro__
        if base is None or owner not in base.type.__mro__
        for name, member in vars(owner).items()
        if isinstance(member, MemberDescriptorType)
        and ("__slots__" in vars(owner) or name not in _UNSTORED_MEMBERS)
    }


class Unresolved(dict[str, Any]):
    """A value whose class is absent: its fields, and the class's name under "__type__".

    Stored again, it is still an instance of that class, so its fields cannot be set or removed.
    An edit inside one of them is stored: `parts` are the live values of the rest of `tree`.
    """

    def __init__(
        self,
        name: str = "",
        fields: Mapping[str, Any] | None = None,
        tree: Any = None,
        parts: Sequence[Any] = (),
    ) -> None:
        super().__init__({"__type__": name, **(fields or {})})
        self.tree, self.parts = tree, parts

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self["__type__"]) ^ hash(pack(self.tree))  # it may be a key, or in a set

    def __reduce__(self) -> tuple[Any, ...]:
        return Unresolved, (self["__type__"], dict(self), self.tree, self.parts)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"This stored {self['__type__']} cannot be edited, because its class was not found. "
            "Import its module before the run, or replace it with dict(value)."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This stored {self.get('__type__')} has no attribute {name!r}, because its class was "
            "not found. Import its module before the run, or name it in the state schema."
        )
