"""The threads in each stored database. The graphs here must stay as they are.

A new format's database is made, once, with `python -m tests.formats`.
"""

import operator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

from langchain_core.messages import AIMessage
from pydantic import BaseModel

from perdure.checkpoint import connect
from perdure.durable import Budget, effect, effect_key, sleep, wait_for
from perdure.func import task
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode
from perdure.store.sqlite import SqliteStore
from perdure.testing import FakeClock
from perdure.types import Command, Send, interrupt

THEN = datetime(2026, 12, 1, tzinfo=UTC)
ran = []


class Order(BaseModel):
    total: Decimal
    lines: list[tuple[str, int]]


@dataclass
class Context:
    region: str


class State(MessagesState):
    log: Annotated[list, operator.add]
    order: Order
    value: Any


ORDER = Order(total=Decimal("9.50"), lines=[("tea", 2)])
VALUE = {(1, 2): {UUID(int=7), b"\x00"}, "when": THEN, "big": 10**30, "text": "\x00\ud800"}
TEXTS = [f"message {n} " * 60 for n in range(12)]


@effect
def charge(order):
    ran.append("charge")
    return effect_key()


@task
def look_up():
    ran.append("look_up")
    return "found"


def check_stock() -> str:
    """Needs no approval."""
    ran.append("check_stock")
    return "in stock"


def ship() -> str:
    """Needs approval."""
    return interrupt("ship?")


def review(state, runtime):
    found, key = look_up().result(), charge(state["order"])
    answers = [interrupt("first?"), interrupt("second?", allowed=["bob"])]
    return {"log": [found, *answers, runtime.context, runtime.user_id], "value": key}


def wait(_):
    sleep(3600)
    return {"log": [wait_for("paid")]}


def graphs(saver):
    def single(name, node, **options):
        builder = StateGraph(State).add_node(name, node).add_edge(START, name)
        return builder.compile(saver, name=name, **options)

    inner = StateGraph(State).add_node(review).add_edge(START, "review").compile()
    nested = StateGraph(State, Context).add_node("inner", inner)
    nested.add_node("early", lambda _: ran.append("early")).add_node(
        "end", lambda _: {"log": ["end"]}
    )
    nested.add_node("sent", lambda n: ran.append("sent") or {"log": [n]})
    nested.add_conditional_edges("early", lambda _: ["inner", Send("sent", 1)])
    nested.add_edge(START, "early").add_edge(["early", "inner"], "end")
    loop = StateGraph(State).add_node("loop", lambda _: {"log": [1]}).add_edge(START, "loop")
    return {
        "chat": single("chat", lambda s: {"messages": [AIMessage(TEXTS[len(s["messages"])])]}),
        "nested": nested.compile(saver, name="nested", version="1"),
        "tools": single("tools", ToolNode([check_stock, ship])),
        "waiting": single("waiting", wait),
        "budget": loop.add_edge("loop", "loop").compile(saver, name="budget"),
        "failed": single("failed", lambda state: {"log": [1 / state["value"]]}),
    }


def thread(name):
    return {"configurable": {"thread_id": name}}


def write(path):
    with FakeClock(THEN), connect(path) as saver, SqliteStore.from_conn_string(str(path)) as store:
        made = graphs(saver)
        for text in TEXTS[::2]:
            made["chat"].invoke(
                {"messages": [text], "order": ORDER, "value": VALUE}, thread("chat")
            )
        options = {"context": Context("eu"), "user_id": "alice"}
        made["nested"].invoke({"order": ORDER}, thread("nested"), **options)
        made["nested"].invoke(Command(resume="one"), thread("nested"), user_id="alice")
        calls = [{"name": name, "args": {}, "id": name} for name in ("check_stock", "ship")]
        made["tools"].invoke({"messages": [AIMessage("", tool_calls=calls)]}, thread("tools"))
        made["waiting"].invoke({}, thread("waiting"))
        made["waiting"].signal(thread("waiting"), "paid", ORDER)
        made["budget"].invoke({}, thread("budget"), budget=Budget(steps=2))
        with suppress(ZeroDivisionError):
            made["failed"].invoke({"value": 0}, thread("failed"))
        store.put(("users", "alice"), "order", {"order": ORDER})
