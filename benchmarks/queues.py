"""Started runs, children and limits on Postgres. Run: python -m benchmarks.queues [PART ...]

rate: 1,000 trivial runs, started one by one and run to their end, beside a DBOS queue,
which works in the same process. Each round is a fresh process that warms up first. The
best rounds are compared. The target is for one worker process, which leaves each of two cores
one Python process.
children: one parent with 10,000 children and one with 100,000, on two workers.
limit: three workers, of which one is killed every few seconds, against a mock that refuses excess.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from benchmarks.processes import ENVIRONMENT, Forked, database, load, until, usage
from perdure.checkpoint import connect
from perdure.durable import Limit, spawn
from perdure.graph import START, StateGraph
from perdure.worker import Worker

RUNS, TIMES_DBOS, AIMED_AT = 1000, 2.0, "1 worker process"
GROWTH, MEGABYTES = 12.0, 300
SLOTS, RATE, SHARE = 20, 50, 0.9
CALL_SECONDS = (0.05, 0.25)
PRELOADED = ["perdure.durable", "perdure.worker", "perdure.cli.commands.worker", "psycopg"]


class Job(TypedDict):
    value: Any


def graph_of(node, **options):
    builder = StateGraph(Job).add_node(node, **options).add_edge(START, node.__name__)
    return builder.compile(name=node.__name__)


def add_one(state):
    return {"value": state["value"] + 1}


def fan_out(state):
    outputs = spawn(trivial, [{"value": n} for n in range(state["value"])])
    return {"value": [one["value"] for one in outputs] == [*range(1, state["value"] + 1)]}


async def call_provider(state):
    reader, writer = await asyncio.open_connection("127.0.0.1", state["value"])
    try:
        if (reply := await reader.read()) != b"200":
            raise RuntimeError(reply)
    finally:
        writer.close()


trivial, parent = graph_of(add_one), graph_of(fan_out)
limited = graph_of(call_provider, limit=Limit("provider", concurrency=SLOTS, rate=RATE))


# The rate of started runs


@contextmanager
def perdure_queue(url, processes=0):
    with connect(url) as saver, ExitStack() as stack:
        graph = trivial.copy({"checkpointer": saver})
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = [worker(url, folder / f"{n}.log", "trivial") for n in range(processes)]
        for one in workers or [Worker(graph)]:
            stack.enter_context(one)

        def run():
            handles = [graph.start({"value": n}) for n in range(RUNS)]
            return [handle.result()["value"] for handle in handles]

        yield run


@contextmanager
def dbos_queue(url):
    from dbos import DBOS

    config = {"name": "peer", "system_database_url": url, "log_level": "ERROR"}
    DBOS(config=config | {"enable_otlp": False})
    job = DBOS.workflow(name="job")(lambda n: n + 1)
    DBOS.launch()
    queue = DBOS.register_queue("jobs", polling_interval_sec=0.1)

    def run():
        ids = [queue.enqueue(job, n).workflow_id for n in range(RUNS)]
        while DBOS.list_queued_workflows(limit=1, load_input=False):
            time.sleep(0.02)
        return sorted(done.output for done in DBOS.list_workflows(workflow_ids=ids))

    yield run
    DBOS.destroy()


QUEUES = {"DBOS": dbos_queue, "a worker in the same process": perdure_queue}
QUEUES |= {
    f"{n} worker process{'es' * (n > 1)}": partial(perdure_queue, processes=n) for n in (1, 2)
}


def one_round(name, url):
    with QUEUES[name](url) as run:
        for _ in ("warming up", "measured"):
            began = time.perf_counter()
            if run() != [*range(1, RUNS + 1)]:
                raise RuntimeError(f"{name} gave wrong results.")
            took = time.perf_counter() - began
    print(RUNS / took)


def rate(url, _folder, settings):
    best = dict.fromkeys(QUEUES, 0.0)
    for name in [*QUEUES] * settings.rounds:
        command = [sys.executable, "-m", "benchmarks.queues", "--round", name, url]
        best[name] = max(best[name], float(subprocess.check_output(command, env=ENVIRONMENT)))
    peer = best.pop("DBOS")
    for name, ours in best.items():
        line = f"{ours:.0f} runs a second with {name}, {ours / peer:.2f} times DBOS's {peer:.0f}"
        yield line, ours / peer >= TIMES_DBOS if name == AIMED_AT else None


# Children


def worker(url, log, *names):
    targets = [f"benchmarks.queues:{name}" for name in names]
    started = Forked(["worker", *targets, "--db", url], log, PRELOADED)
    if not until(lambda: started.ready):
        raise RuntimeError(started.log.read_text())
    return started


def children(url, folder, settings):
    took = []
    for count in (settings.children // 10, settings.children):
        own = f"{url}?schema=children_{count}"
        with connect(own) as saver, ExitStack() as stack:
            logs = [folder / f"{n}.log" for n in range(2)]
            workers = [stack.enter_context(worker(own, log, "parent", "trivial")) for log in logs]
            began = time.perf_counter()
            if not parent.copy({"checkpointer": saver}).start({"value": count}).result()["value"]:
                raise RuntimeError("The outputs are wrong.")
            took.append(time.perf_counter() - began)
            peak = max(usage(one.pid).peak_megabytes for one in workers)
        yield f"{count:,} in {took[-1]:.1f} s, at most {peak:.0f} MB a worker", peak < MEGABYTES
    yield (
        f"ten times as many took {took[1] / took[0]:.1f} times as long",
        took[1] / took[0] <= GROWTH,
    )


# A limit


class Provider:
    """Refuses a call beyond its slots, or beyond its rate in any one second."""

    def __init__(self):
        self.inside, self.refused, self.served, self._window = 0, 0, [], deque()
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = server.sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _serve(self, _reader, writer):
        now = time.monotonic()
        while self._window and self._window[0] <= now - 1:
            self._window.popleft()
        if is_excess := self.inside >= SLOTS or len(self._window) >= RATE:
            self.refused += 1
        else:
            self._window.append(now)
            self.served.append(now)
            self.inside += 1
            await asyncio.sleep(random.uniform(*CALL_SECONDS))  # even if its caller has died
            self.inside -= 1
        writer.write(b"429" if is_excess else b"200")
        writer.close()


def limit(url, folder, settings):
    provider, own, kills = Provider(), f"{url}?schema=limited", 0
    with connect(own) as saver, ExitStack() as stack:
        graph = limited.copy({"checkpointer": saver})
        handles = [graph.start({"value": provider.port}) for _ in range(RATE * settings.seconds)]

        def new_worker(number):
            return stack.enter_context(worker(own, folder / f"{number}.log", "limited"))

        workers = deque(map(new_worker, range(3)))
        while not until(lambda: len(provider.served) + provider.refused >= len(handles), 4):
            workers.popleft().kill()
            workers.append(new_worker(3 + kills))
            kills += 1
        statuses = until(lambda: {one.status() for one in handles} <= {"done", "error"}, every=1)
    served = provider.served[RATE - 1 : len(handles)]  # after the first window, which is free
    share = (len(served) - 1) / (served[-1] - served[0]) / RATE
    line = f"{provider.refused} refused, {share:.1%} of the allowed rate, {kills} workers killed"
    yield line, bool(statuses) and not provider.refused and share >= SHARE


PARTS = {part.__name__: part for part in (rate, children, limit)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--children", type=int, default=100_000)
    parser.add_argument("--seconds", type=int, default=40, help="of calls under the limit")
    parser.add_argument("--round", nargs=2, help=argparse.SUPPRESS)
    if (settings := parser.parse_args()).round:
        return one_round(*settings.round)
    missed = 0
    with tempfile.TemporaryDirectory() as folder, database("postgres", folder) as (url, _):
        for name in settings.parts or PARTS:
            for line, is_met in PARTS[name](url, Path(folder), settings):
                verdict = "  (no target)" if is_met is None else "" if is_met else "  MISSED"
                print(f"{name}: {line}{verdict}", flush=True)
                missed += verdict == "  MISSED"
    print(load())
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
