"""Digests of arbitrary values and callables, for cache keys. Equal digests mean equal things."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import partial
from itertools import count
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from perdure._model.ids import digest
from perdure._model.secrets import holds_password

Fields = dict[str, Any] | None  # None for a value that is no record

_PROCESS = os.urandom(8).hex()
_DEPTH = 100
_ATOMS = (str, bytes, bytearray, int, float, complex, range, type(None))
_VALUE_MODULES = {"datetime", "decimal", "fractions", "ipaddress", "numpy", "pathlib", "uuid"}
_serials = count()


def fingerprint(value: Any) -> str:
    return digest(_describe(value, set()))


def declared_fields(value: Any) -> Fields:
    """Of a pydantic model or a dataclass. The digests of format 1 saw no more than these."""
    kind = type(value)
    names = getattr(kind, "__pydantic_fields__", None) or getattr(kind, "__dataclass_fields__", ())
    return {name: getattr(value, name, None) for name in names} or None


def _public_fields(value: Any) -> Fields:
    kind = type(value)
    if kind.__module__.startswith("pydantic") and kind.__name__.endswith(("Url", "Dsn")):
        return None if holds_password(url := str(value)) else {"url": url}
    if hasattr(kind, "__pydantic_extra__") and value.__pydantic_extra__:
        return {**value.__pydantic_extra__, **(declared_fields(value) or {})}
    of_attrs = (one.name for one in getattr(kind, "__attrs_attrs__", ()) if one.eq)
    names = getattr(kind, "__struct_fields__", None) or [*of_attrs]
    return {name: getattr(value, name, None) for name in names} or declared_fields(value)


def _compared_fields(value: Any) -> Fields:
    """With a model's private data, but without the clients that it opens there on first use."""
    fields = _public_fields(value)
    if hasattr(type(value), "__pydantic_private__") and value.__pydantic_private__:
        private = {k: v for k, v in value.__pydantic_private__.items() if _is_data(v)}
        return {**private, **(fields or {})} or None
    return fields


def _is_data(value: Any) -> bool:
    return value is not None and plain(value) != f"<{type(value).__name__}>"


def plain(
    value: Any,
    hide: Callable[[str], bool] | None = None,
    objects: int = 0,
    fields_of: Callable[[Any], Fields] = _public_fields,
    depth: int = 0,
) -> Any:
    """The data in `value`, which is the same in every process. Other objects become their
    class's name, and so do the values under keys that `hide` picks.

    The attributes of such objects count as data too, up to `objects` of them deep.
    """
    kind, deeper = type(value), depth + 1
    if isinstance(value, Enum):
        return plain(value.value, hide, 0, fields_of, deeper)
    if isinstance(value, _ATOMS) or kind.__module__.partition(".")[0] in _VALUE_MODULES:
        return value
    if depth < _DEPTH // 4 and not callable(value) and (objects or not hasattr(kind, "invoke")):
        if kind not in (dict, list) and (fields := fields_of(value)):
            value = {**attributes(value), **fields} if objects else fields
        elif objects and not isinstance(value, Collection) and (held := attributes(value)):
            value, objects = held, objects - 1
        within = (hide, objects, fields_of, deeper)
        if isinstance(value, Mapping):
            return {
                key: "<hidden>" if hide and hide(str(key)) else plain(item, *within)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = [plain(item, *within) for item in value]
            return sorted(items, key=fingerprint) if isinstance(value, set | frozenset) else items
    return f"<{kind.__name__}>"


def data_digest(value: Any, hide: Callable[[str], bool] | None = None) -> str:
    """Of all the data in `value`, by which a later attempt knows it again."""
    return fingerprint(plain(value, hide, fields_of=_compared_fields))


def attributes(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)  # its `__dict__`, or that and its slots
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts for name, item in (part or {}).items()}


def _describe(value: Any, path: set[int]) -> str:
    kind = type(value)
    if kind is int:
        return hex(value)
    if value is None or kind in (str, bytes, bool, float):
        return repr(value)
    if isinstance(value, type | ModuleType):
        return (
            f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"
        )
    if id(value) in path:
        return "..."
    path.add(id(value))
    try:
        parts = _parts(value) if len(path) < _DEPTH else None
        if parts is None:  # nothing says what it is, so it matches nothing
            return f"{_PROCESS}:{os.getpid()}:{next(_serials)}"
        described = [_describe(part, path) for part in parts]
    finally:
        path.discard(id(value))
    if isinstance(value, Mapping | set | frozenset):
        described.sort()
    return f"{kind.__module__}.{kind.__qualname__}({','.join(described)})"


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType):
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        defaults = (value.__defaults__, value.__kwdefaults__)
        return value.__module__, value.__qualname__, value.__code__, defaults, cells
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
