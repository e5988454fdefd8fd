"""A call and the step that it ends share one commit, and no call is made again for that."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from langchain_core.callbacks import BaseCallbackHandler

from perdure._storage.sqlite.tables import SqliteTables
from perdure.agents import Agent
from tests.agents.scripts import add, call, calls_made, events_of, model, scripted

CONFIG = {"configurable": {"thread_id": "s"}}
WAYS = {
    "blocking": lambda agent: agent.run_sync("Go", session_id="s"),
    "awaited": lambda agent: asyncio.run(agent.run("Go", session_id="s")),
    "streamed": lambda agent: events_of(agent.stream("Go", session_id="s")),
    "exit": lambda agent: agent.graph.invoke({"prompt": "Go"}, CONFIG, durability="exit"),
    "async": lambda agent: agent.graph.invoke({"prompt": "Go"}, CONFIG, durability="async"),
}


def paying(db, hook):
    """Pays twice. `hook` is told of each call as it begins."""

    def pay(n: int) -> str:
        hook(f"pay {n}")
        return "Paid."

    def reply(messages):
        hook(f"ask {(n := sum(one.type == 'tool' for one in messages))}")
        return call("pay", n=n) if n < 2 else "Done."

    return Agent(model=model(*[reply] * 3), tools=[pay], db=db, name="payer")


@pytest.mark.parametrize("way", WAYS)
def test_a_crash_repeats_only_the_call_that_was_under_way(tmp_path, way):
    made = []

    def copy_the_disk(name):
        made.append(name)
        source, copy = sqlite3.connect(tmp_path / "live"), sqlite3.connect(tmp_path / name)
        with closing(source), closing(copy):
            source.backup(copy)

    with paying(tmp_path / "live", copy_the_disk) as agent:
        WAYS[way](agent)
    assert made == ["ask 0", "pay 0", "ask 1", "pay 1", "ask 2"]
    for n, name in enumerate(made):
        with paying(tmp_path / name, (again := []).append) as agent:
            result = agent.graph.invoke(None, CONFIG)
        assert (again, result["output"]) == (made[n:], "Done.")


def test_each_call_takes_one_commit(tmp_path, monkeypatch):
    seen, write = [], SqliteTables.write
    monkeypatch.setattr(SqliteTables, "write", lambda *a: seen.append("commit") or write(*a))
    with paying(tmp_path / "db", seen.append) as agent:
        agent.run_sync("Go")
    calls = ["ask 0", "pay 0", "ask 1", "pay 1", "ask 2"]
    assert seen[seen.index("ask 0") :] == [one for name in calls for one in (name, "commit")]


def test_a_reply_outlasts_a_handler_that_fails_its_step():
    class Failing(BaseCallbackHandler):
        raise_error = True

        def on_chain_end(self, output, **_):
            if getattr(output, "update", None) and "Hi." in str(output):
                raise OSError("The tracer is down.")

    agent = scripted("Hi.")
    with pytest.raises(OSError, match="tracer"):
        agent.graph.invoke({"prompt": "Go"}, {**CONFIG, "callbacks": [Failing()]})
    assert (agent.graph.invoke(None, CONFIG)["output"], calls_made(agent)) == ("Hi.", 1)


@pytest.mark.parametrize(("schema", "last"), [(None, []), (int, ["finish"])])
def test_only_a_typed_result_takes_a_step_of_its_own(schema, last):
    agent = scripted(call("add", a=1, b=2), "3", tools=[add])
    agent.run_sync("Go", session_id="s", output_schema=schema)
    ran = [node for one in agent.graph.get_state_history(CONFIG) for node in one.next][::-1]
    assert ran == ["__start__", "begin", "model", "tools", "model", *last]
