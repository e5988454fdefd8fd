"""Costs that must not grow faster than the job, each as a ratio within one run.

python -m benchmarks.costs                # all; exits with 1 if one is past its bound
python -m benchmarks.costs filtered-list
"""

import argparse
import asyncio
import gc
import operator
import sqlite3
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple, TypedDict

from benchmarks.workloads import check, thread
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import wait_for
from perdure.graph import END, START, MessagesState, StateGraph
from perdure.types import Send


class State(TypedDict, total=False):
    out: Any
    log: Annotated[list, operator.add]


class Jobs(TypedDict):
    jobs: Annotated[dict, lambda old, new: {**old, **new}]


def one_node(node: Callable[..., Any], schema: type = State) -> StateGraph:
    return StateGraph(schema).add_node("node", node).add_edge(START, "node")


def cpu_seconds(call: Callable[[], object]) -> float:
    gc.disable()  # one collection would outweigh the shorter of two timings
    try:
        began = time.process_time()
        call()
        return time.process_time() - began
    finally:
        gc.enable()


def exit_fan_out() -> float:
    """2,500 subgraph calls that store only their end, over the same storing each step."""
    builder = StateGraph(State).add_node("sub", one_node(lambda _: None).compile())
    builder.add_conditional_edges(START, lambda _: [Send("sub", {}) for _ in range(2500)])
    graph = builder.compile(InMemorySaver())
    each = cpu_seconds(lambda: graph.invoke({}, thread("sync"), durability="sync"))
    return cpu_seconds(lambda: graph.invoke({}, thread("exit"), durability="exit")) / each


def router_after_send() -> float:
    """800 Sends with a router after each, over the same without."""

    def cost(routed: bool) -> float:
        builder = StateGraph(Jobs).add_node("work", lambda n: {"jobs": {n: {"done": True}}})
        builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in state["jobs"]])
        if routed:
            builder.add_conditional_edges("work", lambda _: END)
        graph, given = builder.compile(), {"jobs": {n: {"done": False} for n in range(800)}}
        want = {"jobs": {n: {"done": True} for n in range(800)}}
        return cpu_seconds(lambda: check(graph.invoke(given), want))

    return cost(routed=True) / cost(routed=False)


def filtered_list() -> float:
    """`saver.list` with a filter, over `get_state_history` with the same one."""
    saver, config, wanted = InMemorySaver(), thread("chat"), {"step": 4}
    graph = one_node(lambda _: {"messages": ["Yes"]}, MessagesState).compile(saver)
    for _ in range(120):
        graph.invoke({"messages": ["And?"]}, config)

    def cost(listing: Callable[..., Any]) -> float:
        return cpu_seconds(lambda: check(len(list(listing(config, filter=wanted))), 1))

    return cost(saver.list) / cost(graph.get_state_history)


def event_loop_stall() -> float:
    """The event loop's longest standstill, over the time that `wait_for` waits for the file."""
    held = 1.0

    async def contended(_: State) -> State:
        other.execute("BEGIN IMMEDIATE")
        release.start()
        return {"out": wait_for("go")}

    async def longest_stall() -> float:
        run, longest = asyncio.create_task(graph.ainvoke({}, thread("t"))), 0.0
        while not run.done():
            began = time.monotonic()
            await asyncio.sleep(0.01)
            longest = max(longest, time.monotonic() - began)
        check((await run)["out"], 1)
        return longest

    with TemporaryDirectory() as folder, connect(path := Path(folder, "bench.db")) as saver:
        graph = one_node(contended).compile(saver)
        graph.signal(thread("t"), "go", 1)
        with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
            release = threading.Timer(held, other.execute, ["COMMIT"])
            stall = asyncio.run(longest_stall())
            release.join()
    return stall / held


class Case(NamedTuple):
    ratio: Callable[[], float]
    bound: float


CASES = {
    "exit-fan-out": Case(exit_fan_out, 2),
    "router-after-send": Case(router_after_send, 15),
    "filtered-list": Case(filtered_list, 4),
    "event-loop-stall": Case(event_loop_stall, 0.7),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    names, past = parser.parse_args().cases, []
    if unknown := set(names) - CASES.keys():
        parser.error(f"no case {unknown.pop()!r}; choose from {list(CASES)}")
    print("| Case | Ratio | Bound | Of what |\n|---|---|---|---|")
    for name in names:
        measure, bound = CASES[name]
        ratio = measure()
        past += [name] if ratio >= bound else []
        print(f"| {name} | {ratio:.2f} | {bound} | {measure.__doc__} |", flush=True)
    print("Past their bounds: " + ", ".join(past) if past else "All bounds hold.")
    return bool(past)


if __name__ == "__main__":
    sys.exit(main())
