"""Items through three slow nodes, eagerly and in supersteps. Run: python -m benchmarks.pipeline"""

import argparse
import asyncio
import operator
import random
import sys
import tempfile
import time
from typing import Annotated, TypedDict

from benchmarks.processes import load
from perdure.checkpoint import connect
from perdure.graph import START, StateGraph
from perdure.types import Command, Send

STAGES, WITHIN = ("fetch", "extract", "check"), 1.1


class Batch(TypedDict):
    done: Annotated[list, operator.add]


def pipeline(delays):
    def stage(n):
        async def node(item):
            await asyncio.sleep(delays[item][n])
            if n + 1 < len(STAGES):
                return Command(goto=Send(STAGES[n + 1], item))
            return {"done": [item]}

        return node

    builder = StateGraph(Batch)
    for n, name in enumerate(STAGES):
        builder.add_node(name, stage(n), destinations=STAGES[n + 1 : n + 2])
    items = [Send(STAGES[0], item) for item in range(len(delays))]
    return builder.add_conditional_edges(START, lambda _: items, STAGES[:1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--median", type=float, default=0.5, help="seconds of a node")
    settings, rng = parser.parse_args(), random.Random(0)
    delays = [
        [settings.median * rng.lognormvariate(0, 0.8) for _ in STAGES]
        for _ in range(settings.items)
    ]
    critical, ratios = max(map(sum, delays)), {}
    with tempfile.TemporaryDirectory() as folder, connect(f"{folder}/db") as saver:
        for eager in (False, True):
            graph, began = pipeline(delays).compile(saver, eager=eager), time.perf_counter()
            done = asyncio.run(graph.ainvoke({}, {"thread_id": str(eager)}))["done"]
            ratios[eager] = (took := time.perf_counter() - began) / critical
            if done != [*range(settings.items)]:
                raise RuntimeError("The outputs are wrong.")
            print(f"{eager=}: {took:.2f} s, {ratios[eager]:.3f} of the critical path")
    print(load())
    return ratios[True] > WITHIN


if __name__ == "__main__":
    sys.exit(main())
