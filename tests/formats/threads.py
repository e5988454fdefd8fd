"""What each stored database holds. The graphs and agents here must stay as they are.

A new format's files are made, once, with `python -m tests.formats`.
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

from perdure.agents import Agent, Memory, Team, Workflow, get_run_context, tool
from perdure.checkpoint import connect
from perdure.durable import Budget, Encryption, effect, effect_key, sleep, wait_for
from perdure.func import task
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode
from perdure.store.postgres import PostgresStore
from perdure.store.sqlite import SqliteStore
from perdure.testing import FakeClock, ScriptedModel
from perdure.types import Command, Send, interrupt
from tests.formats import served

THEN = datetime(2026, 12, 1, tzinfo=UTC)
SCHEMA = "stored_format"  # of the Postgres dump
KEY = bytes(range(32))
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


def embed(texts):
    return [[text.count(word) for word in ("tea", "Paris", "Rome")] for text in texts]


def store_at(where, **options):
    kind = PostgresStore if "://" in str(where) else SqliteStore
    return kind(where, index={"dims": 3, "embed": embed, "fields": ["text"]}, **options)


def team(saver):
    @tool(destructive=True)
    def refund(amount: int) -> str:
        return f"{amount} for {get_run_context().user_id} in {get_run_context().metadata['shop']}"

    def reporting(messages):
        return messages[-1].text

    calls = [{"name": "check_stock", "args": {}}, {"name": "refund", "args": {"amount": 9}}]
    clerk = Agent(
        model=ScriptedModel([calls, reporting]), tools=[check_stock, refund], name="clerk"
    )
    task = {"name": "delegate", "args": {"worker": "clerk", "task": "Refund."}}
    lead = ScriptedModel(["Hello.", task, '{"total": "9.50", "lines": [["tea", 2]]}'])
    return Team.supervisor([clerk], model=lead, db=saver, name="team")


def workflow(saver):
    flow = Workflow("workflow", db=saver)
    flow.add_node("price", lambda order: ran.append("price") or order.total)
    flow.add_node("review", lambda _: interrupt("fine?")).add_node("join", tuple)
    flow.add_edge(START, "price").add_router(START, lambda _: "yes", {"yes": "review"})
    return flow.add_edge("price", "join").add_edge("review", "join")


def write(where):
    with FakeClock(THEN) as clock, connect(where) as saver:
        write_threads(graphs(saver))
        session = {"session_id": "team", "user_id": "alice"}
        team(saver).run_sync("Hi.", **session)
        team(saver).run_sync("Refund.", **session, metadata={"shop": "eu"}, output_schema=Order)
        workflow(saver).run_sync(ORDER, session_id="workflow")
        alice = Memory(saver, embedder=embed).for_user("alice")
        alice.remember("alice", "lives_in", "Paris", valid_from="2020-01-01", sources="chat")
        wrong = alice.remember("alice", "likes", "tea")
        clock.advance(1)
        alice.remember("alice", "lives_in", "Rome", valid_from="2023-01-01")
        alice.retract(wrong)
    with store_at(where) as store:
        store.put(("users", "alice"), "order", {"order": ORDER, "text": "tea"})
        store.put(("users", "\x00é"), "trip", {"text": "Rome"}, ttl=10**9)
    serde = Encryption(KEY)
    with connect(where, serde=serde) as saver, store_at(where, serde=serde) as store:
        calls = [{"name": "ship", "args": {}, "id": "ship"}]
        given = {"messages": [AIMessage(TEXTS[0], tool_calls=calls)]}
        graphs(saver)["tools"].invoke(given, thread("encrypted"))
        store.put(("secrets",), "order", {"order": ORDER})
    served.write(where)
    with store_at(where, serde=serde) as store:  # last, since a server sweeps expired items away
        store.put(("users", "bob"), "gone", {"text": "tea"}, ttl=0)


def write_threads(made):
    for text in TEXTS[::2]:
        made["chat"].invoke({"messages": [text], "order": ORDER, "value": VALUE}, thread("chat"))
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
