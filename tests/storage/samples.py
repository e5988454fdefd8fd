"""One or more values of every kind that can be stored, and a comparison that trusts no codec."""

import collections as c
import datetime as dt
import enum
import ipaddress as ip
import pathlib
import re
import struct
import subprocess
import time
import types
import uuid
from array import array
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import numpy as np
import pydantic as p
from langchain_core import messages as m
from langchain_core.documents import Document

from perdure.types import Command, Interrupt, Overwrite, Send

T = TypeVar("T")
LISBON = ZoneInfo("Europe/Lisbon")


class Colour(enum.Enum):
    RED = 1
    ALIAS = RED
    PAIR = (1, 2)
    NOTHING = None


class Level(enum.IntEnum):
    OFF = 0


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Parcel(p.BaseModel):
    class Stage(enum.StrEnum):
        PACKED = "packed"

    stage: Stage = Stage.PACKED
    weight: float = p.Field(0, alias="kg")
    _notes: list = p.PrivateAttr(default_factory=list)

    @cached_property
    def label(self):
        return object()


class Page(p.BaseModel, Generic[T]):
    rows: list[T]


class Open(p.BaseModel, extra="allow", frozen=True):
    known: int = 0


class Names(p.RootModel[list[str]]):
    pass


class Web(p.BaseModel):
    url: p.HttpUrl
    at: dt.datetime
    key: p.SecretStr


@p.dataclasses.dataclass
class Checked:
    n: int


@dataclass(frozen=True, slots=True)
class Point:
    x: Any
    y: Any = 0


@dataclass
class Box(Generic[T]):
    item: T
    count: int = field(init=False)

    def __post_init__(self):
        self.count = 1


@dataclass(init=False, slots=True)
class Sparse:
    unset: int


class Pair(NamedTuple):
    left: Any
    right: Any = None


class Refused(Exception):
    def __init__(self, *, code):
        super().__init__(f"refused with {code}")
        self.code = code


class Liar(list):
    def __iter__(self):
        return iter(())


class Attributes(dict):
    __getattr__ = dict.get


def _subclass(base):
    name = f"My{base.__name__}"
    globals()[name] = kind = type(name, (base,), {"__module__": __name__})
    return kind


