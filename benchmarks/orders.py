"""The graph of the soak: check out, pay, ship parcels side by side, and wait for their scans.

Each node edits whatever it is handed, and then fails or pauses, so that it runs again. An edit
that reached a stored value would show as a second fee or a second mark.
"""

import asyncio
import operator
import time
import uuid
from typing import Annotated, TypedDict

from benchmarks.payments import Declined, call
from perdure.durable import effect, effect_key, sleep, wait_for
from perdure.func import task
from perdure.graph import START, StateGraph
from perdure.types import RetryPolicy, Send

FEE, TAX, PARCELS = 7, 20, 3


class Order(TypedDict, total=False):
    order: str
    port: int  # the provider's
    keyed: bool
    basket: dict
    charge: dict
    parcels: Annotated[list, operator.add]
    scans: list
    receipt: str


class Parcel(TypedDict, total=False):
    box: dict
    parcels: Annotated[list, operator.add]


@task
def quote(cents):
    return {"cents": cents}


@effect(failures=[Declined])
def charge_card(port, request, keyed):
    headers = {"Idempotency-Key": effect_key() if keyed else str(uuid.uuid4())}
    return call(port, "/charges", request, headers)


@effect(on_unknown="ask", failures=[Declined])
async def book_parcel(port, parcel, troubles):
    """The carrier has no keys, and books as often as it is asked."""
    request = {"parcel": parcel, "troubles": troubles, "sent": time.time()}
    return await asyncio.to_thread(call, port, "/parcels", request)


def checkout(state):
    basket = wait_for("checkout")
    basket["cents"] += FEE
    sleep(0.05)
    return {"basket": basket}


def pay(state):
    price = quote(state["basket"]["cents"]).result()
    price["cents"] += TAX

    def charge_to(card):
        troubles = state["basket"]["troubles"][card]
        request = {"order": state["order"], "card": card, "troubles": troubles, **price}
        return charge_card(state["port"], request, state["keyed"])

    try:
        charge = charge_to("gift card")  # declined at first, and good from then on
    except Declined:
        charge = charge_to("card")
    charge["marks"] = [*charge.get("marks", ()), "paid"]
    sleep(0.2)
    return {"charge": charge}


def to_parcels(state):
    boxes = [
        {"port": state["port"], "parcel": f"{state['order']}/{n}", "troubles": troubles}
        for n, troubles in enumerate(state["basket"]["troubles"]["parcels"])
    ]
    return [Send("ship", {"box": {**box, "marks": []}}) for box in boxes]


def pack(state):
    state["box"]["marks"].append("packed")
    return {"box": state["box"]}


async def book(state):
    box = state["box"]
    booking = await book_parcel(box["port"], box["parcel"], box["troubles"])
    booking["marks"] = [*booking.get("marks", ()), *box["marks"]]
    sleep(0.05)
    return {"parcels": [booking]}


async def deliver(state):
    state["charge"]["marks"].append("delivered")
    scans = [wait_for("scan"), wait_for("scan")]
    scans[0].append("seen")
    sleep(0.05)  # no run gets from the scans to the end, so a cancel before them must hold
    return {"scans": scans, "charge": state["charge"]}


def receipt(state):
    return {"receipt": f"{state['order']} {state['charge']['cents']} {state['charge']['id']}"}


ship = StateGraph(Parcel).add_sequence([pack, book]).add_edge(START, "pack").compile()
builder = StateGraph(Order).add_node(checkout).add_node("ship", ship)
builder.add_node(
    pay, retry_policy=RetryPolicy(0.01, max_attempts=2, jitter=False, retry_on=OSError)
)
builder.add_sequence([deliver, receipt]).add_conditional_edges("pay", to_parcels)
builder.add_edge(START, "checkout").add_edge("checkout", "pay").add_edge("ship", "deliver")
graph = builder.compile(name="orders")
