"""A support agent: an ordinary model-and-tools loop, whose model is a script."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from perdure.cli.demo import ledger
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode, tools_condition
from perdure.types import interrupt

ORDERS = {"A-1042": {"item": "kettle", "paid": 49.0}}


def record(name: str, **arguments: Any) -> None:
    ledger.append(Path.cwd(), {"tool": name, "arguments": arguments, "pid": os.getpid()})


@tool
def look_up_order(order: str) -> str:
    """Find what an order held and what was paid."""
    record("look_up_order", order=order)
    return json.dumps(ORDERS[order])


@tool
def refund(order: str, amount: float) -> str:
    """Pay an amount back, if a person approves."""
    if interrupt(f"Refund ${amount:.2f} for order {order}?") is not True:
        return "declined"
    record("refund", order=order, amount=amount)
    return "refunded"


def model(state: MessagesState) -> dict[str, Any]:
    last = state["messages"][-1]
    if last.type == "human":
        return _call("look_up_order", order="A-1042")
    if last.name == "look_up_order":
        _wait_to_be_killed()
        return _call("refund", order="A-1042", amount=json.loads(last.text)["paid"])
    if last.text == "refunded":
        return {"messages": [AIMessage("Sorry about the kettle. Your refund is on its way.")]}
    return {"messages": [AIMessage("Sorry, the refund was not approved.")]}


def _call(name: str, **args: Any) -> dict[str, Any]:
    return {"messages": [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}])]}


def _wait_to_be_killed() -> None:
    if os.environ.get(ledger.HOLD):
        print(ledger.THINKING, file=sys.stderr, flush=True)
        sys.stdin.read()  # returns only if the demo itself has died
        os._exit(1)


agent = StateGraph(MessagesState)
agent.add_node("model", model)
agent.add_node("tools", ToolNode([look_up_order, refund]))
agent.add_edge(START, "model")
agent.add_conditional_edges("model", tools_condition)
agent.add_edge("tools", "model")
