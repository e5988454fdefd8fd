"""What `langgraph dev` and `perdure serve` are both given."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import re
from collections import deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core.documents import Document
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, SecretStr


class State(MessagesState, total=False):
    out: Any


class Colour(enum.Enum):
    RED = "red"


class Order(BaseModel):
    total: Decimal
    due: dt.date
    scan: bytes


@dataclasses.dataclass
class Parcel:
    wait: dt.timedelta


VALUES = {
    "bytes": b"hi\xff\xfe\xfb",
    "bytearray": bytearray(b"hi"),
    "timedelta": dt.timedelta(days=1, milliseconds=500),
    "whole decimal": Decimal(12),
    "decimal": Decimal("12.50"),
    "decimal with exponent": Decimal("1E+3"),
    "long decimal": Decimal("12345678901234567890.123456789"),
    "decimal nan": Decimal("NaN"),
    "fraction": Fraction(1, 3),
    "complex": 1j,
    "datetime": dt.datetime(2031, 1, 2, 3, 4, 5, 6),
    "datetime in UTC": dt.datetime(2031, 1, 2, tzinfo=dt.UTC),
    "datetime in a zone": dt.datetime(2031, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo")),
    "date": dt.date(2031, 1, 2),
    "time": dt.time(3, 4),
    "zone": ZoneInfo("Asia/Tokyo"),
    "timezone": dt.UTC,
    "uuid": UUID(int=1),
    "set": {1},
    "set of bytes": frozenset([b"hi"]),
    "deque": deque([Decimal(1)]),
    "tuple": (1, 2),
    "named tuple": namedtuple("Point", "x y")(1, 2),
    "enum": Colour.RED,
    "path": Path("/a/b"),
    "pattern": re.compile("a+"),
    "address": ipaddress.ip_address("192.0.2.1"),
    "nan": float("nan"),
    "infinity": float("inf"),
    "keys": {1: "int", None: "none", dt.date(2031, 1, 2): "date", Colour.RED: "enum"},
    "model": Order(total=Decimal("1.5"), due=dt.date(2031, 1, 2), scan=b"hi"),
    "dataclass": Parcel(dt.timedelta(minutes=1)),
    "secret": SecretStr("hush"),
    "document": Document("text", metadata={"page": 1}),
    "message": ToolMessage("done", tool_call_id="1", artifact=b"hi"),
    "exception": ValueError("wrong"),
    "send": Send("node", {"a": 1}),
    "command": Command(update={"a": 1}, goto="node"),
}


def single(node):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile()


async def reply(state):
    get_stream_writer()({"progress": 1})
    model = GenericFakeChatModel(messages=iter([AIMessage("Hello there", id="reply")]))
    return {"messages": [await model.ainvoke("hi")]}


def fail(state):
    raise ValueError("It went wrong.")


def send(state):
    get_stream_writer()({"value": VALUES[state["out"]]})


def headers(config):
    given = config["configurable"]
    seen = {key: given[key] for key in given if key.startswith(("x-org", "x-api", "auth", "user-"))}
    return single(lambda state: {"out": seen})


class Caller(GenericFakeChatModel):
    """Calls a tool in two chunks, and then answers."""

    def _stream(self, messages, stop=None, run_manager=None, **options):
        pieces = [{"name": "weather", "id": "call", "args": '{"city"'}, {"args": ': "Oslo"}'}]
        calling = [{"content": "", "tool_call_chunks": [{**one, "index": 0}]} for one in pieces]
        answering = [{"content": "It is "}, {"content": "sunny"}]
        for fields in answering if messages[-1].type == "tool" else calling:
            yield ChatGenerationChunk(message=AIMessageChunk(**fields))


def weather(city: str) -> str:
    """The weather in a city."""
    return "sunny"


def call(state):
    return {"messages": [Caller(messages=iter(())).invoke(state["messages"])]}


calls = StateGraph(State).add_node(call).add_node("tools", ToolNode([weather]))
calls.add_edge(START, "call").add_conditional_edges("call", tools_condition).add_edge(
    "tools", "call"
)
calls = calls.compile()
chat, fails, sends = single(reply), single(fail), single(send)
asks = single(lambda state: {"out": interrupt("Sure?")})
nested = single(chat)