def _changed(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def _moved(ordered):
    ordered.move_to_end("a")
    return ordered


def _cached():
    parcel = Parcel(kg=2)
    assert parcel.label
    return parcel


def _objects(*items):
    objects = np.empty(len(items), object)
    for index, item in enumerate(items):
        objects[index] = item
    return objects


# fmt: off
_SUBCLASSED = [
    (str, "a\ud800"), (bytes, b"a"), (int, 2**70), (float, -0.0), (complex, 1, 2), (list, [1]),
    (tuple, [1]), (set, [1]), (frozenset, [1]), (dict, {1: 2}), (bytearray, b"a"),
    (c.OrderedDict, {"a": 1}), (c.defaultdict, list, {1: []}), (c.deque, [1], 3), (c.Counter, "aa"),
    (c.UserDict, {1: 2}), (c.UserList, [1]), (dt.date, 2031, 1, 2), (dt.time, 1, 2),
    (dt.timedelta, -1, 2), (Decimal, "1.10"), (Fraction, 1, 3), (uuid.UUID, "0" * 32),
    (type(pathlib.Path()), "/a/b"), (pathlib.PureWindowsPath, "C:/a"),
]

GROUPS = {
    "numbers": [
        None, True, 0, 1, 1.0, -0.0, float("nan"), float("-inf"), 5e-324, 2**63, 2**64, -(2**63),
        -(2**63) - 1, 10**5000, -(10**5000), complex(-0.0, float("nan")), Decimal("0.10"),
        Decimal("-0"), Decimal("sNaN12"), Decimal("1E+999999"), Fraction(-1, 10**40),
    ],
    "text": ["", "a\x00b", "cut \ud83d", "\ud83d\ude00", "😀", "\ufeff", b"\xff", bytearray(1)],
    "containers": [
        [], (), {}, set(), frozenset(), ((),), [(1, [2])], {("a", 1)}, {frozenset({1}), "x"},
        {"b": 1, "a": 2}, {"a": 0, 1: 1, (1, 2): 2, None: 3, 2.5: 4, b"k": 5, "\ud800": 6},
        {True: 1}, {float("nan"): 1}, {Colour.RED: 1, Point(1): 2}, {"__type__": "os:system"},
        range(0), range(10**30, 0, -7), slice(None, [1]), ..., array("d", [0.5]), array("B", b"a"),
        _moved(c.OrderedDict(a=1, b=2)), c.Counter(a=-1, b=0), c.deque([1, 2], 2), c.deque(),
        c.defaultdict(list, a=[1]), c.defaultdict(None), c.defaultdict(c.OrderedDict),
        c.ChainMap({"a": 1}, {"a": 2}), c.UserDict(a=1), c.UserList([1]), c.UserString("a"),
        types.SimpleNamespace(a=(1,)), types.MappingProxyType({"a": 1}), int,
    ],
    "times": [
        dt.datetime.min, dt.datetime.max, dt.datetime(2031, 10, 26, 1, 30, fold=1, tzinfo=LISBON),
        dt.datetime(2031, 1, 1, fold=1), dt.datetime(2031, 1, 1, tzinfo=dt.UTC), dt.date(1, 1, 1),
        dt.datetime(2031, 1, 1, tzinfo=dt.timezone(dt.timedelta(seconds=-1, microseconds=1), "X")),
        dt.time(1, 2, 3, 4, LISBON, fold=1), dt.timedelta.min, dt.timedelta.max, LISBON,
        time.gmtime(0),
    ],
    "names": [
        uuid.UUID(int=7), pathlib.Path("a b/../\udcff"), pathlib.PureWindowsPath("C:/a"),
        pathlib.PurePosixPath("//a"), ip.ip_address("192.0.2.1"), ip.ip_address("fe80::1%eth0"),
        ip.ip_network("192.0.2.0/24"), ip.ip_interface("2001:db8::1/64"), re.compile("a+", re.I),
        re.compile(b"\xff"), urlsplit("https://example.com/a?b"),
    ],
    "enums": [
        Colour.ALIAS, Colour.PAIR, Colour.NOTHING, Level.OFF, Parcel.Stage.PACKED, Access(0),
        Access.READ | Access.WRITE, re.I | re.M,
    ],
    "subclasses": [
        *(_changed(_subclass(base)(*given), note=[1]) for base, *given in _SUBCLASSED[:-3]),
        *(_subclass(base)(*given) for base, *given in _SUBCLASSED[-3:]),
        _subclass(dt.datetime)(2031, 10, 26, 1, 30, fold=1, tzinfo=LISBON), Liar([1]),
        Attributes(a=1),
    ],
    "errors": [
        ValueError("a", 1), KeyError("k"), Refused(code=4), FileNotFoundError(2, "gone", "a.txt"),
        OSError("plain"), UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), StopIteration(4),
        ImportError("no", name="mod"), SyntaxError("bad", ("a.py", 1, 2, "x y")), SystemExit(3),
        ExceptionGroup("two", [ValueError(1)]), subprocess.CalledProcessError(1, ["ls"]),
    ],
    "models": [
        Parcel(), _changed(Parcel(kg=1), _notes=[(1,)]), _cached(), Page[int](rows=[1]),
        Page[Parcel](rows=[Parcel()]), Open(other=(1,)), Open(known=0), Names(["a"]),
        Open.model_construct(set(), known="unchecked", other=1), Checked(1),
        Web(url="https://example.com", at="2031-01-01T00:00:00+01:00", key="k"),
    ],
    "records": [
        Point((1,), Point(2)), _changed(Box[int](1), count=5, added=[]), Sparse(), Pair(1),
        Pair(Pair(1), [2]), Send("a", (1,)), Interrupt((1,), "id"), Overwrite((1,)),
        Command(update={"a": 1}, goto=[Send("a", 1)], resume=False),
    ],
    "langchain": [
        m.HumanMessage([{"type": "text", "text": "\x00"}], id="1"), m.SystemMessage("a", other=1),
        m.AIMessage("", tool_calls=[{"name": "f", "args": {"a": (1,)}, "id": "c"}]),
        m.AIMessageChunk("", tool_call_chunks=[{"name": "f", "args": "{", "id": "c", "index": 0}]),
        m.ToolMessage("a", tool_call_id="c", artifact=Point(1), status="error"),
        m.ChatMessage("a", role="r"), m.RemoveMessage("1"), Document("a", metadata={"n": 2**70}),
    ],
    "numpy": [
        np.arange(6, dtype=">i2").reshape(2, 3).T, np.arange(9.0)[::2], np.array(1),
        np.empty((0, 3)), np.float32("nan"),
        np.array(["a", "😀"]), np.array([1], "datetime64[ns]"), _objects([1], [2], (3,), None),
        np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]), np.array(["a\x00"], "T"),
        np.float64(-0.0), np.int8(1), np.longlong(1), np.uint64(2**64 - 1), np.bool_(True),
        np.complex64(1j), np.str_("a\x00"), np.bytes_(b"a\x00"), np.datetime64("2031-01-01"),
        np.timedelta64(1, "h"), np.void(b"ab"),
    ],
}
# fmt: on


def described(value):
    """Plain data that differs for any two values that a program could tell apart."""
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(value, enum.Enum | type):
        return name, repr(value)
    if isinstance(value, p.BaseModel):
        fields = {key: getattr(value, key) for key in kind.model_fields}
        parts = [fields, value.model_extra, value.model_fields_set, value.__pydantic_private__]
        return name, described(parts)
    if isinstance(value, np.ndarray | np.generic):
        data = value.tolist() if value.dtype.hasobject else value.tobytes()
        return name, repr(value.dtype), value.shape, described(data)
    if isinstance(value, set | frozenset):
        shown = sorted(map(repr, map(described, value)))
    elif isinstance(value, list):
        shown = list(map(described, list.copy(value)))
    elif kind is tuple or kind is Pair:
        shown = list(map(described, value))
    elif kind is dict:
        shown = [(described(key), described(item)) for key, item in value.items()]
    elif isinstance(value, int | float):
        shown = hex(value) if isinstance(value, int) else struct.pack("d", value)
    elif kind is Sparse:
        shown = hasattr(value, "unset")
    else:
        more = ("fold", "value", "code", "name", "tm_zone")
        shown = repr(value), str(value), [repr(getattr(value, part, None)) for part in more]
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    attributes.pop("__orig_class__", None)
    return name, shown, described(attributes) if attributes else None
