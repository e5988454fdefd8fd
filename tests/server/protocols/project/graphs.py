"""What the tests of all protocols are served."""

import os
import time
from pathlib import Path
from typing import TypedDict

from perdure.agents import Agent, tool
from perdure.config import get_stream_writer
from perdure.durable import effect, sleep
from perdure.func import entrypoint
from perdure.graph import START, StateGraph
from perdure.testing import ScriptedModel
from perdure.types import interrupt


class Order(TypedDict, total=False):
    ledger: str  # a file, which gets a line for each payment
    gate: str  # a file, which the run waits for once it has paid
    first_gate: str  # the same, before its first step ends
    asks: list[str]
    approver: str
    nap: float
    fail: bool


class Receipt(TypedDict):
    answers: list[bool]
    paid: bool


class Refund(Order, Receipt):
    pass


def approve(state):
    if "first_gate" in state:
        wait_at(state["first_gate"])
    allowed = state.get("approver")
    asked = state.get("asks", [])
    return {"answers": [interrupt(one, response_schema=bool, allowed=allowed) for one in asked]}


@effect
def transfer(ledger):
    with open(ledger, "a") as file:
        file.write("paid\n")


def wait_at(gate):
    Path(gate + ".reached").touch()
    while not os.path.exists(gate):
        time.sleep(0.02)


def pay(state):
    if (paid := all(state["answers"])) and "ledger" in state:
        transfer(state["ledger"])
    get_stream_writer()("Paying")
    if "gate" in state:
        wait_at(state["gate"])
    if "nap" in state:
        sleep(state["nap"])
    if state.get("fail"):
        raise ValueError("The password is hunter2.")
    return {"paid": paid}


steps = StateGraph(Refund, input_schema=Order, output_schema=Receipt).add_sequence([approve, pay])
refund = steps.add_edge(START, "approve").compile()
careful = steps.compile(interrupt_before=["pay"])
nested = StateGraph(Refund).add_node("inner", refund).add_edge(START, "inner").compile()


@entrypoint()
def shout(text: str) -> str:
    return text.upper()


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


@tool(destructive=True)
def close(account: str) -> str:
    """Close an account."""
    return f"closed {account}"


def hold(gate: str) -> str:
    """Wait for a file."""
    wait_at(gate)
    return "released"


def reply(messages):
    word, _, rest = messages[-1].text.partition(" ")
    if messages[-1].type == "tool":
        return f"The tool says: {messages[-1].text}"
    if field := {"weather": "city", "close": "account", "hold": "gate"}.get(word):
        return {"name": word, "args": {field: rest}}
    return f"You said {messages[-1].text} in turn {sum(m.type == 'human' for m in messages)}"


chat = Agent(
    model=ScriptedModel([reply] * 1000),
    tools=[weather, close, hold],
    name="chat",
    description="Helps.",
)
