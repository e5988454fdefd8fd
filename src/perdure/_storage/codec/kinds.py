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
from perdure._storage.codec.trees import MAX_RECORD


class Kind(NamedTuple):
    name: str
    type: type
    parts: Callable[[Any], list[Any]]
    build: Callable[..., Any]
    mutable: bool = False
    takes: tuple[Any, ...] = ()  # the types of the first parts, where others could be costly

    def rebuild(self, parts: list[Any]) -> Any:
        # A few damaged bytes must not become bytearray(10**12) or Fraction("1e999999999").
        if len(parts) < len(self.takes) or not all(map(isinstance, parts, self.takes)):
            raise ValueError(f"these are not the parts of a {self.name}")
        return self.build(*parts)


def _as_text(kind: type, name: str = "") -> Kind:
    return Kind(name or kind.__name__, kind, lambda value: [str(value)], kind, takes=(str,))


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
    from time import struct_time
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
    yield Kind(
        "struct_time",
        struct_time,
        lambda v: [(*v, v.tm_zone, v.tm_gmtoff)],
        struct_time,
        takes=(tuple,),
    )


def _scalars() -> Iterator[Kind]:
    import ipaddress
    import pathlib
    import re
    from decimal import Decimal
    from fractions import Fraction
    from uuid import UUID

    yield from (_as_text(Decimal), _as_text(UUID))
    yield _by_fields(Fraction, "numerator", "denominator")._replace(takes=(int, int))
    yield _by_fields(complex, "real", "imag")
    yield _by_fields(range, "start", "stop", "step")
    yield _by_fields(slice, "start", "stop", "step", mutable=True)
    yield Kind("ellipsis", type(...), lambda _: [], lambda: ...)
    yield Kind(
        "Pattern",
        re.Pattern,
        lambda v: [v.pattern, v.flags],
        lambda pattern, flags: re.compile(pattern, flags & ~re.DEBUG.value),  # DEBUG prints
    )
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
    from decimal import Decimal
    from types import MappingProxyType, SimpleNamespace

    def wrapper(kind: Any, inner: Any) -> Kind:
        return Kind(kind.__name__, kind, lambda value: [inner(value)], kind, True, (inner,))

    yield from (wrapper(kind, dict) for kind in (c.OrderedDict, c.Counter, c.UserDict))
    yield from (wrapper(MappingProxyType, dict), wrapper(c.UserList, list))
    yield from (wrapper(c.UserString, str), wrapper(bytearray, bytes))
    yield Kind("deque", c.deque, lambda v: [list(v), v.maxlen], c.deque, True, (list,))
    yield Kind(
        "defaultdict",
        c.defaultdict,
        lambda v: [v.default_factory, dict(v)],
        c.defaultdict,
        True,
        (object, dict),
    )
    yield Kind("ChainMap", c.ChainMap, lambda v: v.maps, c.ChainMap, True)
    yield Kind("array", array, lambda v: [v.typecode, v.tolist()], array, True, (str, list))
    yield Kind(
        "SimpleNamespace",
        SimpleNamespace,
        lambda v: [vars(v)],
        lambda d: SimpleNamespace(**d),
        True,
    )
    # As values, and above all as the factory of a defaultdict.
    plain: list[type] = [bool, bytearray, bytes, complex, dict, float, frozenset, int, list, set]
    plain += [str, tuple, c.Counter, c.OrderedDict, c.defaultdict, c.deque, Decimal]
    by_name = {kind.__name__: kind for kind in plain}

    def type_parts(kind: type) -> list[Any]:
        if kind not in plain:
            raise ValueError(f"{kind.__qualname__} is a class; store its name or an instance")
        return [kind.__name__]

    yield Kind("type", type, type_parts, by_name.__getitem__)


def _numpy() -> Iterator[Kind]:
    np = import_module("numpy")

    def array_parts(array: Any) -> list[Any]:
        dtype = array.dtype
        if array.nbytes > MAX_RECORD:  # one that is broadcast takes next to no memory
            raise ValueError(f"it takes {array.nbytes:,} bytes, which is too large")
        if not dtype.hasobject:
            return [np.lib.format.dtype_to_descr(dtype), array.shape, array.tobytes()]
        if dtype.kind not in "OT" or dtype != np.dtype(dtype.kind):
            raise ValueError(f"its dtype, {dtype}, has no stored form; store array.tolist()")
        return [dtype.kind, array.shape, array.ravel().tolist()]

    def build_array(descr: Any, shape: Any, data: Any) -> Any:
        if descr in ("O", "T"):
            array = np.empty(len(data), descr)
            for index, item in enumerate(data):
                array[index] = item
            return array.reshape(shape)
        dtype = np.lib.format.descr_to_dtype(descr)
        if not dtype.itemsize:
            return np.ndarray(shape, dtype)
        return np.frombuffer(data, dtype).reshape(shape).copy()

    def scalar(kind: Any) -> Kind:
        name = f"numpy.{kind.__name__}"
        if plain := {np.str_: str, np.bytes_: bytes}.get(kind):  # an array drops trailing NULs
            return Kind(name, kind, lambda v: [plain(v[:])], kind, takes=(plain,))

        def build(array: Any) -> Any:
            # Two types may share a layout, as int64 and longlong do.
            return array[()] if array.dtype.type is kind else array.view(kind)[()]

        return Kind(name, kind, lambda v: [np.array(v)], build, kind is np.void, (np.ndarray,))

    takes = (object, tuple, bytes | list)
    yield Kind("numpy.ndarray", np.ndarray, array_parts, build_array, True, takes)
    yield from map(scalar, dict.fromkeys(np.sctypeDict.values()))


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
