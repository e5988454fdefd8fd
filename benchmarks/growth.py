"""How CPU time and peak memory grow with size, and whether that meets its targets.

    python -m benchmarks.growth                # every case, each size in a fresh process
    python -m benchmarks.growth chat send      # only the cases whose names start so
    python -m benchmarks.growth --profile chat 2000

Times are `time.process_time`, so they leave out the waits for the disk and for other processes.
It needs Linux, and Git for the rows that are compared with the last release.
"""

import argparse
import asyncio
import cProfile
import json
import operator
import os
import pstats
import resource
import signal
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from typing import Annotated, Any, NamedTuple, TypedDict

from benchmarks.processes import ENVIRONMENT, ROOT, last_release, until, usage
from benchmarks.serve_compare import GRAPH, serving
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, sleep
from perdure.graph import END, START, StateGraph
from perdure.types import Command, Send, interrupt
from perdure.worker import Worker

MOST_SECONDS = 300  # for one size
PEAK = "peak memory"
# The most that ten times the size may cost, by what the job needs. Half of each is for noise.
FLAT, LINEAR, QUADRATIC = 2.5, 20, 200

CASES = {}
FOLDER = ""
PROFILE = None


def case(*sizes):
    def register(function):
        CASES[function.__name__] = (function, sizes)
        return function

    return register


class Measure(NamedTuple):
    value: float
    unit: str
    most: float  # over the size before; if the unit is "times", the value itself
    faster: float | None  # the least, in times the last release, at the largest size


def report(what, value, unit, most=LINEAR, faster=None):
    print(json.dumps([what, value, unit, most, faster]), flush=True)


def milliseconds(work):
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1000


@contextmanager
def timed(what, per=1, **targets):
    began = time.process_time()
    if PROFILE:
        PROFILE.enable()
    yield
    if PROFILE:
        PROFILE.disable()
    report(what, (time.process_time() - began) * 1000 / per, "ms", **targets)


def thread(name="t"):
    return {"configurable": {"thread_id": name}}


def path():
    return os.path.join(FOLDER, "growth.db")


class Total(TypedDict, total=False):
    total: Annotated[int, operator.add]
    value: Any


def one_node(node):
    return StateGraph(Total).add_node("node", node).add_edge(START, "node")


def fan_out(size, node):
    builder = StateGraph(Total).add_node("node", node)
    return builder.add_conditional_edges(START, lambda _: [Send("node", {}) for _ in range(size)])


def add_one(state):
    return {"total": 1}


async def add_one_async(state):
    return {"total": 1}


@case(1_000, 10_000, 100_000)
def send_no_saver(size):
    graph = fan_out(size, add_one).compile()
    with timed("invoke"):
        assert graph.invoke({})["total"] == size


@case(1_000, 10_000, 100_000)
def send_sqlite(size):
    graph = fan_out(size, add_one).compile(connect(path()))
    with timed("invoke"):
        assert graph.invoke({}, thread())["total"] == size


@case(1_000, 10_000)
def send_async_sqlite(size):
    graph = fan_out(size, add_one_async).compile(connect(path()))
    with timed("ainvoke"):
        assert asyncio.run(graph.ainvoke({}, thread()))["total"] == size
    report("OS threads", threading.active_count(), "", FLAT)


@case(200, 2_000)
def send_to_subgraphs(size):
    graph = fan_out(size, one_node(add_one).compile()).compile(InMemorySaver())
    for durability in ("sync", "exit"):
        with timed(f"durability={durability}"):
            assert graph.invoke({}, thread(durability), durability=durability)["total"] == size


@case(100, 1_000)
def send_then_route(size):
    class Found(TypedDict):
        seen: Annotated[dict, lambda old, new: {**old, **new}]

    builder = StateGraph(Found).add_node("node", lambda n: {"seen": {str(n): {"done": True}}})
    builder.add_conditional_edges(START, lambda _: [Send("node", n) for n in range(size)])
    graph = builder.add_conditional_edges("node", lambda _: END).compile()
    with timed("a router after each Send, and a dict of as many entries"):
        graph.invoke({"seen": {str(n): {"done": False} for n in range(size)}})


