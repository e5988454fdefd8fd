"""Values that the real LangGraph serialized, read by our decoder."""

import json
import re
import sys
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Network
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, strategies
from langchain_core.documents import Document
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph import types as their_types
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer as TheirSerializer
from msgspec import msgpack
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    RootModel,
    SecretStr,
    computed_field,
    field_serializer,
    field_validator,
)

from perdure import types
from perdure.checkpoint.serde.jsonplus import JsonPlusSerializer
from tests.storage.kit import encoded, round_trip, seeded


class Colour(Enum):
    RED = "red"


class Pair(NamedTuple):
    left: int
    right: str = ""


@dataclass(frozen=True)
class Point:
    x: int
    more: tuple[int, ...] = ()


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    name: str


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = Field(alias="called")


class Names(RootModel[list[str]]):
    pass


class Home(BaseModel):
    model_config = ConfigDict(extra="allow")

    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    best: Dog | None = None
    rooms: dict[str, Point]
    size: tuple[int, str]
    names: Names
    loose: dict | Cat
    built: datetime
    colour: Colour

    @computed_field
    def count(self) -> int:
        return len(self.pets)


HOME = Home(
    pets=[Dog(called="Rex"), Cat(name="Tom")],
    best=Dog(called="Rex"),
    rooms={"hall": Point(1, (2, 3))},
    size=(1, "a"),
    names=Names(["x"]),
    loose={"name": "no cat"},
    built=datetime(2020, 1, 2, tzinfo=UTC),
    colour=Colour.RED,
    garden=True,
)
VALUES = [
    *(None, b"\0", -(2**63), 1.0, "é\0", {1: [None], "a": {}}, {1, 2}),
    *(
        frozenset("a"),
        deque([1]),
        Decimal("1.10"),
        UUID(int=7),
        Path("/a/b"),
        re.compile("a", re.I),
    ),
    *(date(2020, 1, 2), time(1, 2, 3, 4, UTC), timedelta(1, 2, 3), ZoneInfo("Europe/Paris")),
    *(datetime(2020, 1, 2, 3, tzinfo=timezone(timedelta(hours=2))), datetime(2020, 1, 2)),
    *(IPv4Address("192.0.2.1"), IPv6Network("2001:db8::/32"), SecretStr("s"), Colour.RED),
    *(Pair(1, "b"), Point(1, (2,)), HOME, Names(["a"]), Document("text", metadata={"a": 1})),
    AIMessage("a", id="1", tool_calls=[{"name": "f", "args": {"x": 1}, "id": "c"}]),
    *(HumanMessage([{"type": "text", "text": "b"}], custom=1), RemoveMessage("1")),
    ToolMessage("c", tool_call_id="c", status="error"),
]


def read(value):
    return JsonPlusSerializer().loads_typed(TheirSerializer().dumps_typed(value))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_equal_and_of_its_type(value):
    for found in (read(value), round_trip(read([value]))[0]):
        assert (type(found), found) == (type(value), value)


def test_arrays_and_sets_of_tuples_come_back():
    array = np.asfortranarray(np.arange(6, dtype="i2").reshape(2, 3))
    assert (read(array).tolist(), read(array).dtype) == (array.tolist(), array.dtype)
    assert read({(1, (2,))}) == {(1, (2,))}
    assert type(read(bytearray(b"a"))) is bytearray


def test_langgraphs_own_classes_become_ours():
    def values(lib):
        sends = [lib.Send("a", {"x": 1}), lib.Send("a", 1, timeout=3)]
        return [*sends, lib.Interrupt("?", "id"), lib.Overwrite([1]), lib.Command(goto="a")]

    assert read(values(their_types)) == values(types)


@pytest.mark.parametrize("value", [HOME, Pair(1), Point(1, (2,)), Colour.RED, Names(["a"])])
def test_a_class_that_is_absent_at_the_import_is_found_when_the_thread_is_read(value, monkeypatch):
    written = TheirSerializer().dumps_typed(value)
    with monkeypatch.context() as absent:
        absent.setattr("perdure._storage.codec.classes._stored_here", {})
        absent.delitem(sys.modules, __name__)
        data = JsonPlusSerializer().loads_typed(written)
    assert data["__type__"] == f"{__name__}:{type(value).__name__}"
    assert (type(round_trip(data)), round_trip(data)) == (type(value), value)


class Booking(BaseModel):
    day: date = Field(date(2000, 1, 1), alias="Day")
    guests: set[str]

    @field_serializer("day")
    def as_text(self, day):
        return day.isoformat()

    @field_serializer("guests")
    def joined(self, guests):
        return ",".join(guests)

    @field_validator("guests", mode="before")
    @classmethod
    def split(cls, guests):
        return guests.split(",") if isinstance(guests, str) else guests


class Bill(BaseModel):
    amounts: list[Annotated[Decimal, PlainSerializer(str)]]


class Stay(BaseModel):
    booking: Booking
    bill: Bill


def test_what_a_models_serializers_did_is_undone():
    booking = Booking(Day=date(2031, 1, 2), guests={"Ann", "Bob"})
    stay = Stay(booking=booking, bill=Bill(amounts=["1.10"]))
    assert read([booking, stay]) == [booking, stay]


def test_the_json_of_old_releases_is_read():
    unique = {"lc": 2, "type": "constructor", "id": ["uuid", "UUID"], "args": ["0" * 32]}
    text = json.dumps([dumpd(HumanMessage("a", id="1")), unique]).encode()
    found = JsonPlusSerializer().loads_typed(("json", text))
    assert found == [HumanMessage("a", id="1"), UUID(int=0)]


@pytest.mark.parametrize("code", range(6))
def test_nothing_that_the_data_names_is_imported_or_called(code, tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    made = str(tmp_path / "made")
    argument = [made, [made], {"path": made}, made, {"path": made}, {"path": made}][code]
    for names in (["os", "mkdir"], ["unloaded", "Thing"]):
        content = msgpack.encode(msgpack.Ext(code, msgpack.encode([*names, argument, "__call__"])))
        if code in (1, 3):
            with pytest.raises(ValueError, match="only by calling it"):
                JsonPlusSerializer().loads_typed(("msgpack", content))
        else:
            found = JsonPlusSerializer().loads_typed(("msgpack", content))
            assert found["__type__"] == ":".join(names)
    assert not Path(made).exists()
    assert "unloaded" not in sys.modules


def test_a_pickle_is_refused():
    with pytest.raises(ValueError, match="never loads"):
        JsonPlusSerializer().loads_typed(
            TheirSerializer(pickle_fallback=True).dumps_typed(range(2))
        )


@seeded(150)
@given(strategies.integers(0, 10**6), strategies.integers(0, 255))
def test_damaged_bytes_give_a_storable_value_or_a_value_error(place, byte):
    content = bytearray(TheirSerializer().dumps_typed(VALUES)[1])
    content[place % len(content)] = byte
    try:
        found = JsonPlusSerializer().loads_typed(("msgpack", bytes(content)))
    except ValueError as error:
        assert "cannot be read" in str(error)
    else:
        assert encoded(found)
