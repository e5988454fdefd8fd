"""The graphs that Studio is tested on. A server and the tests' own scripts both run them."""

import operator
import os
import time
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, TypedDict

from langchain_core.tools import tool
from pydantic import BaseModel, Field, field_validator

from perdure import agents
from perdure.durable import Budget, Limit, effect, sleep, spawn, wait_for
from perdure.graph import END, START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode, tools_condition
from perdure.runtime import Runtime
from perdure.testing import ScriptedModel
from perdure.types import RetryPolicy, Send, interrupt

REPLY = "I am sorry about the kettle. The refund is on its way, and should reach you in three days."


class Model(ScriptedModel):
    """Has one reply. While the file `hold` exists, its stream stops after the word "kettle"."""

    model_name: str = "gpt-4o"
    hold: str = ""

    def _position(self, *_):
        return 0

    def _stream(self, *arguments, **options):
        for chunk in super()._stream(*arguments, **options):
            yield chunk
            while "kettle" in chunk.text and os.path.exists(self.hold):
                time.sleep(0.01)


@effect
def pay(order, amount):
    return {"receipt": f"R-{order}", "amount": amount}


@tool
def look_up_order(order: str) -> dict:
    """Find an order."""
    return {"order": order, "item": "kettle", "paid": 49.0, "delivered": True}


@tool
def refund(order: str, amount: float) -> str:
    """Pay an amount back."""
    request = {"action": "refund", "args": {"order": order, "amount": amount}}
    [answer] = interrupt([{"action_request": request}], expires_in=4 * 3600)
    if answer["type"] not in ("accept", "edit"):
        return f"Refused: {answer['args']}"
    return f"Refunded {pay(**(answer['args'] or request)['args'])['amount']}"


class Chat(MessagesState):
    hold: str


def agent(state: Chat):
    last = state["messages"][-1]
    if last.type == "human" and "refund" in last.text:
        reply = {"name": "look_up_order", "args": {"order": "A-1042"}}
    elif last.name == "look_up_order":
        reply = {"name": "refund", "args": {"order": "A-1042", "amount": 49.0}}
    else:
        reply = REPLY
    return {"messages": [Model([reply], hold=state.get("hold", "")).invoke(state["messages"])]}


def triage(state: Chat):
    return None


support = StateGraph(Chat).add_node(triage).add_node(agent)
support.add_node("tools", ToolNode([look_up_order, refund]))
support.add_node("escalate", lambda state: None)
support.add_edge(START, "triage").add_edge("tools", "agent").add_edge("escalate", END)
support.add_conditional_edges("triage", lambda state: "agent", ["agent", "escalate"])
support.add_conditional_edges("agent", tools_condition, ["tools", END])


class Report(TypedDict, total=False):
    topic: str
    depth: int
    tone: Literal["plain", "formal"]
    findings: Annotated[list[str], operator.add]
    draft: str


class Draft(TypedDict, total=False):
    topic: str
    draft: str


def search(query):
    if query["source"] == "archive" and query["topic"] == "outage":
        raise ConnectionError("the archive did not answer")
    return {"findings": [f"{query['source']} on {query['topic']}"]}


def fan_out(state):
    return [Send("search", {"source": s, "topic": state["topic"]}) for s in ("web", "archive")]


def outline(state: Draft):
    return {"draft": Model([f"Notes on {state['topic']}"]).invoke(state["topic"]).text}


def polish(state: Draft):
    return {"draft": state["draft"] + "."}


writer = StateGraph(Draft).add_sequence([outline, polish]).add_edge(START, "outline").compile()

research = StateGraph(Report).add_node("plan", lambda state: {"depth": state.get("depth", 1)})
research.add_node(
    search, retry_policy=RetryPolicy(max_attempts=3, initial_interval=0, jitter=False)
)
research.add_node("write", writer).add_edge(START, "plan").add_edge("search", "write")
research.add_conditional_edges("plan", fan_out, ["search"])


class Verdict(BaseModel):
    decision: Literal["publish", "revise"]
    copies: int = Field(1, ge=1, description="How many to print")
    note: str | None = None

    @field_validator("note")
    @classmethod
    def polite(cls, note):
        if note == "rubbish":
            raise ValueError("be polite")
        return note


class Wait(TypedDict, total=False):
    kind: str
    given: object
    got: object


@effect(on_unknown="ask")
def charge(card):
    raise TimeoutError("the bank did not answer")


def held(value, hold):
    """Once the file `hold` is gone."""
    while os.path.exists(hold):
        time.sleep(0.01)
    return value


def wait(state: Wait, config):
    waits = {
        "question": lambda: interrupt(state["given"]),
        "form": lambda: interrupt("Publish the report?", response_schema=Verdict).model_dump(),
        "reserved": lambda: interrupt("Sign it?", allowed=["bob"]),
        "signal": lambda: wait_for("paid"),
        "sleep": lambda: sleep(state["given"]) and None,
        "effect": lambda: charge("4242"),
        "config": lambda: [interrupt("Go on?"), config["configurable"].get("region")],
        "crash": lambda: os._exit(1),
        "receipt": lambda: charge("4242")["id"],
        "slow": lambda: held(interrupt("Pay?"), state["given"]),
        "twice": lambda: [interrupt("First?"), interrupt("Second?")],
        "expiring": lambda: interrupt("In time?", expires_in=state["given"]),
    }
    return {"got": waits[state["kind"]]()}