@case(300, 3_000)
def send_with_questions(size):
    graph = fan_out(size, lambda _: {"total": interrupt("?")}).compile(InMemorySaver())
    with timed("pause"):
        asked = graph.invoke({}, thread())["__interrupt__"]
    with timed("answer one"):
        graph.invoke(Command(resume={asked[0].id: 1}), thread())
    with timed("answer the rest"):
        answers = {one.id: 1 for one in asked[1:]}
        assert graph.invoke(Command(resume=answers), thread())["total"] == size


def text():
    return os.urandom(250).hex()


def chat_graph(plain=False):
    from langchain_core.messages import AIMessage

    from perdure.graph import MessagesState

    class Plain(TypedDict):
        messages: Annotated[list, operator.add]

    def reply(state):
        return {"messages": [{"role": "ai", "content": text()} if plain else AIMessage(text())]}

    builder = StateGraph(Plain if plain else MessagesState).add_node("reply", reply)
    return builder.add_edge(START, "reply").compile(connect(path()))


def turn(graph, name="t"):
    return graph.invoke({"messages": [{"role": "user", "content": text()}]}, thread(name))


@case(200, 2_000)
def chat(size):
    graph = chat_graph()
    for _ in range(size - 20):
        turn(graph)
    with timed("one of the last 20 turns", per=20):
        for _ in range(20):
            turn(graph)
    with timed("get_state"):
        graph.get_state(thread())
    with timed("history, newest 10"):
        list(graph.get_state_history(thread(), limit=10))
    reads = [subprocess.check_output(child("first_read", size, FOLDER)) for _ in range(7)]
    report("first read in a fresh process", min(map(float, reads)), "ms", faster=3)


@case()
def first_read(_size):
    graph = chat_graph()
    print(milliseconds(lambda: graph.get_state(thread())))


