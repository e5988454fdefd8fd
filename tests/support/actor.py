"""A process that tests start, race and kill: `python -m tests.support.actor URL JOURNAL`.

It takes one JSON order a line on stdin, and reports one JSON event a line on stdout. Every piece
of work adds a line to the journal file. An order's `gates` name the places at which the process
reports {"at": place} and then stands still until it reads a line.
"""

import asyncio
import json
import operator
import os
import sys
import threading
from typing import Annotated, TypedDict

from perdure.checkpoint import connect
from perdure.func import task
from perdure.graph import START, StateGraph
from perdure.types import Command, Send, interrupt

gates = set()
talking = threading.Lock()


class State(TypedDict):
    log: Annotated[list, operator.add]


def report(**event):
    os.write(1, json.dumps(event).encode() + b"\n")


def reach(place):
    if place in gates:
        with talking:
            report(at=place)
            if not sys.stdin.readline():
                os._exit(1)


def work(name):
    reach(name)
    with open(sys.argv[2], "a") as journal:
        journal.write(f"{name}\n")
    return name


def node(name):
    return lambda _: {"log": [work(name)]}


def in_a_row(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0][0])


def pipeline():
    """One each of a plain node, child tasks, a subgraph and Sends."""
    child = task(work)

    def parent(_):
        return {"log": [child("child1").result(), child("child2").result(), work("parent")]}

    inner = in_a_row(("inner1", node("inner1")), ("inner2", node("inner2"))).compile()
    builder = in_a_row(("first", node("first")), ("parent", parent), ("inner", inner))
    builder.add_node("sent", lambda name: {"log": [work(name)]}).add_node("last", node("last"))
    builder.add_conditional_edges("inner", lambda _: [Send("sent", f"sent{n}") for n in (1, 2, 3)])
    return builder.add_edge("sent", "last")


def approval():
    def refund(_):
        return {"log": [work(f"refund:{interrupt('Refund?')}")]}

    return in_a_row(("lookup", node("lookup")), ("refund", refund))


def chat():
    def reply(state):
        reach("reply")
        return {"log": [work(f"re:{state['log'][-1]}")]}

    return in_a_row(("reply", reply))


def forking():
    """Its node forks a child, which lives until the test writes to the lifeline or closes it."""

    def fork(_):
        if "fork" in gates:
            if (child := os.fork()) == 0:
                os.read(int(os.environ["LIFELINE"]), 1)
                report(child="alive")
                os._exit(0)
            if "reap" in gates:
                os.waitpid(child, 0)
        return {"log": [work("fork")]}

    return in_a_row(("fork", fork), ("last", node("last")))


GRAPHS = {build.__name__: build for build in (pipeline, approval, chat, forking)}


def obey(saver, graph, thread="t", input=None, resume=None, durability="sync", is_async=False):
    compiled = GRAPHS[graph]().compile(saver)
    given = input if resume is None else Command(resume=resume)
    # One task at a time, so that a gate says which of a step's tasks have finished.
    config = {"configurable": {"thread_id": thread}, "max_concurrency": 1}
    reach("start")
    if is_async:
        return asyncio.run(compiled.ainvoke(given, config, durability=durability))
    return compiled.invoke(given, config, durability=durability)


def main():
    saver = None
    while line := sys.stdin.readline():
        order = json.loads(line)
        gates.clear()
        gates.update(order.pop("gates", ()))
        try:
            reach("connect")
            if url := order.pop("url", None if saver else sys.argv[1]):
                saver = connect(url)
            output = obey(saver, **order)
        except Exception as error:
            report(error=type(error).__name__, message=str(error))
        else:
            report(log=output["log"], asks=[one.id for one in output.get("__interrupt__", ())])


if __name__ == "__main__":
    main()