waits = StateGraph(Wait).add_node(wait).add_edge(START, "wait")


class Signature(BaseModel):
    role: Literal["witness"]
    remark: str | None
    share: float


class Deed(TypedDict):
    hold: str
    signed: Annotated[list, operator.add]


def sign(sent):
    signature = interrupt(sent["who"], response_schema=Signature)
    return {"signed": [held(signature, sent["hold"]).model_dump()]}


def register(state):
    raise ConnectionError("the registry is closed")


deed = StateGraph(Deed).add_sequence([sign, register])
deed.add_conditional_edges(
    START, lambda state: [Send("sign", {**state, "who": who}) for who in ("Ann", "Ben")], ["sign"]
)


class Count(TypedDict):
    n: int
    until: int


counter = StateGraph(Count).add_node("count", lambda state: {"n": state["n"] + 1})
counter.add_edge(START, "count")
counter.add_conditional_edges("count", lambda s: "count" if s["n"] < s["until"] else END)

budgeted = counter.compile(name="budgeted", budget=Budget(steps=3, repeats=50))


@agents.tool(destructive=True)
def wire(amount: int) -> str:
    """Send money."""
    return f"Wired {amount}"


def teller_says(messages):
    return "Done." if messages[-1].type == "tool" else {"name": "wire", "args": {"amount": 5}}


teller = agents.Agent("Help.", model=Model([teller_says]), tools=[wire], name="teller")

stepper = counter.compile(name="stepper", interrupt_before=["count"])


class Customer(BaseModel):
    name: str = "nobody"
    tier: Literal["basic", "gold"] = "basic"
    credit: int = Field(0, ge=0)
    since: date | None = None


class Account(TypedDict, total=False):
    customer: Customer
    extras: dict
    notes: Annotated[list[str], operator.add]
    served_by: list


@dataclass
class Desk:
    region: str = "us"
    clerk: str = "anyone"


def serve(state: Account, runtime: Runtime[Desk]):
    desk = runtime.context or Desk()
    return {"served_by": [desk.region, desk.clerk], "notes": ["served"]}


account = StateGraph(Account, context_schema=Desk).add_node(serve).add_edge(START, "serve")


class Plain(TypedDict):
    messages: list


def echo(state: Plain):
    said = state["messages"][-1]["content"]
    return {"messages": [*state["messages"], {"role": "assistant", "content": said}]}


parrot = StateGraph(Plain).add_node(echo).add_edge(START, "echo")


@tool
def explode() -> str:
    """Fail."""
    raise ValueError("the fuse blew")


clumsy = StateGraph(MessagesState).add_edge(START, "tools")
clumsy.add_node("tools", ToolNode([explode], handle_tool_errors=True))


class Batch(TypedDict, total=False):
    size: int
    broken: str  # a file. While it exists, the last item fails
    results: Annotated[list, operator.add]


def convert(item):
    if item["n"] == item["size"] - 1 and os.path.exists(item["broken"]):
        raise ConnectionError("the last is corrupt")
    return {"results": [item["n"]]}


def items_of(state):
    return [
        {"n": n, "size": state["size"], "broken": state["broken"]} for n in range(state["size"])
    ]


class Item(Batch):
    n: int


fan = StateGraph(Batch).add_node(convert)
fan.add_conditional_edges(START, lambda s: [Send("convert", i) for i in items_of(s)], ["convert"])

item = StateGraph(Item).add_node(convert).add_edge(START, "convert").compile(name="item")

job = StateGraph(Batch).add_edge(START, "split")
job.add_node("split", lambda state: {"results": [len(spawn(item, items_of(state)))]})

QUOTA = Limit("quota", rate=2, per=3600)
rationed = StateGraph(Count).add_edge(START, "count")
rationed.add_node("count", lambda state: {"n": 1}, limit=QUOTA)

keeper = StateGraph(Draft).add_node(polish).add_edge(START, "polish").compile(checkpointer=True)
diary = StateGraph(Draft).add_node("keep", keeper).add_edge(START, "keep")

asker = StateGraph(Wait).add_node("ask", lambda state: interrupt("Well?") and None)
faller = StateGraph(Wait).add_node("fall", register)
mixed = StateGraph(Wait).add_node("asks", asker.add_edge(START, "ask").compile())
mixed.add_node("falls", faller.add_edge(START, "fall").compile())
mixed.add_node("finishes", lambda state: {"got": "early"})
mixed.add_conditional_edges(START, lambda state: state["given"], ["asks", "falls", "finishes"])

NAMES = [
    *("support", "research", "waits", "deed", "counter", "budgeted", "teller", "stepper"),
    *("account", "parrot", "clumsy", "fan", "item", "job", "rationed", "diary", "mixed"),
]
