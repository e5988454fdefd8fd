"""Runs per second, time to the first event, and many open streams, against a real server.

python -m benchmarks.server [--streams 500] [--db sqlite|postgres]
"""

import argparse
import asyncio
import json
import operator
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, TypedDict

from benchmarks.processes import database, usage
from perdure.config import get_stream_writer
from perdure.graph import START, StateGraph

RUNS, CLIENTS = 320, 16


class State(TypedDict, total=False):
    tokens: int
    pause: float
    done: Annotated[list, operator.add]


async def talk(state):
    for n in range(state.get("tokens", 0)):
        get_stream_writer()({"n": n, "text": "word " * 20})
        await asyncio.sleep(state.get("pause", 0))
    return {"done": [True]}


graph = StateGraph(State).add_node(talk).add_edge(START, "talk").compile()


async def post(port, path, body):
    """The lines of the response. A bare socket, so that the client costs next to nothing."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps({"assistant_id": "graph", "on_completion": "keep", **body})
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    writer.write(f"POST {path} HTTP/1.0\r\n{head}\r\n\r\n{content}".encode())
    try:
        assert b" 200 " in await reader.readline()
        async for line in reader:
            yield line
    finally:
        writer.close()


async def runs_per_second(port):
    async def client():
        for _ in range(RUNS // CLIENTS):
            lines = [line async for line in post(port, "/runs/wait", {"input": {}})]
            assert b'{"done":[true]}' in b"".join(lines)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return RUNS / (time.perf_counter() - began)


async def first_events(port):
    """Milliseconds until `metadata`, and until the graph's own first event."""
    began, seen = time.perf_counter(), []
    async for line in post(port, "/runs/stream", {"input": {"tokens": 1}, "stream_mode": "custom"}):
        if line.startswith(b"event:"):
            seen.append(1000 * (time.perf_counter() - began))
    return seen[:2]


async def hold_streams(port, pid, streams, tokens):
    flowing, memory = set(), []

    async def whole(number):
        body = {"input": {"tokens": tokens, "pause": 1.0}, "stream_mode": "custom"}
        numbers, last = [], b""
        async for line in post(port, "/runs/stream", body):
            if line.startswith(b'data: {"n"'):
                numbers.append(json.loads(line[6:])["n"])
                flowing.add(number)
            last = line if line.startswith(b"event:") else last
        flowing.discard(number)
        return numbers == list(range(tokens)) and last == b"event: end\n"

    outcomes = asyncio.gather(*map(whole, range(streams)))
    while not outcomes.done():
        await asyncio.sleep(0.5)
        if len(flowing) == streams:
            memory.append(usage(pid).megabytes)
    print(f"streams whole and in order: {sum(await outcomes)} of {streams}, {tokens} events each")
    assert memory, "The streams were never all open at once."
    quarters = [memory[(len(memory) - 1) * n // 4] for n in range(5)]
    print(f"MB by quarter of the {len(memory) / 2:.0f} s that all were open:", end=" ")
    print(", ".join(f"{size:.0f}" for size in quarters))


async def measure(port, pid, streams):
    await first_events(port)
    timed = [await first_events(port) for _ in range(50)]
    accepted, first = (statistics.median(column) for column in zip(*timed, strict=True))
    print(f"median ms to metadata: {accepted:.1f}, to the graph's first event: {first:.1f}")
    before = usage(pid).seconds
    rate = await runs_per_second(port)
    cost = 1000 * (usage(pid).seconds - before) / RUNS
    print(f"runs a second from {CLIENTS} clients: {rate:.0f}, at {cost:.1f} ms of server CPU each")
    await hold_streams(port, pid, streams, tokens=80)


def main():
    from tests.server.servers import Server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--db", choices=["sqlite", "postgres"], default="sqlite")
    options = parser.parse_args()
    flags = ("benchmarks.server:graph", "--concurrency", options.streams)
    with (
        tempfile.TemporaryDirectory() as folder,
        database(options.db, folder) as (url, _),
        Server(url, *flags, cwd=Path(__file__).parent.parent) as server,
    ):
        asyncio.run(measure(server.port, server.process.pid, options.streams))
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
