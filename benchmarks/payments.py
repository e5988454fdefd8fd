"""A plain payment: wait for checkout, charge, let the charge settle, and write a receipt."""

import json
import os
import uuid
from contextlib import closing
from http.client import HTTPConnection
from typing import TypedDict

from perdure.durable import effect, effect_key, sleep, wait_for
from perdure.graph import START, StateGraph


class Payment(TypedDict, total=False):
    order: str
    port: int  # the provider's
    keyed: bool
    cents: int
    charge: str
    receipt: str


class ProviderError(OSError):
    """The provider replied with an error, and may have acted."""


class Declined(ProviderError):
    """It has not acted."""


def call(port, path, data=None, headers=None):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        method, body = ("GET", None) if data is None else ("POST", json.dumps(data))
        connection.request(method, path, body, {"Pid": os.getpid(), **(headers or {})})
        response = connection.getresponse()
        if response.status != 200:
            error = Declined if response.status == 402 else ProviderError
            raise error(f"The provider replied {response.status} to {data}.")
        return json.load(response)


@effect
def charge_card(port, order, cents, keyed):
    key = effect_key() if keyed else str(uuid.uuid4())
    return call(port, "/charges", {"order": order, "cents": cents}, {"Idempotency-Key": key})["id"]


def checkout(state):
    return {"cents": wait_for("checkout")}


def pay(state):
    charge = charge_card(state["port"], state["order"], state["cents"], state["keyed"])
    sleep(0.2)  # so the node always runs again after it has charged
    return {"charge": charge}


def receipt(state):
    return {"receipt": f"{state['order']} {state['cents']} {state['charge']}"}


builder = StateGraph(Payment).add_sequence([checkout, pay, receipt]).add_edge(START, "checkout")
graph = builder.compile(name="payments")
