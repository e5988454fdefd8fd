"""Graphs that wait. Tests name them as tests.cli.durable_samples:NAME."""

from datetime import datetime

from langchain_core.messages import AIMessage

from perdure.durable import Budget, effect, sleep, spawn, wait_for
from perdure.testing import ScriptedModel
from perdure.types import interrupt
from tests.cli.samples import NASTY, State, graph_of
from tests.support.graphs import chain, say


def nap(state):
    sleep(state.get("value", 3600))
    return {"log": ["woke"]}


def listen(state):
    return {"log": [wait_for(state.get("value", "paid"))]}


def approve(state):
    return {"log": [interrupt("Refund?", allowed=["carol"], expires_in=3600, default="no")]}


def ask(state):
    return {"log": [interrupt("Why?")]}


@effect(on_unknown="ask")
def wire(amount):
    with open("wires", "a+") as file:
        if file.tell() == 0:
            file.write("sent\n")
            raise TimeoutError("the bank did not reply")
        file.write("sent\n")
    return "receipt"


def pay(state):
    return {"log": [wire(40)]}


def think(state):
    ScriptedModel([AIMessage("hi")], model_name="tiny").invoke("hello")


def fail(state):
    raise ValueError(f"bad\n2026-01-01 00:00:00,000 INFO forged {NASTY}")


def use_key(state, config, runtime):
    wait_for("go")
    return {"log": [runtime.context["api_key"], config["configurable"]["token"]]}


def context_for(thread):
    return {"api_key": f"key of {thread.thread_id}"}


def config_for(thread):
    return {"token": "fresh"}


def halve(state):
    return {"log": [1 / state["value"]]}


def fan_out(state):
    outputs = spawn(child, [{"value": n} for n in state["value"]], on_error="collect")
    return {"log": [one["log"][0] if isinstance(one, dict) else one.type for one in outputs]}


child = graph_of(halve).compile(name="child")
parent = graph_of(fan_out).compile(name="parent")
napping = graph_of(nap)
listening = graph_of(listen).compile(name="listening")
approving = graph_of(approve, ask, nap).compile(name="approving", version="3")
paying = graph_of(pay)
thinking = graph_of(think, ask)
failing = graph_of(listen, fail)
keyed = graph_of(use_key)
mixed = graph_of(nap, listen, ask, side_by_side=True)
for_ever = chain(State, nap=lambda _: sleep(datetime(9999, 12, 31)) and None)
lookalike = chain(State, ask=lambda _: interrupt({"kind": "unknown_outcome"}))
looping = chain(State, step=say(1)).add_edge("step", "step").compile(budget=Budget(steps=2))
