"""A graph that needs a store or a factory works with the other commands as it does served."""

import json
import signal
import sqlite3
from contextlib import closing

import pytest

from perdure.checkpoint import connect
from perdure.durable import wait_for
from perdure.store.sqlite import SqliteStore
from tests.cli.conftest import finish
from tests.support.graphs import Log, chain

NEW = ("--thread", "t", "--input", "{}")
DB = ".perdure/perdure.db"
SOURCE = """
import asyncio, contextvars, os, threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

from app import graph_of, greet
from perdure.durable import wait_for
from perdure.store.memory import InMemoryStore
from perdure.store.sqlite import SqliteStore

SPAN = contextvars.ContextVar("span")

@dataclass
class Context:
    tone: str = "plain"

def count(state, runtime):
    item = runtime.store.get(("visits",), "n")
    runtime.store.put(("visits",), "n", {"n": (n := item.value["n"] + 1 if item else 1)})
    return {"value": n}

def listen(state):
    wait_for("go")

counting = graph_of(count)
volatile = counting.compile(store=InMemoryStore())
lasting = counting.compile(store=SqliteStore("own.db"))
seeded = counting.compile(store=InMemoryStore())
seeded.store.put(("visits",), "n", {"n": 40})
waiting = graph_of(listen, count)
toned = graph_of(lambda _, runtime: {"value": runtime.context.tone}, context_schema=Context)

def plain():
    return counting

async def awaited(config):
    return counting.compile()

def with_runtime(runtime):
    runtime.store.put(("made",), "for", {"what": runtime.access_context})
    return counting

@asynccontextmanager
async def managed():
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    SPAN.set("open")

    async def look(state):
        return {"value": [SPAN.get(), asyncio.get_running_loop() is loop]}

    yield graph_of(look)
    print("closed", asyncio.current_task() is task)

def by_tone(config):
    given = config["configurable"]
    if os.path.exists("broken"):
        raise KeyError("broken")
    builder = graph_of(greet, context_schema=Context)
    first = "listen" if given.get("tone") != "gone" or not os.path.exists("deployed") else "hear"
    builder.add_node(first, listen).add_edge("greet", first)
    builder.add_node("say", lambda _, config: {"value": [given.get("tone"), tone_in(config)]})
    return builder.add_edge(first, "say").compile(name="own")

def tone_in(config):
    return config["configurable"].get("tone")

def quitting():
    raise SystemExit(3)

def hanging():
    print("making", flush=True)
    threading.Event().wait()

def embed(texts):
    return [[1.0, 0.0] for _ in texts]
"""


@pytest.fixture(autouse=True)
def source(folder):
    (folder / "made.py").write_text(SOURCE)


@pytest.fixture
def value(here):
    def value(*arguments):
        done = here("run", *arguments, "--json")
        assert done.code == 0, done.err
        return done.json["values"].get("value")

    return value


def leave_waiting(name, **configurable):
    """A thread of `by_tone`, as a server or a script would leave it."""
    with connect(DB) as saver:
        graph = chain(Log, listen=lambda _: wait_for("go")).compile(saver, name=name)
        graph.invoke({}, {"configurable": {"thread_id": "t", **configurable}})


@pytest.mark.parametrize("name", ["counting", "volatile", "plain", "awaited", "with_runtime"])
def test_the_store_is_the_databases(value, name):
    assert [value(f"made.py:{name}", "--input", "{}") for _ in "12"] == [1, 2]
    with SqliteStore(DB) as store:
        assert store.get(("visits",), "n").value == {"n": 2}


def test_the_store_is_on_postgres_too(value, postgres_url):
    assert [value("made:counting", "--input", "{}", "--db", postgres_url) for _ in "12"] == [1, 2]


def test_a_store_that_lasts_or_was_filled_is_kept_and_no_table_is_added(value):
    assert [value(f"made:{name}", "--input", "{}") for name in ("lasting", "seeded")] == [1, 41]
    value("app:builder", *NEW)
    with closing(sqlite3.connect(DB)) as connection:
        assert ("perdure_items",) not in connection.execute("SELECT name FROM sqlite_master")


def test_a_worker_gives_the_same_store(here, value):
    value("made:counting", "--input", "{}")
    value("made:waiting", *NEW)
    here("signal", "t", "go")
    here("worker", "made:waiting", "--once")
    assert here("show", "t", "--json").json["values"]["value"] == 2


