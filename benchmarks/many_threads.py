"""What opening a thread and listing a page cost, as the number of stored threads grows.

    python benchmarks/many_threads.py postgresql://localhost/scratch
    python benchmarks/many_threads.py /tmp/scratch.db --sizes 1000 100000

Every thread is written by a real run, and stays in the database: use one that you can drop.
"""

import argparse
import asyncio
import operator
import random
from itertools import islice
from statistics import median
from time import perf_counter, time
from typing import Annotated, TypedDict

from perdure.checkpoint import connect
from perdure.graph import START, StateGraph

PAGE = 50
AT_ONCE = 200
SAMPLES = 300


class State(TypedDict):
    log: Annotated[list[str], operator.add]


async def reply(state):
    return {"log": ["reply"]}


def config(number):
    return {"configurable": {"thread_id": f"thread-{number}"}}


async def fill(graph, numbers):
    async def lane():
        for number in numbers:
            await graph.ainvoke({"log": ["hello"]}, config(number))

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))


def milliseconds(operation, size):
    times = []
    for number in random.Random(size).choices(range(PAGE, size), k=SAMPLES):
        start = perf_counter()
        operation(number)
        times.append(perf_counter() - start)
    return 1000 * median(times)


def measure(builder, url, size):
    """Through a new saver, which remembers nothing."""
    with connect(url) as saver:
        graph, log = builder.compile(saver), saver._log
        places = [(info.updated_at, info.thread_id) for info in log.threads()]
        assert len(places) == size, "The database must start empty."

        def open_one(number):
            assert graph.get_state(config(number)).values == {"log": ["hello", "reply"]}

        def page(after):
            assert len(list(islice(log.threads(after=after), PAGE))) == PAGE

        return {
            "open a thread": milliseconds(open_one, size),
            "first page": milliseconds(lambda _: page(None), size),
            "any page": milliseconds(lambda number: page(places[-1 - number]), size),
            "paused threads": milliseconds(lambda _: list(log.threads("paused")), size),
            "due threads": milliseconds(lambda _: log.due("bench", time(), PAGE), size),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 100_000])
    args = parser.parse_args()
    builder, stored = StateGraph(State).add_node(reply).add_edge(START, "reply"), 0
    for size in sorted(args.sizes):
        with connect(args.url) as saver:
            asyncio.run(fill(builder.compile(saver, name="bench"), iter(range(stored, size))))
        stored, figures = size, measure(builder, args.url, size)
        shown = ", ".join(f"{name} {ms:.2f} ms" for name, ms in figures.items())
        print(f"{size:>7} threads: {shown}", flush=True)


if __name__ == "__main__":
    main()
