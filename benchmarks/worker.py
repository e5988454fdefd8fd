"""How soon `perdure worker` acts, and what it costs when idle. Run: python -m benchmarks.worker"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import TypedDict

from benchmarks.processes import Process, database, load, perdure, until, usage
from perdure.checkpoint import connect
from perdure.durable import sleep
from perdure.graph import START, StateGraph

TARGETS = {"killed run": 2.0, "due timer": 1.0}  # seconds
IDLE_TARGET = 2.0  # per cent of a core


class State(TypedDict, total=False):
    seconds: float
    victim: int  # the process in which the node hangs
    at: float


def node(state):
    if state.get("victim") == os.getpid():
        print("Hanging", flush=True)
        time.sleep(600)
    if "seconds" in state:
        sleep(state["seconds"])
    return {"at": time.time()}


graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(name="timed")


def ran_at(timed, config):
    if at := until(lambda: timed.get_state(config).values.get("at"), every=0.05):
        return at
    raise RuntimeError(f"No worker took up {config}.")


def killed_run(timed, url, folder, number):
    config = {"thread_id": f"killed-{number}"}
    command = [sys.executable, "-m", "benchmarks.worker", "--hang", url, config["thread_id"]]
    with Process(command, folder / "victim.log", "Hanging") as victim:
        if not until(lambda: victim.ready):
            raise RuntimeError(victim.log.read_text())
        time.sleep(random.random() / 4)
        killed_at = time.time()
    return ran_at(timed, config) - killed_at


def due_timer(timed, url, folder, number):
    config = {"thread_id": f"timer-{number}"}
    [asked] = timed.invoke({"seconds": 0.3 + random.random() / 4}, config)["__interrupt__"]
    return ran_at(timed, config) - datetime.fromisoformat(asked.value["until"]).timestamp()


def put_to_sleep(timed, saver, count):
    """One real sleeper, and copies of its rows: so many runs would take minutes."""
    timed.invoke({"seconds": 7 * 86_400}, {"thread_id": "sleeper"})
    execute, first = saver._database.execute, "(SELECT min(key) FROM perdure_threads)"
    same = "token, status, graph, created_at, updated_at, crashes"
    execute(
        f"INSERT INTO perdure_threads (thread_id, wake_at, {same}) WITH RECURSIVE numbers (n) AS "
        f"(SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1}) "
        f"SELECT thread_id || n, wake_at + n, {same} FROM perdure_threads CROSS JOIN numbers"
    )
    for table, columns in [
        ("perdure_checkpoints", "ns, id, parent, base, source, body"),
        ("perdure_tasks", "ns, checkpoint, key, body"),
    ]:
        execute(
            f"INSERT INTO {table} (thread, {columns}) SELECT number, {columns} FROM {table} CROSS "
            f"JOIN (SELECT key AS number FROM perdure_threads WHERE key > {first}) AS copies"
        )
    if timed.get_state({"thread_id": f"sleeper{count - 1}"}).next != ("node",):
        raise RuntimeError("The copies do not sleep.")


def measure(kind, settings, folder):
    """Yields a line for each figure, and whether it meets its target."""
    with database(kind, folder) as (url, _), connect(url) as saver:
        timed = graph.copy({"checkpointer": saver})
        put_to_sleep(timed, saver, settings.sleepers)
        command = perdure("worker", "benchmarks.worker:graph", "--db", url)
        with Process(command, folder / "worker.log") as worker:
            if not until(lambda: worker.ready):
                raise RuntimeError(worker.log.read_text())
            time.sleep(1)
            before = usage(worker.popen.pid).seconds
            time.sleep(settings.idle)
            after, megabytes, _ = usage(worker.popen.pid)
            share = 100 * (after - before) / settings.idle
            yield f"idle: {share:.2f}% of a core, {megabytes:.0f} MB", share < IDLE_TARGET
            for name, trial in [("killed run", killed_run), ("due timer", due_timer)]:
                took = [trial(timed, url, folder, number) for number in range(settings.trials)]
                line = f"{name}: median {statistics.median(took):.2f} s, worst {max(took):.2f} s"
                yield line, max(took) < TARGETS[name]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", choices=["sqlite", "postgres"], action="append")
    parser.add_argument("--sleepers", type=int, default=100_000)
    parser.add_argument("--idle", type=float, default=20, help="seconds to watch the idle worker")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--hang", nargs=2, help=argparse.SUPPRESS)
    settings, missed = parser.parse_args(), False
    if settings.hang:
        url, thread_id = settings.hang
        timed = graph.copy({"checkpointer": connect(url)})
        timed.invoke({"victim": os.getpid()}, {"thread_id": thread_id})
    for kind in settings.db or ["sqlite", "postgres"]:
        print(f"{kind}, {settings.sleepers:,} sleeping threads", flush=True)
        with tempfile.TemporaryDirectory(prefix="perdure-bench-") as folder:
            for line, met in measure(kind, settings, Path(folder)):
                print(f"  {line}{'' if met else ' (misses its target)'}; {load()}", flush=True)
                missed = missed or not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
