"""The server's cost for a one-node run, beside the floor and, if given, LangGraph's dev server.

    python -m benchmarks.serve_compare [--peer PATH_TO_THE_LANGGRAPH_COMMAND] [--rounds 3]

The floor is a FastAPI route that commits two INSERTs to SQLite: one to accept the run and one for
its result. Exits 1 if a run costs more CPU than TARGET times the floor. Linux only.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ENVIRONMENT, usage

TARGET = 5
CLIENTS = 16
OFFLINE = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true"}
PROJECT = '{"dependencies": ["."], "graphs": {"graph": "./app.py:graph"}}'

GRAPH = """
from typing import TypedDict
from {}.graph import START, StateGraph

class State(TypedDict):
    n: int

async def add(state):
    return dict(n=state["n"] + 1)

graph = StateGraph(State).add_node(add).add_edge(START, "add").compile()
"""

FLOOR = """
import json, sqlite3
from fastapi import FastAPI

db = sqlite3.connect("floor.db", isolation_level=None, check_same_thread=False)
db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE log(body)")
app = FastAPI()

@app.post("/runs/wait")
async def wait(body: dict):
    result = {"n": body["input"]["n"] + 1}
    for row in (body, result):
        db.execute("INSERT INTO log VALUES (?)", [json.dumps(row)])
    return result
"""


async def run(port, n):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps({"assistant_id": "graph", "input": {"n": n}, "on_completion": "keep"})
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /runs/wait HTTP/1.1\r\nConnection: close\r\n{head}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    assert f'"n":{n + 1}'.encode() in reply.replace(b" ", b""), reply


def cpu(pid):
    """Seconds, with those of its child processes."""
    children = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    return usage(pid).seconds + sum(map(cpu, " ".join(children).split()))


async def measure(port, pid, seconds=3):
    """Runs a second, CPU ms for each, and the median ms that a lone run takes."""
    alone = []
    for n in range(9):
        began = time.perf_counter()
        await run(port, n)
        alone.append(time.perf_counter() - began)
    began, used, done = time.perf_counter(), cpu(pid), 0

    async def client():
        nonlocal done
        while time.perf_counter() - began < seconds:
            await run(port, done)
            done += 1

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    rate = done / (time.perf_counter() - began)
    return rate, 1000 * (cpu(pid) - used) / done, 1000 * statistics.median(alone)


@contextlib.contextmanager
def serving(source, *command):
    """The port and the process id of a server, whose folder has `source` as its app.py."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.py").write_text(source)
        Path(folder, "langgraph.json").write_text(PROJECT)
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            cwd=folder,
            env=ENVIRONMENT | OFFLINE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            while True:
                assert process.poll() is None, f"{command} ended"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    commands = {
        "floor": (FLOOR, sys.executable, "-m", "uvicorn", "app:app", "--no-access-log"),
        "perdure": (GRAPH.format("perdure"), sys.executable, "-m", "perdure", "serve"),
    }
    if options.peer:
        flags = "dev", "--no-browser", "--no-reload", "--n-jobs-per-worker", str(CLIENTS)
        commands["langgraph dev"] = (GRAPH.format("langgraph"), options.peer, *flags)
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(serving(*command)) for name, command in commands.items()
        }
        rounds = [
            {name: asyncio.run(measure(*at)) for name, at in servers.items()}
            for _ in range(options.rounds)
        ]
    best = {
        name: min((one[name] for one in rounds), key=lambda figures: figures[1]) for name in servers
    }
    for name, (rate, cost, alone) in best.items():
        print(f"{name:14} {rate:7.0f} runs/s {cost:7.2f} ms of CPU each {alone:7.1f} ms alone")
    ratio = best["perdure"][1] / best["floor"][1]
    print(f"a served run costs {ratio:.1f} times the floor (target {TARGET})")
    return ratio > TARGET


if __name__ == "__main__":
    sys.exit(main())
