"""The graphs that Studio is tested on. A server and the tests' own scripts both run them."""

import operator
import os
import time
from typing import Annotated, Literal, TypedDict

from langchain_core.tools import tool
from pydantic import BaseModel, Field, field_validator

from perdure import agents
from perdure.durable import Budget, effect, sleep, wait_for
from perdure.graph import END, START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode, tools_condition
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
    while os.path.exists(sent["hold"]):
        time.sleep(0.01)
    return {"signed": [signature.model_dump()]}


def register(state: Deed):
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

NAMES = ["support", "research", "waits", "deed", "counter", "budgeted", "teller"]
