"""Graphs for real workers. As a script, a plain `invoke`: URL GRAPH THREAD FOLDER.

Nodes leave marks in the folder that their state names, and wait there for the test's.
"""

import asyncio
import operator
import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, TypedDict

from perdure.checkpoint import connect
from perdure.durable import Budget, effect, wait_for
from perdure.graph import START, StateGraph


class State(TypedDict, total=False):
    folder: str
    log: Annotated[list, operator.add]


def mark(state, name):
    """Returns how often that has happened."""
    with open(Path(state["folder"]) / name, "a") as file:
        file.write(".")
        return file.tell()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def first(state):
    mark(state, "first")
    return {"log": ["first"]}


def last(state):
    mark(state, "last")
    return {"log": ["last"]}


def listen(state):
    return {"log": [wait_for("go")]}


def hold(state):
    mark(state, "hold")
    while not (Path(state["folder"]) / "release").exists():
        time.sleep(0.01)
    return {"log": ["hold"]}


async def hold_loop(state):
    hold(state)


async def hold_async(state):
    mark(state, "hold")
    await asyncio.Event().wait()


@effect(on_unknown="ask")
def wire(folder):
    mark({"folder": folder}, "wire")
    die()


def pay(state):
    return {"log": [wire(state["folder"])]}


def count(state):
    if mark(state, "count") == 3:
        die()
    return {"log": [1]}


def deadly(state):
    mark(state, "deadly")
    time.sleep(0.1)
    die()


def bystander(state):
    time.sleep(0.5)
    return {"log": ["spared"]}


def leave(state):
    sys.exit(3)


async def leave_async(state):
    sys.exit(3)


def line(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)


holding = line(first, hold, last)
woken = line(listen, hold, last)
woken_async = line(listen, hold_async)
blocking_loop = line(listen, hold_loop)
paying = line(pay)
counting = line(count).add_edge("count", "count")
killing = line(listen, deadly)
standing_by = line(listen, bystander)
leaving = line(listen, leave)
leaving_async = line(listen, leave_async)

if __name__ == "__main__":
    url, name, thread_id, folder = sys.argv[1:]
    budget = Budget(steps=5) if name == "counting" else None
    graph = globals()[name].compile(connect(url))
    graph.invoke({"folder": folder}, {"thread_id": thread_id}, budget=budget)
