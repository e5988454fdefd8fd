"""A refund that waits for approval, and that can be killed at any point.

    perdure run examples/refund.py:graph --thread t1 --input '{"order": "A-1042"}'
    perdure run examples/refund.py:graph --thread t1 --resume true    # kill -9 it during `notify`
    perdure run examples/refund.py:graph --thread t1                  # goes on, and pays no more

Each node that finishes its work adds a line to the file that REFUND_LEDGER names.
"""

import os
import time
from typing import Literal, TypedDict

from perdure.durable import effect
from perdure.graph import START, StateGraph
from perdure.types import interrupt

LEDGER = os.environ.get("REFUND_LEDGER", "refund-ledger.txt")
MAIL_SECONDS = float(os.environ.get("REFUND_MAIL_SECONDS", "5"))
PRICES = {"A-1042": 49.0, "B-7": 12.5}


class Refund(TypedDict, total=False):
    order: str
    amount: float
    approved: bool
    paid: bool
    notified: bool


@effect
def record(line: str) -> None:
    with open(LEDGER, "a", encoding="utf-8") as ledger:
        print(line, file=ledger)


def look_up(state: Refund) -> Refund:
    if state.get("order") not in PRICES:
        raise LookupError(f"Give one of these as `order`: {', '.join(PRICES)}.")
    record(f"look_up {state['order']}")
    return {"amount": PRICES[state["order"]]}


def approve(state: Refund) -> Refund:
    question = f"Refund ${state['amount']:.2f} for order {state['order']}?"
    return {"approved": interrupt(question, response_schema=bool)}


def after_approval(state: Refund) -> Literal["pay", "notify"]:
    return "pay" if state["approved"] else "notify"


def pay(state: Refund) -> Refund:
    record(f"pay {state['order']} {state['amount']:.2f}")
    return {"paid": True}


def notify(state: Refund) -> Refund:
    print(f"Mailing the customer takes {MAIL_SECONDS:g}s. Try: kill -9 {os.getpid()}", flush=True)
    time.sleep(MAIL_SECONDS)
    record(f"notify {state['order']}")
    return {"notified": True}


builder = StateGraph(Refund)
for node in (look_up, approve, pay, notify):
    builder.add_node(node)
builder.add_edge(START, "look_up")
builder.add_edge("look_up", "approve")
builder.add_conditional_edges("approve", after_approval)
builder.add_edge("pay", "notify")
graph = builder.compile(name="refund")
