"""Graphs for the command line to run. Tests find a copy of this file as app.py."""

import asyncio
import atexit
import operator
import os
import sqlite3
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from perdure.checkpoint.memory import InMemorySaver
from perdure.func import entrypoint, task
from perdure.graph import START, StateGraph
from perdure.types import interrupt

NASTY = "[bold]x[/nope] :smile: \x1b]0;title\x07\x1b[2J\x9b\u202e"


class State(TypedDict, total=False):
    value: Any
    log: Annotated[list, operator.add]


class Output(TypedDict):
    log: list


@dataclass
class Order:
    id: str


def graph_of(*nodes, side_by_side=False, **options):
    builder, previous = StateGraph(State, **options), START
    for node in nodes:
        name = getattr(node, "__name__", "inner")
        builder.add_node(name, node).add_edge(previous, name)
        previous = START if side_by_side else name
    return builder


def greet(state):
    return {"log": ["hello"]}


def ask(state):
    return {"log": [interrupt("First?")]}


def ask_too(state):
    return {"log": [interrupt("Second?", response_schema=str)]}


async def ask_async(state):
    await asyncio.sleep(0)
    return {"log": [interrupt("Async?")]}


def fail(state):
    if not os.path.exists("fixed"):
        raise ValueError(f"not yet {NASTY}")


def odd(state):
    print("from print")
    os.write(1, b"from the descriptor\n")
    subprocess.run([sys.executable, "-c", "print('from a child')"], check=True)
    atexit.register(print, "from an exit handler")
    return {"value": [float("nan"), b"\xff", {2, 1}, {(1, 2): "\ud800"}, Order("A"), NASTY]}


def nasty(state):
    interrupt({NASTY: NASTY})


nasty.__name__ = "[red]\x1b[2J"


def held():
    print("held", flush=True)
    while not os.path.exists("released"):
        yield


def slow(state):
    for _ in held():
        time.sleep(0.01)
    return {"log": ["slow"]}


async def slow_async(state):
    for _ in held():
        await asyncio.sleep(0.01)
    return {"log": ["slow"]}


async def greet_async(state):
    return {"log": ["hello"]}


connection = sqlite3.connect(":memory:")


def query(state):
    return {"value": connection.execute("SELECT 7").fetchone()[0]}


def read_context(state, runtime):
    return {"value": runtime.context.id}


@task
def double(number):
    return number * 2


@entrypoint()
def flow(number):
    return [double(number).result(), interrupt("Go on?")]


builder = graph_of(greet)
own_saver = builder.compile(InMemorySaver())
filtered = graph_of(greet, output_schema=Output)
asking = graph_of(greet, ask)
two_questions = graph_of(ask, ask_too, greet, side_by_side=True)
nested_async = graph_of(greet, graph_of(ask_async).compile())
stopping = graph_of(greet, query).compile(interrupt_before=["query"])
failing = graph_of(greet, fail)
exiting = graph_of(lambda state: sys.exit(0))
noisy = graph_of(odd)
hostile = graph_of(greet, nasty)
with_context = graph_of(read_context, context_schema=Order)
slow_alone = graph_of(greet, slow)
slow_parallel = graph_of(greet, slow, side_by_side=True)
slow_on_loop = graph_of(greet, slow_async)
slow_off_loop = graph_of(greet_async, slow)
unfinished = StateGraph(State)


def make_asking():
    return asking
