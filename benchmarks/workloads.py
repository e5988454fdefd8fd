"""Run one workload against a graph package and print one JSON line of figures.

Times are medians over repeats. CPU time is this process's, never the database's.
Each Postgres workload creates, measures and drops a database of its own.
"""

import argparse
import asyncio
import json
import operator
import os
import random
import sqlite3
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial, reduce
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Annotated, Any, TypedDict
from urllib.parse import urlsplit

Figures = dict[str, float]
Options = argparse.Namespace
COMMON = "the of and to a in is that it for you with on as this be are not or have from at by we"
TABLE_SIZES = "SELECT relid::regclass, pg_total_relation_size(relid) FROM pg_statio_user_tables"
COLD_START = """
import importlib, time, typing
State = typing.TypedDict("State", dict(n=int))
wall, cpu = time.perf_counter(), time.process_time()
graph = importlib.import_module({package!r} + ".graph").StateGraph(State)
graph.add_node("a", lambda s: dict(n=s["n"] + 1)).add_node("b", lambda s: dict(n=s["n"] * 2))
result = graph.add_edge("__start__", "a").add_edge("a", "b").compile().invoke(dict(n=1))
print(result["n"], time.perf_counter() - wall, time.process_time() - cpu)
"""


class Count(TypedDict):
    n: int


class Gathered(TypedDict):
    items: Annotated[list[int], operator.add]


class Extended(TypedDict):
    items: Annotated[list[int], operator.iadd]  # takes constant time, unlike `add`


def api(opts: Options, module: str) -> Any:
    return import_module(f"{opts.package}.{module}")


def check(got: object, want: object) -> None:
    if got != want:
        raise SystemExit(f"wrong result: got {got!r:.300}, want {want!r:.300}")


def thread(name: object) -> dict[str, Any]:
    return {"configurable": {"thread_id": str(name)}, "recursion_limit": 100_000}


def timed(run: Callable[[int], object], want: object, ops: int, repeats: int = 5) -> Figures:
    """Microseconds per operation, where each `run(repeat)` performs `ops` of them."""
    walls, cpus = [], []
    for repeat in range(repeats):
        wall, cpu = perf_counter(), process_time()
        got = run(repeat)
        walls.append((perf_counter() - wall) * 1e6 / ops)
        cpus.append((process_time() - cpu) * 1e6 / ops)
        check(got, want)
    return {"wall_us": median(walls), "min_wall_us": min(walls), "cpu_us": median(cpus)}