def test_a_context_has_its_defaults(value):
    assert value("made:toned", "--input", "{}") == "plain"


def test_what_a_factory_opens_stays_open_for_the_run(here):
    done = here("run", "made:managed", *NEW)
    assert '["open", true]' in done.out
    assert "closed True" in done.out


@pytest.mark.parametrize("command", [("run", "--thread", "t"), ("worker", "--once")])
def test_a_factory_makes_the_same_graph_when_the_thread_goes_on(here, value, command):
    value("made:by_tone", *NEW, "--context", '{"tone": "warm"}')
    here("signal", "t", "go")
    here(*command, "made:by_tone")
    thread = here("show", "t", "--json").json
    assert (thread["graph"], thread["values"]["value"][0]) == ("by_tone", "warm")


def test_a_served_thread_keeps_its_config_and_its_name(here, value):
    leave_waiting("agent", tone="dry", run_id="r")
    here("signal", "t", "go")
    assert "Took up 1 run" in here("worker", "agent=made:by_tone", "--once").err
    assert value("agent=made:by_tone", "--thread", "t") == ["dry", "dry"]
    assert value("agent=made:counting", *NEW) == 1
    assert here("show", "t", "--json").json["graph"] == "agent"


def test_a_graph_of_the_project_goes_by_its_name_and_has_its_index(here, value, folder):
    graphs = {"counter": "./made.py:counting", "talker": "./made.py:by_tone"}
    store = {"index": {"embed": "./made.py:embed", "dims": 2}}
    (folder / "langgraph.json").write_text(json.dumps({"graphs": graphs, "store": store}))
    assert value("counter", "--input", "{}") == 1
    with SqliteStore(DB, index={"embed": lambda _: [[1.0, 0.0]], "dims": 2}) as found:
        assert found.search(("visits",), query="any")[0].score == 1
    assert "by itself: perdure worker\n" in here("run", "talker", *NEW).err
    assert here("check", "--json").json["checked"] == 1
    here("signal", "t", "go")
    assert "Took up 1 run" in here("worker", "--once").err
    assert [one["status"] for one in here("threads", "--json").json] == ["done", "done"]
    assert "Did you mean 'counter'?" in here("run", "countr", *NEW).err
    assert "listen" in here("draw", "talker").out


def test_a_factory_that_fails_exits_2_with_its_line(here, folder):
    (folder / "broken").touch()
    for command in (("run", *NEW), ("draw",)):
        refused = here(*command, "made:by_tone")
        assert (refused.code, refused.out) == (2, "")
        assert "KeyError: 'broken' (" in refused.err and "made.py, line" in refused.err
    assert here("run", "app:greet", *NEW).err.endswith("no graph.\n")
    assert here("run", "made:quitting", *NEW).code == 2


def test_ctrl_c_does_not_wait_for_a_factory(start):
    process = start("run", "made:hanging", *NEW)
    assert process.stdout.readline() == b"making\n"
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130


def test_check_holds_each_thread_to_the_graph_of_its_own_config(here, value, folder):
    def problems():
        found = here("check", "made:by_tone", "--json").json["threads"]
        return {one["thread_id"]: one["problems"][0]["kind"] for one in found}

    for tone in ("warm", "gone"):
        context = json.dumps({"tone": tone})
        value("made:by_tone", "--thread", tone, "--input", "{}", "--context", context)
    assert problems() == {}
    (folder / "deployed").touch()
    assert problems() == {"gone": "missing_node"}
    (folder / "broken").touch()
    assert problems() == {"warm": "factory", "gone": "factory"}


def test_check_knows_the_thread_of_a_script_that_called_the_factory(here):
    leave_waiting("own")
    assert here("check", "made:by_tone", "--json").json["checked"] == 1


def test_check_does_not_blame_a_factory_that_lacks_secrets(here, folder):
    leave_waiting("by_tone", api_key="sesame")
    (folder / "broken").touch()
    done = here("check", "made:by_tone", "--json")
    assert (done.code, done.json["checked"], done.json["unmade"]) == (0, 0, {"by_tone": 1})
    assert "Not checked: 1 thread of by_tone" in here("check", "made:by_tone").out


def test_check_does_not_pass_when_its_target_makes_no_graph(here):
    leave_waiting("own")
    assert here("check", "app:greet")[:2] == (2, "")
