"""The value types that the codec knows by name: the standard library's, NumPy's, and our own.

Each is stored as a list of parts, which are values themselves. The names are part of the format.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from perdure._model.control import Command, Interrupt, Overwrite, Send, has_answer
from perdure._model.policies import TimeoutPolicy


class Kind(NamedTuple):
    name: str
    type: type
    parts: Callable[[Any], list[Any]]
    build: Callable[..., Any]
    mutable: bool = False


def _as_text(kind: type, name: str = "") -> Kind:
    return Kind(name or kind.__name__, kind, lambda value: [str(value)], kind)


def _by_fields(kind: type, *fields: str, mutable: bool = False) -> Kind:
    return Kind(kind.__name__, kind, lambda v: [getattr(v, f) for f in fields], kind, mutable)


def _by_keywords(kind: type, *fields: str) -> Kind:
    def parts(value: Any) -> list[Any]:
        return [{field: getattr(value, field) for field in fields}]

    return Kind(kind.__name__, kind, parts, lambda given: kind(**given), True)


def _command_parts(command: Command[Any]) -> list[Any]:
    answer = {"resume": command.resume} if has_answer(command) else {}
    return [{"graph": command.graph, "update": command.update, "goto": command.goto, **answer}]


def _own() -> Iterator[Kind]:
    yield _by_keywords(Send, "node", "arg", "timeout")
    yield _by_keywords(Interrupt, "value", "id", "response_schema")
    yield _by_keywords(Overwrite, "value")
    yield _by_keywords(TimeoutPolicy, "run_timeout", "idle_timeout", "refresh_on")
    yield Kind("Command", Command, _command_parts, lambda given: Command(**given), True)


def _times() -> Iterator[Kind]:
    from datetime import UTC, date, datetime, time, timedelta, timezone
    from zoneinfo import ZoneInfo

    def moment(kind: Any) -> Kind:
        return Kind(
            kind.__name__,
            kind,
            lambda v: [v.replace(tzinfo=None).isoformat(), v.tzinfo, v.fold],
            lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold),
        )

    def zone_parts(zone: ZoneInfo) -> list[Any]:
        if zone.key is None:
            raise ValueError("it was read from a file, and so has no key")
        return [zone.key]

    yield from (moment(datetime), moment(time))
    yield Kind("date", date, lambda v: [v.isoformat()], date.fromisoformat)
    yield _by_fields(timedelta, "days", "seconds", "microseconds")
    yield Kind(
        "timezone",
        timezone,
        lambda v: [] if v is UTC else list(v.__getinitargs__()),
        lambda *parts: timezone(*parts) if parts else UTC,
    )
    yield Kind("ZoneInfo", ZoneInfo, zone_parts, ZoneInfo)


def _scalars() -> Iterator[Kind]:
    import ipaddress
    import pathlib
    import re
    from decimal import Decimal
    from fractions import Fraction
    from uuid import UUID

    yield from (_as_text(Decimal), _as_text(UUID))
    yield _by_fields(Fraction, "numerator", "denominator")
    yield _by_fields(complex, "real", "imag")
    yield _by_fields(range, "start", "stop", "step")
    yield _by_fields(slice, "start", "stop", "step")
    yield Kind("ellipsis", type(...), lambda _: [], lambda: ...)
    yield Kind("Pattern", re.Pattern, lambda v: [v.pattern, v.flags], re.compile)
    yield from (_as_text(pathlib.PurePosixPath), _as_text(pathlib.PureWindowsPath))
    for kind, pure in (
        (pathlib.PosixPath, pathlib.PurePosixPath),
        (pathlib.WindowsPath, pathlib.PureWindowsPath),
    ):
        # The other system's concrete paths cannot exist here.
        yield _as_text(kind)._replace(build=kind if isinstance(pathlib.Path(), kind) else pure)
    for version in "46":
        for shape in ("Address", "Network", "Interface"):
            yield _as_text(getattr(ipaddress, f"IPv{version}{shape}"))


def _collections() -> Iterator[Kind]:
    import collections as c
    from array import array
    from types import MappingProxyType, SimpleNamespace

    def wrapper(kind: Any, inner: Any) -> Kind:
        return Kind(kind.__name__, kind, lambda value: [inner(value)], kind, True)

    yield from (wrapper(kind, dict) for kind in (c.OrderedDict, c.Counter, c.UserDict))
    yield from (wrapper(MappingProxyType, dict), wrapper(c.UserList, list))
    yield from (wrapper(c.UserString, str), wrapper(bytearray, bytes))
    yield Kind("deque", c.deque, lambda v: [list(v), v.maxlen], c.deque, True)
    yield Kind(
        "defaultdict", c.defaultdict, lambda v: [v.default_factory, dict(v)], c.defaultdict, True
    )
    yield Kind("ChainMap", c.ChainMap, lambda v: v.maps, c.ChainMap, True)
    yield Kind("array", array, lambda v: [v.typecode, v.tolist()], array, True)
    yield Kind(
        "SimpleNamespace",
        SimpleNamespace,
        lambda v: [vars(v)],
        lambda d: SimpleNamespace(**d),
        True,
    )
    # As values, and above all as the factory of a defaultdict.
    plain = (bool, bytes, dict, float, int, list, set, str, tuple, c.Counter, c.deque)
    by_name = {kind.__name__: kind for kind in plain}

    def type_parts(kind: type) -> list[Any]:
        if kind not in plain:
            raise ValueError(f"{kind.__qualname__} is a class; store its name or an instance")
        return [kind.__name__]

    yield Kind("type", type, type_parts, by_name.__getitem__)


def _numpy() -> Iterator[Kind]:
    np = import_module("numpy")

    def array_parts(array: Any) -> list[Any]:
        data = array.ravel().tolist() if array.dtype.hasobject else array.tobytes()
        return [np.lib.format.dtype_to_descr(array.dtype), array.shape, data]

    def build_array(descr: Any, shape: Any, data: Any) -> Any:
        dtype = np.lib.format.descr_to_dtype(descr)
        if isinstance(data, list):
            return np.fromiter(data, dtype, len(data)).reshape(shape)
        if not dtype.itemsize:
            return np.empty(shape, dtype)
        return np.frombuffer(data, dtype).reshape(shape).copy()

    yield Kind("numpy.ndarray", np.ndarray, array_parts, build_array, True)
    for kind in dict.fromkeys(np.sctypeDict.values()):
        yield Kind(f"numpy.{kind.__name__}", kind, lambda v: [np.array(v)], lambda a: a[()], True)


def _pydantic() -> Iterator[Kind]:
    pydantic, core = import_module("pydantic"), import_module("pydantic_core")
    networks = import_module("pydantic.networks")
    for kind in (pydantic.SecretStr, pydantic.SecretBytes):
        yield Kind(f"pydantic.{kind.__name__}", kind, lambda v: [v.get_secret_value()], kind)
    for name in networks.__all__:
        kind = getattr(networks, name)
        if name.endswith(("Url", "Dsn")) and isinstance(kind, type):
            yield _as_text(kind, f"pydantic.{name}")
    yield Kind(
        "pydantic.TzInfo", core.TzInfo, lambda v: [v.utcoffset(None).total_seconds()], core.TzInfo
    )


_FAMILIES = {"numpy": _numpy, "pydantic": _pydantic}


@cache
def _table(family: str) -> dict[Any, Kind]:
    """One family's kinds, by name and by type."""
    if family:
        kinds = list(_FAMILIES[family]())
    else:
        kinds = [*_own(), *_times(), *_scalars(), *_collections()]
    return {key: kind for kind in kinds for key in (kind.name, kind.type)}


def kind_of(cls: type) -> Kind | None:
    family = cls.__module__.partition(".")[0].removesuffix("_core")
    return _table(family if family in _FAMILIES and family in sys.modules else "").get(cls)


def kind_named(name: str) -> Kind | None:
    family = name.partition(".")[0]
    try:
        return _table(family if family in _FAMILIES else "").get(name)
    except ImportError:
        return None