def prose(count: int, size: int) -> list[str]:
    """Seeded texts with Zipf-distributed words, so they compress roughly like English."""
    rng = random.Random(7)
    syllables = [c + v + e for c in "bcdfghlmnprstvw" for v in "aeiou" for e in ["", *"nrst"]]
    rare = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(8000)]
    words = COMMON.split() + rare
    weights = list(accumulate(1 / (rank + 2) for rank in range(len(words))))

    def sentence() -> str:
        picked = rng.choices(words, cum_weights=weights, k=rng.randint(8, 20))
        return " ".join(picked).capitalize() + "."

    return [" ".join(sentence() for _ in range(size // 20))[:size] for _ in range(count)]


@contextmanager
def database(opts: Options, kind: str) -> Iterator[str]:
    if kind != "postgres":
        with TemporaryDirectory() as folder:
            yield str(Path(folder, "bench.db"))
        return
    name = f"bench_{uuid.uuid4().hex}"
    with import_module("psycopg").connect(opts.postgres, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(opts.postgres)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def saver(opts: Options, kind: str, where: str) -> Iterator[Any]:
    if kind == "none":
        yield None
    elif kind == "memory":
        yield api(opts, "checkpoint.memory").InMemorySaver()
    else:
        cls = getattr(api(opts, f"checkpoint.{kind}"), f"{kind.title()}Saver")
        with cls.from_conn_string(where) as opened:
            opened.setup()
            yield opened


def storage(kind: str, where: str) -> Figures:
    """Bytes and rows over every user table, whatever the schema."""
    if kind == "sqlite":
        with closing(sqlite3.connect(where)) as lite:
            lite.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            names = lite.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            rows = sum(lite.execute(f'SELECT count(*) FROM "{n}"').fetchone()[0] for (n,) in names)
        return {"bytes": Path(where).stat().st_size, "rows": rows}
    with import_module("psycopg").connect(where) as pg:
        sizes = dict(pg.execute(TABLE_SIZES).fetchall())
        rows = sum(pg.execute(f"SELECT count(*) FROM ONLY {n}").fetchone()[0] for n in sizes)
    return {"bytes": sum(sizes.values()), "rows": rows}


def increment(state: Count) -> Count:
    return {"n": state["n"] + 1}


def counter(opts: Options, steps: int, asynchronous: bool = False) -> Any:
    def route(state: Count) -> str:
        return "step" if state["n"] < steps else "__end__"

    async def aroute(state: Count) -> str:
        return route(state)

    async def aincrement(state: Count) -> Count:
        return increment(state)

    graph = api(opts, "graph").StateGraph(Count)
    graph.add_node("step", aincrement if asynchronous else increment).add_edge("__start__", "step")
    return graph.add_conditional_edges("step", aroute if asynchronous else route)


def cold_start(opts: Options) -> Figures:
    """A fresh interpreter imports, compiles and invokes; the first run only warms caches."""
    command = [sys.executable, "-c", COLD_START.format(package=opts.package)]
    runs = [subprocess.check_output(command).split() for _ in range(6)][1:]
    check({run[0] for run in runs}, {b"4"})
    walls, cpus = ([float(run[column]) * 1e3 for run in runs] for column in (1, 2))
    return {"wall_ms": median(walls), "min_wall_ms": min(walls), "cpu_ms": median(cpus)}


def loop(opts: Options, kind: str = "none") -> Figures:
    """Per step of a one-node loop."""
    with database(opts, kind) as where, saver(opts, kind, where) as opened:
        steps = 1000 * opts.scale
        app = counter(opts, steps).compile(checkpointer=opened)
        run = partial(app.invoke, durability="sync") if opened is not None else app.invoke
        figures = timed(
            lambda i: run({"n": 0}, thread(i)), {"n": steps}, steps, min(opts.repeats, 3)
        )
        if opened is not None:
            check(app.get_state(thread(0)).values, {"n": steps})
            check(len(list(app.get_state_history(thread(0)))), steps + 2)
        return figures


def loop_async(opts: Options) -> Figures:
    """Per step of a one-node loop of coroutines."""
    steps = 1000 * opts.scale
    app = counter(opts, steps, asynchronous=True).compile()
    return timed(
        lambda i: asyncio.run(app.ainvoke({"n": 0}, thread(i))), {"n": steps}, steps, opts.repeats
    )


def invoke(opts: Options) -> Figures:
    """Per call of a three-node chain."""
    graph = api(opts, "graph").StateGraph(Count)
    for before, name in [("__start__", "a"), ("a", "b"), ("b", "c")]:
        graph.add_node(name, increment).add_edge(before, name)
    app, calls = graph.compile(), range(500 * opts.scale)
    want = [{"n": n + 3} for n in calls]
    return timed(lambda _: [app.invoke({"n": n}) for n in calls], want, len(calls), opts.repeats)


def wide_steps(opts: Options, schema: type, width: int, repeats: int) -> Figures:
    async def square(state: Count) -> dict[str, Any]:
        return {"items": [state["n"] ** 2]}

    send, inputs = api(opts, "types").Send, range(width)
    graph = api(opts, "graph").StateGraph(schema).add_node("square", square)
    graph.add_conditional_edges("__start__", lambda _: [send("square", {"n": n}) for n in inputs])
    app, want = graph.compile(), {"items": [n**2 for n in inputs]}
    return timed(lambda _: asyncio.run(app.ainvoke({"items": []})), want, width, repeats)


def fanout(opts: Options) -> Figures:
    """Per Send of one wide step."""
    return wide_steps(opts, Gathered, 1000 * opts.scale, opts.repeats)


def fanout_growth(opts: Options) -> Figures:
    """The cost of 10,000 Sends over that of 1,000, in pairs that meet the same machine."""
    pairs = [
        [wide_steps(opts, Extended, *size)["wall_us"] for size in [(1000, 9), (10_000, 1)]]
        for _ in range(21)
    ]
    growth = median(10 * large / small for small, large in pairs)
    return {"growth": growth, "min_wall_us": min(large for _, large in pairs)}


def chatter(opts: Options, texts: list[str], schema: object = None) -> Any:
    """A graph that answers each of `texts` with the next."""
    lc, graphs = import_module("langchain_core.messages"), api(opts, "graph")
    graph = graphs.StateGraph(schema or graphs.MessagesState)
    graph.add_node("reply", lambda s: {"messages": [lc.AIMessage(texts[len(s["messages"])])]})
    return graph.add_edge("__start__", "reply")


def turn(app: Any, texts: list[str], n: int, name: object = 0) -> Figures:
    human = import_module("langchain_core.messages").HumanMessage

    def say(_repeat: int) -> object:
        said = {"messages": [human(texts[2 * n])]}
        return app.invoke(said, thread(name), durability="sync")["messages"][-1].content

    return timed(say, texts[2 * n + 1], 1, repeats=1)


def chat_growth(opts: Options, kind: str) -> Figures:
    """The cost of a chat's last turns over that of another's tenth, in pairs."""
    texts, growths = prose(2 * opts.turns, 1024), []
    with database(opts, kind) as where, saver(opts, kind, where) as opened:
        app = chatter(opts, texts).compile(checkpointer=opened)
        for n in range(opts.turns):
            late = turn(app, texts, n)["wall_us"]
            if n >= opts.turns - 40:
                *_, tenth = (turn(app, texts, early, name=n)["wall_us"] for early in range(10))
                growths.append(late / tenth)
    return {"growth": median(growths)}


def chat(opts: Options, kind: str, schema: object = None) -> Figures:
    """One long thread: the time of its last turns, and what it leaves on disk."""
    texts, turns = prose(2 * opts.turns, 1024), []
    graph = chatter(opts, texts, schema)
    with database(opts, kind) as where:
        with saver(opts, kind, where) as opened:
            app = graph.compile(checkpointer=opened)
            for n in range(opts.turns):
                turns.append(turn(app, texts, n))
                if n == opts.turns // 2:
                    past, past_texts = app.get_state(thread(0)).config, texts[: 2 * n + 2]
        figures = storage(kind, where) | {"turns": opts.turns, "raw_bytes": sum(map(len, texts))}
        with saver(opts, kind, where) as opened:
            app = graph.compile(checkpointer=opened)
            for label, config, want in [("final", thread(0), texts), ("past", past, past_texts)]:
                start = perf_counter()
                messages = app.get_state(config).values["messages"]
                figures[f"read_{label}_ms"] = (perf_counter() - start) * 1e3
                check([m.content for m in messages], want)
                check([m.type for m in messages], ["human", "ai"] * (len(want) // 2))
    for clock in ("wall", "cpu"):
        figures[f"last20_{clock}_ms"] = median(t[f"{clock}_us"] for t in turns[-20:]) / 1e3
    return figures


def chat_with_delta_channel(opts: Options, kind: str) -> Figures:
    """`chat`, with the channel that LangGraph offers for storing less."""
    add_messages = api(opts, "graph").add_messages
    delta = api(opts, "channels").DeltaChannel(
        lambda old, writes: reduce(add_messages, writes, old)
    )
    return chat(opts, kind, TypedDict("Chat", {"messages": Annotated[list, delta]}))


ROLES = ["human", "ai", "tool", "ai", "tool", "ai", "human", "ai", "tool", "ai"]


def scripted_model(texts: list[str]) -> Any:
    """It says those of `texts` that are its own by `ROLES`, and asks a tool for the tool's."""
    lc = import_module("langchain_core.messages")

    def script() -> Iterator[Any]:
        for n, role in enumerate(ROLES * (len(texts) // len(ROLES))):
            if role == "ai" and ROLES[(n + 1) % len(ROLES)] == "tool":
                call = {"name": "lookup", "args": {"entry": n + 1}, "id": f"call_{n}"}
                yield lc.AIMessage(texts[n], tool_calls=[call])
            elif role == "ai":
                yield lc.AIMessage(texts[n])

    return import_module("langchain_core.language_models").GenericFakeChatModel(messages=script())


def conversation(opts: Options) -> Figures:
    """Per conversation of two user messages and three tool calls, net of the empty schema."""
    lc, graphs = import_module("langchain_core.messages"), api(opts, "graph")
    prebuilt, threads = api(opts, "prebuilt"), 50 * opts.scale
    texts = prose(threads * len(ROLES), 300)

    def lookup(entry: int) -> str:
        """Return one entry."""
        return texts[entry]

    model = scripted_model(texts)
    graph = graphs.StateGraph(graphs.MessagesState)
    graph.add_node("agent", lambda s: {"messages": [model.invoke(s["messages"])]})
    graph.add_node("tools", prebuilt.ToolNode([lookup])).add_edge("tools", "agent")
    graph.add_edge("__start__", "agent").add_conditional_edges("agent", prebuilt.tools_condition)
    with database(opts, "postgres") as where, saver(opts, "postgres", where) as opened:
        app, empty = graph.compile(checkpointer=opened), storage("postgres", where)

        def converse(n: int) -> object:
            mine = texts[n * len(ROLES) : (n + 1) * len(ROLES)]
            for said in (mine[0], mine[6]):
                update = {"messages": [lc.HumanMessage(said)]}
                messages = app.invoke(update, thread(n), durability="sync")["messages"]
            return [m.type for m in messages], [m.content for m in messages] == mine

        figures = timed(converse, (ROLES, True), 1, repeats=threads)
        grown = {k: (v - empty[k]) / threads for k, v in storage("postgres", where).items()}
    return figures | grown | {"raw_bytes": sum(map(len, texts)) / threads}


def bare_conversation(opts: Options) -> Figures:
    """The floor under `conversation`: its model calls, and a committed INSERT of each message."""
    lc, threads = import_module("langchain_core.messages"), 50 * opts.scale
    texts = prose(threads * len(ROLES), 300)
    model = scripted_model(texts)

    def converse(n: int) -> object:
        messages: list[Any] = []
        for place, role in enumerate(ROLES, n * len(ROLES)):
            if role == "ai":
                messages.append(model.invoke(messages))
            elif role == "tool":
                (call,) = messages[-1].tool_calls
                messages.append(
                    lc.ToolMessage(texts[call["args"]["entry"]], tool_call_id=call["id"])
                )
            else:
                messages.append(lc.HumanMessage(texts[place]))
            connection.execute("INSERT INTO said VALUES (%s, %s)", (place, messages[-1].content))
        return [message.type for message in messages]

    with (
        database(opts, "postgres") as where,
        import_module("psycopg").connect(where, autocommit=True) as connection,
    ):
        connection.execute("CREATE TABLE said (id INTEGER PRIMARY KEY, body TEXT)")
        return timed(converse, ROLES, 1, repeats=threads)


def concurrent(opts: Options, steps: int = 10) -> Figures:
    """Many threads at once through one async saver."""
    cls = api(opts, "checkpoint.postgres.aio").AsyncPostgresSaver
    threads = 200 * opts.scale

    async def run(where: str) -> Figures:
        async with cls.from_conn_string(where) as opened:
            await opened.setup()
            app = counter(opts, steps, asynchronous=True).compile(checkpointer=opened)
            runs = [app.ainvoke({"n": 0}, thread(n), durability="sync") for n in range(threads)]
            wall, cpu = perf_counter(), process_time()
            results = await asyncio.gather(*runs)
            wall, cpu = perf_counter() - wall, process_time() - cpu
            saved = [(await app.aget_state(thread(n))).values for n in range(threads)]
        check(results + saved, [{"n": steps}] * 2 * threads)
        return {"steps_per_s": threads * steps / wall, "cpu_us": cpu * 1e6 / (threads * steps)}

    with database(opts, "postgres") as where:
        return asyncio.run(run(where))


def bare_loop(opts: Options) -> Figures:
    """The floor under `loop`: its node and its router, called from a `while`."""

    def run(_repeat: int) -> Count:
        state: Count = {"n": 0}
        while route(state := {**state, **increment(state)}):
            pass
        return state

    def route(state: Count) -> bool:
        return state["n"] < 1000

    return timed(run, {"n": 1000}, 1000)


def insert(opts: Options, kind: str) -> Figures:
    """The floor under a durable step: one committed INSERT of a small row with a key."""
    with database(opts, kind) as where:
        if kind == "sqlite":
            connection, slot, blob = sqlite3.connect(where, isolation_level=None), "?", "BLOB"
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
        else:
            connection = import_module("psycopg").connect(where, autocommit=True)
            slot, blob = "%s", "BYTEA"

        def run(repeat: int) -> None:
            for n in range(1000):
                row = (f"{repeat}-{n:034}", bytes(100))
                connection.execute(f"INSERT INTO steps VALUES ({slot}, {slot})", row)

        with closing(connection):
            connection.execute(f"CREATE TABLE steps (id TEXT PRIMARY KEY, body {blob})")
            return timed(run, None, 1000, repeats=3)


def dbos_step(opts: Options, kind: str) -> Figures:
    """Per step of a DBOS workflow that counts."""
    dbos = import_module("dbos").DBOS
    with database(opts, kind) as where:
        url = f"sqlite:///{where}" if kind == "sqlite" else where
        dbos(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
        step = dbos.step()(increment)

        @dbos.workflow()
        def count(steps: int) -> Count:
            return reduce(lambda state, _: step(state), range(steps), Count(n=0))

        dbos.launch()
        try:
            return timed(lambda _: count(300), {"n": 300}, 300, repeats=3)
        finally:
            dbos.destroy()


DATABASES = ("sqlite", "postgres")
WORKLOADS: dict[str, Callable[[Options], Figures]] = {
    "import": cold_start,
    "loop": loop,
    "loop-async": loop_async,
    "invoke": invoke,
    "fanout": fanout,
    **{f"loop-{kind}": partial(loop, kind=kind) for kind in ("memory", "sqlite", "postgres")},
    **{f"chat-{kind}": partial(chat, kind=kind) for kind in DATABASES},
    **{f"delta-{kind}": partial(chat_with_delta_channel, kind=kind) for kind in DATABASES},
    **{f"insert-{kind}": partial(insert, kind=kind) for kind in DATABASES},
    **{f"dbos-{kind}": partial(dbos_step, kind=kind) for kind in DATABASES},
    **{f"growth-{kind}": partial(chat_growth, kind=kind) for kind in DATABASES},
    "growth-fanout": fanout_growth,
    "bare-loop": bare_loop,
    "conversation": conversation,
    "bare-conversation": bare_conversation,
    "concurrent": concurrent,
}


def peak_megabytes() -> int:
    """From Linux, and 0 elsewhere. `getrusage` would count the parent's memory before `exec`."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) // 1024 if status.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--package", choices=["langgraph", "perdure"], required=True)
    parser.add_argument("--postgres", metavar="URL", help="a server where databases may be created")
    parser.add_argument("--turns", type=int, default=200, help="length of the chat workloads")
    parser.add_argument("--scale", type=int, default=1, help="times the size of the others")
    parser.add_argument("--repeats", type=int, default=5)
    opts = parser.parse_args()
    if not opts.postgres and opts.workload.endswith(("postgres", "conversation", "concurrent")):
        parser.error(f"{opts.workload} needs --postgres")
    os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false")
    figures = {name: round(value, 2) for name, value in WORKLOADS[opts.workload](opts).items()}
    figures["peak_mb"] = peak_megabytes()
    print(json.dumps({"package": opts.package, "workload": opts.workload, **figures}))


if __name__ == "__main__":
    main()