@case(2_000)
def turn_ratio(size):
    """In pairs that are timed back to back, since the machine's speed shifts."""
    graph, last, pairs, turns = chat_graph(), {}, 10, 3

    def dropping(name):
        turn(graph, name)

    def holding(name):
        last[name] = turn(graph, name)

    def cost(way, name):
        way(name)  # after the other thread's turns, the processor's cache is cold
        return statistics.mean(milliseconds(lambda: way(name)) for _ in range(turns - 1))

    for way, what in ((dropping, "drops each result"), (holding, "holds the last result")):
        long, short = f"long {what}", f"short {what}"
        for name, length in ((long, size), (short, size // 10)):
            for _ in range(length - pairs * turns // 2):
                way(name)
        ratio = statistics.median(cost(way, long) / cost(way, short) for _ in range(pairs))
        report(f"over turn {size // 10}, for a caller who {what}", ratio, "times", most=3)


@case(200, 2_000)
def chat_of_dicts(size):
    graph = chat_graph(plain=True)
    graph.invoke(
        {"messages": [{"role": "user", "content": text()} for _ in range(2 * size)]}, thread()
    )
    with timed("one turn", per=20):
        for _ in range(20):
            turn(graph)


@case(50, 500)
def history_of_chat(size):
    graph = chat_graph()
    for _ in range(size):
        turn(graph)
    with timed("walk all checkpoints", most=QUADRATIC, faster=10):
        assert sum(1 for _ in graph.get_state_history(thread())) == 3 * size
    with timed("saver.list with a filter that matches none"):
        assert not list(graph.checkpointer.list(thread(), filter={"step": -7}))


@case(50, 500)
def history_in_a_list(size):
    graph = chat_graph()
    for _ in range(size):
        turn(graph)
    with timed("list of all checkpoints", most=QUADRATIC, faster=1):
        assert len(list(graph.get_state_history(thread()))) == 3 * size


def clone_threads(count):
    """Copies of the rows of the only thread, which is far quicker than running each."""
    with closing(sqlite3.connect(path())) as db, db:
        numbers = f"WITH n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
        changed = {
            "key": "i",
            "thread": "i",
            "thread_id": "'t' || i",
            "created_at": "created_at - i",
            "updated_at": "updated_at - i",
        }
        for table in ("perdure_threads", "perdure_checkpoints", "perdure_tasks"):
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            own = {**changed, "key": "key"} if table == "perdure_tasks" else changed
            columns = ", ".join(own.get(name, f'"{name}"') for name in names)
            db.execute(f"{numbers} INSERT INTO {table} SELECT {columns} FROM n, {table}")


def children_cpu():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (used.ru_utime + used.ru_stime) * 1000


@case(10_000, 100_000)
def threads(size):
    saver = connect(path())
    graph = one_node(lambda _: sleep(86_400) and None).compile(saver, name="g")
    graph.invoke({}, thread())
    clone_threads(size)
    worker = Worker(graph)
    worker.run_once()
    with timed("worker's poll", per=20, most=FLAT):
        for _ in range(20):
            assert worker.run_once() == 0
    with timed("saver.list(None, limit=10)", most=FLAT):
        assert len(list(saver.list(None, limit=10))) == 10
    for extra in (["--limit", "20"], ["--status", "error"]):
        before = children_cpu()
        command = [sys.executable, "-m", "perdure", "threads", "--db", path(), *extra]
        subprocess.run(command, check=True, capture_output=True)
        what = f"perdure threads {' '.join(extra)}, with start-up"
        report(what, children_cpu() - before, "ms", FLAT)
    with served() as (client, pid):
        for what, body in [
            ("first page", {}),
            ("by status", {"status": "error"}),
            ("by metadata", {"metadata": {"a": 1}}),
        ]:
            before = usage(pid).seconds
            for _ in range(100):
                client.post("/threads/search", json={"limit": 10, **body}).raise_for_status()
            report(f"POST /threads/search, {what}", (usage(pid).seconds - before) * 10, "ms", FLAT)


@case(1_000, 10_000)
def sleepers(size):
    from perdure.testing import FakeClock

    graph = one_node(lambda _: sleep(60) and {"total": 1}).compile(connect(path()), name="g")
    with FakeClock() as clock:
        graph.invoke({}, thread())
        clone_threads(size)
        clock.advance(seconds=61)
        with timed("wake all", most=11):
            assert Worker(graph).run_once() == size


def filled_store(size, dims=0):
    from numpy.random import default_rng

    from perdure.store.base import PutOp
    from perdure.store.sqlite import SqliteStore

    def embed(texts):
        return generator.normal(size=(len(texts), dims)).tolist()

    generator, index = default_rng(0), {"dims": dims, "fields": ["text"], "embed": embed}
    store = SqliteStore(path(), index=index if dims else None)
    for start in range(0, size, 1000):
        numbers = range(start, start + 1000)
        values = {n: {"n": n, "text": f"note {n}"} for n in numbers}
        store.batch([PutOp(("docs", f"u{n % 100}"), str(n), one) for n, one in values.items()])
    return store


@case(10_000, 100_000)
def store(size):
    items = filled_store(size)
    with timed("search, first 10", per=20, most=FLAT):
        for _ in range(20):
            items.search(("docs",))
    with timed("search, a filter that matches one", per=20, most=FLAT, faster=10):
        for n in range(20):
            assert len(items.search(("docs",), filter={"n": n})) == 1
    with timed("list_namespaces", per=20, most=FLAT):
        for _ in range(20):
            items.list_namespaces()


@case(10_000, 100_000)
def store_vectors(size):
    items = filled_store(size, dims=384)
    items.search(("docs", "u1"), query="warm")
    with timed("query over all, 384 dims", per=5, faster=10):
        for _ in range(5):
            assert len(items.search(("docs",), query="note")) == 10


@case(1_000, 10_000)
def effects(size):
    call = effect(lambda n: n, name="call")

    def node(state):
        total = sum(call(n) for n in range(size))
        interrupt("?")
        return {"total": total}

    graph = one_node(node).compile(connect(path()))
    with timed("first run"):
        graph.invoke({}, thread())
    with timed("replay"):
        graph.invoke(Command(resume=1), thread())


@case(1_000, 10_000)
def effects_gathered(size):
    @effect
    async def call(n):
        return n

    async def node(state):
        return {"total": sum(await asyncio.gather(*map(call, range(size))))}

    with timed("asyncio.gather"):
        asyncio.run(one_node(node).compile(connect(path())).ainvoke({}, thread()))
    report("OS threads", threading.active_count(), "", FLAT)


@contextmanager
def served():
    """A client of a server on the case's database, and the server's process id."""
    import httpx

    command = [sys.executable, "-m", "perdure", "serve", "--db", path()]
    with (
        serving(GRAPH.format("perdure"), *command) as (port, pid),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        client.get("/ok").raise_for_status()
        yield client, pid


@case(500, 5_000)
def server(size):
    unfinished = "SELECT count(*) FROM perdure_runs WHERE status IN ('pending', 'running')"
    with served() as (client, pid), closing(sqlite3.connect(path())) as db:
        before, run = usage(pid), {"assistant_id": "graph", "input": {"n": 0}}
        for _ in range(size // 250):
            client.post("/runs/batch", json=[run] * 250).raise_for_status()
            assert until(lambda: not db.execute(unfinished).fetchone()[0], every=0.1)
        after = usage(pid)
    report("one run", (after.seconds - before.seconds) * 1000 / size, "ms", FLAT)
    report("the server's memory at the start", before.megabytes, "MB", FLAT)
    report("the server's memory after", after.megabytes, "MB", FLAT)


def child(name, size, folder):
    return [sys.executable, "-m", "benchmarks.growth", "--child", name, str(size), folder]


def in_fresh_process(name, size, released=False):
    with tempfile.TemporaryDirectory() as folder:
        env = ENVIRONMENT | (last_release(folder) if released else {})
        options = {"cwd": ROOT, "env": env, "text": True, "start_new_session": True}
        process = subprocess.Popen(child(name, size, folder), stdout=subprocess.PIPE, **options)
        try:
            output, _ = process.communicate(timeout=MOST_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, _ = process.communicate()
    return {what: Measure(*rest) for what, *rest in map(json.loads, output.splitlines())}


def table(prefixes):
    """False if a case has failed, run out of time or missed a target."""
    print("| Case | Sizes | Measure | At each size | Last step | Against the last release |")
    print("|---|---|---|---|---|---|")
    good = True
    for name, (_, sizes) in CASES.items():
        if not sizes or not name.startswith(tuple(prefixes or [""])):
            continue
        found = [in_fresh_process(name, size) for size in sizes]
        good &= all(PEAK in one for one in found)
        compares = any(measure.faster for measure in found[-1].values())
        old = in_fresh_process(name, sizes[-1], released=True) if compares else {}
        counts = " / ".join(f"{size:,}" for size in sizes)
        for what, measure in found[0].items():
            values = [one[what].value if what in one else None for one in found]
            shown = " / ".join("unfinished" if v is None else f"{v:,.{v < 100:d}f}" for v in values)
            verdicts = growth(values, measure), gain(values[-1], old.get(what), measure.faster)
            good &= not any(verdict.endswith("missed") for verdict in verdicts)
            cells = name, counts, what, f"{shown} {measure.unit}", *verdicts
            print(f"| {' | '.join(cells)} |", flush=True)
    return good


def growth(values, measure):
    if measure.unit == "times":
        ratio = values[0]
    elif len(values) > 1 and all(values[-2:]):
        ratio = values[-1] / values[-2]
    else:
        return ""
    return f"{ratio:.1f}x, at most {measure.most}x" + ", missed" * (ratio > measure.most)


def gain(value, old, least):
    if not least:
        return ""
    if not (value and old):
        return "unfinished, so missed"
    told = f"{old.value:,.0f} {old.unit}: {old.value / value:.1f}x, at least {least}x"
    return told + ", missed" * (old.value < least * value)


def main():
    global FOLDER, PROFILE
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"beginnings of {', '.join(CASES)}")
    parser.add_argument("--profile", nargs=2, metavar=("CASE", "SIZE"))
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if options.child:
        name, size, FOLDER = options.child
        function, sizes = CASES[name]
        function(int(size))
        if sizes:
            report(PEAK, usage(os.getpid()).peak_megabytes, "MB")
    elif options.profile:
        PROFILE, (name, size) = cProfile.Profile(time.process_time), options.profile
        with tempfile.TemporaryDirectory() as FOLDER:
            CASES[name][0](int(size))
        pstats.Stats(PROFILE).sort_stats("cumulative").print_stats(25)
    elif not table(options.cases):
        sys.exit("A case has failed, run out of time or missed a target.")


if __name__ == "__main__":
    main()
