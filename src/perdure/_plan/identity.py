"""Tells graphs without a name apart, so that a worker never goes on with another's thread.

Their threads are listed under the graph's shape, which many graphs share. Each run also stores a
digest of the graph's wiring, of the user's code in its nodes, and of the values that code holds.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from perdure._model.ids import digest
from perdure._model.records import GraphIdentity, ThreadInfo
from perdure._model.secrets import holds_password, looks_secret

if TYPE_CHECKING:
    from perdure._plan.plan import Plan

_MOST_PARTS = 20_000
_PART_SIZE = 256  # bytes of a text or a number that count as one more part
_MOST_DEPTH = 40
_SIZED = (str, bytes, int)
_VALUE_MODULES = {"datetime", "decimal", "fractions", "pathlib", "re", "uuid"}
_FRAMEWORKS = ("perdure", "langchain", "langgraph", "langsmith", "deepagents", "pydantic")
_OUR_NODES = ("perdure._api.functional", "perdure._langchain", "perdure.agents.architectures")


def identity_of(plan: Plan) -> GraphIdentity:
    by_code, by_place = Description(by_place=False), Description(by_place=True)
    digests = [digest(one.of(plan, by_user=True))[:12] for one in (by_code, by_place)]
    return GraphIdentity(digests[0], digests[1], by_code.whole, os.urandom(6).hex())


def owner_among(plans: Sequence[Plan], thread: ThreadInfo | None) -> Plan | None:
    """Which of these plans, all listed under its label, a thread belongs to. None if unsure."""
    if thread is not None and thread.graph.startswith("#") and (stored := thread.identity):
        same_object = [plan for plan in plans if plan.identity.instance == stored.instance]
        plans = same_object or [plan for plan in plans if _began(plan, thread.graph, stored)]
    return plans[0] if len({id(plan.nodes) for plan in plans}) == 1 else None


def _began(plan: Plan, shape: str, stored: GraphIdentity) -> bool:
    if plan.target and stored.target:
        return plan.target == stored.target
    if shape != plan.shapes[0]:
        return True  # `renamed` says that it follows a graph of that shape
    is_alike = plan.identity.digest == stored.digest or plan.identity.place == stored.place
    # Whoever names a graph answers for the clients and secrets that no digest can show.
    return is_alike and bool(stored.whole or plan.target or plan.name)


class Description:
    """Text that is the same in every process. A library's code and private parts are left out."""

    def __init__(self, by_place: bool, most_parts: int = _MOST_PARTS) -> None:
        self._by_place = by_place  # a module's function counts by its file and name, edited or not
        self.whole = True  # nothing that the user's code holds has been left out
        self._left = most_parts
        self._path: set[int] = set()

    def of(self, value: Any, by_user: bool) -> str:
        """`by_user` says that the user's code holds the value, and not a library's."""
        self._left -= 1 + (sys.getsizeof(value) // _PART_SIZE if type(value) in _SIZED else 0)
        if self._left < 0 or len(self._path) > _MOST_DEPTH:
            return self._hidden("...", by_user=True)
        if (text := self._of_scalar(value, by_user)) is not None:
            return text
        if id(value) in self._path:
            return "..."
        self._path.add(id(value))
        try:
            return self._of_compound(value, by_user)
        finally:
            self._path.discard(id(value))

    def _hidden(self, text: str, by_user: bool) -> str:
        self.whole = self.whole and not by_user
        return text

    def _of_scalar(self, value: Any, by_user: bool) -> str | None:
        kind = type(value)
        if issubclass(kind, type | ModuleType):
            return str(value.__name__)
        if kind is str and holds_password(value):
            return self._hidden("secret", by_user)
        if kind is int:
            return hex(value)
        is_value = kind.__module__.partition(".")[0] in _VALUE_MODULES
        if value is None or is_value or issubclass(kind, str | bytes | int | float | Enum):
            return repr(value)
        return None

    def _of_compound(self, value: Any, by_user: bool) -> str:
        kind = type(value)
        if issubclass(kind, dict):
            return self._of_fields(value, by_user)
        if issubclass(kind, list | tuple | deque):
            return self._of_all(self._first(value), by_user)
        if issubclass(kind, set | frozenset):
            return repr(sorted(self.of(item, by_user) for item in self._first(value)))
        if kind is partial:
            return self._of_all((value.func, value.args, value.keywords), by_user)
        if kind is MethodType:
            return self._of_all((value.__func__, value.__self__), by_user)
        if kind is FunctionType:
            return self._of_function(value)
        if kind is CodeType:
            return self._of_all((value.co_code, value.co_names, value.co_consts), by_user=False)
        if hasattr(kind, "_is_graph"):
            return self.of(value._plan, by_user)
        if hasattr(kind, "_identified_by"):
            return self.of(value._identified_by(), by_user)
        return self._of_object(value, by_user)

    def _first(self, items: Iterable[Any]) -> list[Any]:
        """As many as it takes to use up what is left."""
        return [*islice(items, max(self._left, 0) + 1)]

    def _of_all(self, values: Iterable[Any], by_user: bool) -> str:
        return f"[{','.join(self.of(value, by_user) for value in values)}]"

    def _of_fields(self, fields: Mapping[Any, Any], by_user: bool) -> str:
        described = [
            self._hidden(name, by_user)
            if type(name) is str and isinstance(value, str) and looks_secret(name)
            else f"{self.of(name, by_user)}:{self.of(value, by_user)}"
            for name, value in self._first(fields.items())
        ]
        return f"{{{','.join(sorted(described))}}}"

    def _of_function(self, function: FunctionType) -> str:
        code, held = function.__code__, dict(function.__kwdefaults__ or {})
        defaults = function.__defaults__ or ()
        held.update(
            zip(reversed(code.co_varnames[: code.co_argcount]), defaults[::-1], strict=False)
        )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not bound yet
                held[name] = cell.cell_contents
        if _is_framework(function.__globals__.get("__name__", "")):
            return code.co_name + self._of_fields(held, by_user=False)
        if self._by_place and _is_defined_in_a_file(function):
            return (
                f"{os.path.abspath(code.co_filename)}:{code.co_name}{self._of_fields(held, True)}"
            )
        place = f"{os.path.basename(code.co_filename)}:{code.co_qualname}"
        return place + self.of(code, by_user=True) + self._of_fields(held, by_user=True)

    def _of_object(self, value: Any, by_user: bool) -> str:
        kind = type(value)
        name, fields = kind.__name__, _fields_of(value)
        if (given := getattr(value, "__pydantic_fields_set__", None)) is not None:
            fields = {key: field for key, field in fields.items() if key in given}
        if is_users(kind.__module__):
            methods = {key: part for key, part in vars(kind).items() if type(part) is FunctionType}
            return name + self._of_fields({**methods, **fields}, by_user=True)
        is_record = given is not None or hasattr(kind, "__dataclass_fields__")
        if is_record or hasattr(kind, "invoke") or kind.__module__.startswith(_OUR_NODES):
            return name + self._of_fields(fields, by_user=False)
        return self._hidden(name, by_user)


def _is_defined_in_a_file(function: FunctionType) -> bool:
    code, module = function.__code__, function.__globals__
    return module.get(code.co_name) is function and os.path.isfile(code.co_filename)


def _fields_of(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return {**fields, **getattr(value, "__dict__", {})}


def is_users(module: str) -> bool:
    """Whether it is the application's. The objects of libraries hold pools, caches and counters."""
    if _is_framework(module):
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def _is_framework(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package.startswith(_FRAMEWORKS)
