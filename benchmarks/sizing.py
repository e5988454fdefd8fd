"""What a conversation costs Postgres: commits, write-ahead log, and space once it is over.

python -m benchmarks.sizing

Each turn is three steps: a model calls a tool, the tool answers, and the model replies. Turns go
one at a time, so that no two share a commit. The text is drawn from the words of the manual.
"""

import argparse
import json
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
from langchain_core.messages import AIMessage, ToolMessage

from benchmarks.processes import ROOT, Process, perdure, until
from perdure.checkpoint import connect
from perdure.graph import START, MessagesState, StateGraph
from perdure.testing import ScriptedModel
from tests.support.postgres import Server, free_port

TURNS, STEPS = 5, 3
QUESTION, RESULT, REPLY = 200, 2000, 800  # characters
WORDS = (ROOT / "docs/storage.md").read_text(encoding="utf-8").split()
chance = random.Random(0)


def text(size):
    return " ".join(chance.choices(WORDS, k=size // 2))[:size]


def model(state):
    last = state["messages"][-1]
    call = {"name": "search", "args": {"query": text(40)}, "id": f"call_{chance.getrandbits(96):x}"}
    reply = text(REPLY) if last.type == "tool" else AIMessage("", tool_calls=[call])
    return {"messages": ScriptedModel([reply]).invoke("")}


def search(state):
    call = state["messages"][-1].tool_calls[0]
    return {"messages": ToolMessage(text(RESULT), tool_call_id=call["id"])}


builder = StateGraph(MessagesState).add_sequence([("ask", model), search, ("reply", model)])
graph = builder.add_edge(START, "ask").compile(name="chat")


@contextmanager
def library(database):
    with connect(database.url) as saver:
        stored = builder.compile(saver, name="chat")
        yield lambda thread_id, input: stored.invoke(input, {"thread_id": thread_id})


@contextmanager
def served(database, **options):
    port = free_port()
    command = perdure("serve", "benchmarks.sizing:graph", "--db", database.url, "--port", str(port))
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(command, Path(folder) / "log") as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):

        def turn(thread_id, input):
            run = {"assistant_id": "graph", "input": input, "if_not_exists": "create", **options}
            path = f"/threads/{thread_id}/runs/{'stream' if options else 'wait'}"
            http.post(path, json=run).raise_for_status()

        assert until(lambda: server.ready), server.log.read_text()
        yield turn
        assert database.sql("SELECT DISTINCT status FROM perdure_runs") == [("success",)]
        database.sql("UPDATE perdure_runs SET forget_at = 0")  # as it is ten minutes later
        assert until(lambda: not database.sql("SELECT 1 FROM perdure_runs WHERE forget_at = 0"))


def position(database):
    """Only a transaction that writes takes an id."""
    sql = (
        "SELECT pg_snapshot_xmax(pg_current_snapshot())::text, pg_current_wal_insert_lsn() - '0/0'"
    )
    return [int(value) for value in database.sql(sql)[0]]


def space(database):
    database.sql("VACUUM FULL")
    sql = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    return int(database.sql(sql)[0][0])


def measure(way, conversations):
    with Server() as database:
        with way(database) as turn:
            empty, before = space(database), position(database)
            for number in range(conversations):
                for _ in range(TURNS):
                    turn(f"conversation-{number}", {"messages": [["user", text(QUESTION)]]})
            commits, log = (b - a for a, b in zip(before, position(database), strict=True))
        totals = {"commits": commits, "bytes logged": log, "bytes kept": space(database) - empty}
    steps = conversations * TURNS * STEPS
    return {f"{name} per step": round(total / steps, 2) for name, total in totals.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--conversations", type=int, default=60)
    conversations = parser.parse_args(arguments).conversations
    ways = {
        "library": library,
        "server": served,
        "server, streaming tokens": lambda db: served(db, stream_mode="messages-tuple"),
    }
    print(json.dumps({name: measure(way, conversations) for name, way in ways.items()}, indent=2))


if __name__ == "__main__":
    main()
