"""Imports of databases that the real LangGraph writes here."""

import operator
import os
import random
import sqlite3
import time
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver as TheirPostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer as TheirEncryption
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer as TheirSerializer
from langgraph.checkpoint.sqlite import SqliteSaver as TheirSqliteSaver

from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.compat.importer import import_database
from perdure.durable import Encryption
from perdure.errors import NotADatabaseError
from perdure.types import Command
from tests.storage.kit import sql, stored_bytes
from tests.support.driving import Driver, plain
from tests.support.graphs import THREAD, Log
from tests.support.random_graphs import Graph, Node, library, random_graph

pytestmark = pytest.mark.filterwarnings("ignore:.*(holds LangGraph's|create_react_agent)")


@contextmanager
def theirs(where, serde=None):
    if where.startswith("postgresql://"):
        with TheirPostgresSaver.from_conn_string(where) as saver:
            saver.setup()
            saver.serde = serde or saver.serde
            yield saver
    else:
        with closing(sqlite3.connect(where, check_same_thread=False)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            yield TheirSqliteSaver(connection, serde=serde)


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "langgraph.db")


@pytest.fixture(params=["sqlite", "postgres"])
def source(request, file):
    on_sqlite = request.param == "sqlite"
    return file if on_sqlite else request.getfixturevalue("postgres_server").database()


def imported(source, *graphs, into=None):
    saver = into or InMemorySaver()
    assert import_database(source, saver, graphs).failed == {}
    return saver


def moves_over(source, description, calls, durability="sync", alter=None):
    """Makes `calls` calls on LangGraph, and the rest here. A twin makes them all here.

    Returns False if the libraries themselves disagree before the import.
    """
    twin = Driver("perdure", description, InMemorySaver())
    with theirs(source) as saver:
        saver.delete_thread("t")
        there = Driver("langgraph", description, saver, durability)
        for _ in range(calls):
            if there.proceed() != twin.proceed() or sorted(there.work) != sorted(twin.work):
                return False
        past, asked = there.history(), there.waiting()
    if alter:
        alter(source)
    here = Driver("perdure", description, imported(source), durability)
    here.work, here.broken = there.work, there.broken
    ours = here.history()
    assert [shot.config for shot in ours] == [shot.config for shot in past]
    assert [shot.parent_config for shot in ours] == [shot.parent_config for shot in past]
    assert [(s.values, s.created_at) for s in ours] == [(s.values, s.created_at) for s in past]
    assert plain(here.now())[:2] == plain(twin.now())[:2]
    assert [one.value for one in here.waiting()] == [one.value for one in twin.waiting()]
    ids = {one.value: one.id for one in asked}
    assert all(one.id == ids.get(one.value, one.id) for one in here.waiting())
    for _ in range(5):
        assert here.proceed() == twin.proceed()
        assert plain(here.now())[:2] == plain(twin.now())[:2]
        assert sorted(here.work) == sorted(twin.work)
    return True


ASKS = Graph((Node("aa", edges=("ab",)), Node("ab", asks=2), Node("ac")), entries=("ac",))
SHAPES = {
    "a node that asks twice": Graph((Node("a", asks=2), Node("b")), entries=("b",)),
    "sends": Graph((Node("a", sends=("b", "b", "c")), Node("b", asks=1), Node("c"))),
    "a half-filled join": Graph(
        (Node("a", edges=("c",)), Node("b"), Node("c", asks=1), Node("d", asks=1)),
        entries=("b",),
        joins=((("b", "c"), "d"),),
    ),
    "a deferred node": Graph(
        (Node("a", edges=("b", "c")), Node("b", asks=1), Node("c", defer=True, asks=1))
    ),
    "breakpoints": Graph(
        (Node("a", edges=("b",)), Node("b", edges=("c",)), Node("c")), before=("b",), after=("b",)
    ),
    "an error": Graph((Node("a", asks=1, breaks=True, edges=("b",)), Node("b"))),
    "tasks": Graph((Node("a", children=(0, 2, 0), asks=1),)),
    "an error after tasks": Graph((Node("a", children=(0, 0), breaks=True),)),
    "a subgraph": Graph((Node("a", graph=ASKS), Node("b")), entries=("b",)),
    "a called subgraph": Graph((Node("a", graph=ASKS, wraps=True, children=(0,)),)),
    "a lasting subgraph": Graph(
        (
            Node(
                "a", graph=Graph((Node("aa", edges=("ab",)), Node("ab", asks=1)), checkpointer=True)
            ),
        )
    ),
    "a breakpoint in a subgraph": Graph(
        (Node("a", graph=Graph((Node("aa", edges=("ab",)), Node("ab")), before=("ab",))),)
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_thread_goes_on_here_from_wherever_it_paused_there(file, shape):
    for calls in (1, 2, 3):
        assert moves_over(file, SHAPES[shape], calls)


def test_every_kind_of_pause_moves_over_from_postgres(postgres_server):
    url = postgres_server.database()
    for description in SHAPES.values():
        assert moves_over(url, description, 1)


@pytest.mark.parametrize("shape", ["sends", "a subgraph", "a lasting subgraph"])
def test_threads_written_only_at_exit_go_on(file, shape):
    for calls in (1, 2, 3):
        assert moves_over(file, SHAPES[shape], calls, "exit")


def drop_paths(file):
    sql(file, "ALTER TABLE writes DROP COLUMN task_path")


@pytest.mark.parametrize("shape", ["sends", "a half-filled join", "a subgraph"])
def test_a_database_without_task_paths_is_matched_by_task_ids(file, shape):
    assert moves_over(file, SHAPES[shape], 2, alter=drop_paths)


def test_sends_are_found_in_the_format_before_they_had_a_channel(file):
    def downgrade(_):
        serde = TheirSerializer()
        for id, content in sql(file, "SELECT checkpoint_id, checkpoint FROM checkpoints"):
            whole = serde.loads_typed(("msgpack", content))
            whole.update(v=3, pending_sends=whole["channel_values"].pop("__pregel_tasks", []))
            put = "UPDATE checkpoints SET checkpoint = ? WHERE checkpoint_id = ?"
            sql(file, put, serde.dumps_typed(whole)[1], id)

    assert moves_over(file, SHAPES["sends"], 1, alter=downgrade)


def test_random_graphs_go_on_here(file):
    seeds, compared = range(int(os.environ.get("IMPORT_SEEDS", 12))), 0
    for seed in seeds:
        rng = random.Random(seed)
        description = random_graph(rng)
        if not description.unsaved():
            print(description)  # shown if it fails
            compared += moves_over(file, description, rng.randint(1, 4))
    assert compared > len(seeds) / 2


def test_a_question_in_a_subgraph_without_checkpoints_takes_its_answer(file):
    unsaved = Graph((Node("aa", asks=1),), checkpointer=False)
    assert moves_over(file, Graph((Node("a", graph=unsaved),)), 1, "async")


def test_a_thread_that_was_running_there_keeps_what_had_finished(file):
    saver, ran = InMemorySaver(), []

    def build(package, checkpointer, midway):
        lib = library(package)
        step = lib.task(name="step")(lambda word: ran.append(word) or word)
        inner = lib.StateGraph(Log).add_edge(lib.START, "x").add_edge("x", "y")
        inner.add_node("x", lambda _: ran.append("x") or {"log": ["x"]})
        inner.add_node("y", lambda _: {"log": [step("y").result(), midway()]})
        called = lib.task(name="call")(lambda given: inner.compile().invoke(given))
        outer = lib.StateGraph(Log).add_node("a", lambda _: called({}).result())
        return outer.add_edge(lib.START, "a").compile(checkpointer)

    def midway():
        while not sql(file, "SELECT 1 FROM writes WHERE channel = '__return__'"):
            time.sleep(0.01)  # LangGraph stores a task's result in the background
        imported(file, into=saver)

    with theirs(file) as langgraph:
        build("langgraph", langgraph, midway).invoke({}, THREAD, durability="sync")
    assert build("perdure", saver, lambda: "z").invoke(None, THREAD) == {"log": ["x", "y", "z"]}
    assert ran == ["x", "y"]


def test_forks_and_subgraph_histories_are_kept_and_can_be_replayed(source):
    description = Graph((Node("a", edges=("b",)), Node("b", graph=Graph((Node("ba"),)))))
    with theirs(source) as saver:
        there = Driver("langgraph", description, saver)
        there.proceed()
        edit = there.graph.update_state(there.history()[1].config, {"log": ["edit"]}, as_node="a")
        there.call(None, edit)
        past = there.history()
        inner = [s.values for s in there.graph.get_state_history(past[1].tasks[0].state)]
    here = Driver("perdure", description, imported(source))
    ours = here.history()
    assert [(*plain(s), s.parent_config) for s in ours] == [
        (*plain(s), s.parent_config) for s in past
    ]
    assert [s.values for s in here.graph.get_state_history(ours[1].tasks[0].state)] == inner
    here.call(None, ours[3].config)
    assert here.now().values == past[2].values


def workflow(package, saver, ran):
    lib, entrypoint = library(package), import_module(f"{package}.func").entrypoint

    @lib.task
    def fetch(n):
        ran.append(n)
        return n * 2

    @lib.task
    def review(n):
        return [fetch(n).result(), lib.interrupt("first"), lib.interrupt("second")]

    @entrypoint(checkpointer=saver)
    def main(n, previous=None):
        return [previous, fetch(n).result(), review(n + 1).result()]

    return main


def pause_workflow(source, ran):
    with theirs(source) as saver:
        flow = workflow("langgraph", saver, ran)
        flow.invoke(1, THREAD)
        return flow.invoke(library("langgraph").Command(resume="a"), THREAD)["__interrupt__"]


def test_an_entrypoint_keeps_its_tasks_results_and_its_answers(source):
    ran = []
    [asked] = pause_workflow(source, ran)
    flow = workflow("perdure", imported(source), ran)
    assert flow.invoke(None, THREAD)["__interrupt__"][0].id == asked.id
    assert flow.invoke(Command(resume={asked.id: "b"}), THREAD) == [None, 2, [4, "a", "b"]]
    assert ran == [1, 2]


def test_without_task_paths_an_entrypoint_needs_its_graph(file):
    ran, saver = [], InMemorySaver()
    pause_workflow(file, ran)
    drop_paths(file)
    assert "TARGET" in import_database(file, saver).failed["t"]
    flow = workflow("perdure", saver, ran)
    imported(file, flow, into=saver)
    assert flow.invoke(Command(resume="b"), THREAD) == [None, 2, [4, "a", "b"]]
    assert ran == [1, 2]


def tool_graph(package, saver, paid, asks):
    lib = library(package)

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        paid.append((amount, *(lib.interrupt(f"pay {amount}? {n}") for n in range(asks))))
        return "paid"

    builder = lib.StateGraph(import_module(f"{package}.graph").MessagesState)
    builder.add_node("tools", import_module(f"{package}.prebuilt").ToolNode([pay]))
    return builder.add_edge(lib.START, "tools").compile(saver)


def calling(*amounts):
    calls = [{"name": "pay", "args": {"amount": n}, "id": f"c{n}"} for n in amounts]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def test_a_tool_that_asked_twice_gets_both_answers(source):
    paid = []
    with theirs(source) as saver:
        graph = tool_graph("langgraph", saver, paid, 2)
        graph.invoke(calling(5), THREAD)
        [asked] = graph.invoke(library("langgraph").Command(resume="a"), THREAD)["__interrupt__"]
    graph = tool_graph("perdure", imported(source), paid, 2)
    messages = graph.invoke(Command(resume={asked.id: "b"}), THREAD)["messages"]
    assert (paid, [m.type for m in messages]) == ([(5, "a", "b")], ["ai", "tool"])


def test_of_parallel_tool_calls_only_the_one_that_asked_gets_the_answer(file):
    paid = []
    with theirs(file) as saver:
        paused = tool_graph("langgraph", saver, paid, 1).invoke(calling(5, 7), THREAD)
    assert [one.value for one in paused["__interrupt__"]] == ["pay 5? 0"]
    graph = tool_graph("perdure", imported(file), paid, 1)
    [asked] = graph.invoke(Command(resume="yes"), THREAD)["__interrupt__"]
    assert (paid, asked.value) == ([(5, "yes")], "pay 7? 0")


def test_an_error_handlers_result_and_an_input_command_are_kept(file):
    def build(package, saver, ran):
        lib = library(package)

        def fail(_):
            ran.append("fail")
            raise ValueError

        builder = lib.StateGraph(Log)
        builder.add_node(
            "fail", fail, error_handler=lambda _: ran.append("fix") or {"log": ["fix"]}
        )
        builder.add_node("ask", lambda _: {"log": [lib.interrupt("?")]})
        return builder.add_edge(lib.START, "fail").add_edge(lib.START, "ask").compile(saver)

    ran = []
    with theirs(file) as saver:
        graph = build("langgraph", saver, ran)
        for given in ({}, library("langgraph").Command(update={"log": ["given"]})):
            with suppress(ValueError):
                graph.invoke(given, THREAD)
    ran.clear()
    graph = build("perdure", imported(file), ran)
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["given", "yes", "fix"]}
    assert ran == []


def counting(package, saver):
    lib = library(package)
    channel = import_module(f"{package}.channels").DeltaChannel(
        lambda old, writes: old + [x for write in writes for x in write], snapshot_frequency=3
    )
    builder = lib.StateGraph(TypedDict("State", {"log": Annotated[list, channel]}))
    builder.add_node("a", lambda state: {"log": [len(state["log"])]})
    return builder.add_edge(lib.START, "a").compile(saver)


def test_delta_channels_are_worked_out_with_the_graphs_reducer(source, durability):
    with theirs(source) as saver:
        graph = counting("langgraph", saver)
        for turn in range(4):
            graph.invoke({"log": [f"turn {turn}"]}, THREAD, durability=durability)
        old = list(graph.get_state_history(THREAD))[2]
        graph.invoke({"log": ["fork"]}, old.config, durability=durability)
        graph.update_state(THREAD, {"log": ["edit"]}, as_node="a")
        past = [s.values for s in graph.get_state_history(THREAD) if "source" in s.metadata]
    saver = InMemorySaver()
    assert "'log' is a DeltaChannel" in import_database(source, saver).failed["t"]
    graph = counting("perdure", saver)
    imported(source, graph, into=saver)
    assert [shot.values for shot in graph.get_state_history(THREAD)] == past


def chat(package, saver):
    lib = library(package)
    builder = lib.StateGraph(TypedDict("State", {"log": Annotated[list, operator.add]}))
    builder.add_node("a", lambda _: {"log": ["reply"]})
    return builder.add_edge(lib.START, "a").compile(saver)


def say_there(source, thread_id, *words, serde=None):
    with theirs(source, serde) as saver:
        for word in words:
            chat("langgraph", saver).invoke({"log": [word]}, at(thread_id), durability="sync")


def at(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def said(saver, thread_id):
    return chat("perdure", saver).get_state(at(thread_id)).values.get("log", [])[::2]


def test_history_is_stored_as_deltas_and_the_source_is_only_read(file, tmp_path):
    say_there(file, "t", *(os.urandom(1000) for _ in range(40)))
    before = (tmp_path / "langgraph.db").read_bytes()
    with connect(tmp_path / "ours.db") as saver:
        imported(file, into=saver)
    assert stored_bytes(tmp_path / "ours.db") < 3.5 * 40_000 < len(before) / 10
    assert (tmp_path / "langgraph.db").read_bytes() == before


def test_a_rerun_brings_what_is_new_and_never_overwrites_newer_work(file, saver):
    source = file
    for name in ("same", "there", "here", "both"):
        say_there(source, name, 1)
    chat("perdure", saver).invoke({"log": ["ours"]}, at("clash"))
    assert import_database(source, saver).imported == 4
    for name in ("there", "both", "new", "clash"):
        say_there(source, name, 2)
    for name in ("here", "both"):
        chat("perdure", saver).invoke({"log": [3]}, at(name))
    report = import_database(source, saver)
    assert (report.imported, report.updated, report.unchanged) == (1, 1, 1)
    assert (report.kept, list(report.failed)) == (["both", "here"], ["clash"])
    names = ("same", "there", "here", "both", "new", "clash")
    assert [said(saver, name) for name in names] == [[1], [1, 2], [1, 3], [1, 3], [2], ["ours"]]


def test_a_rerun_sees_an_answer_that_added_no_checkpoint(file, saver):
    with theirs(file) as langgraph:
        there = Driver("langgraph", SHAPES["a node that asks twice"], langgraph)
        for _ in range(3):
            there.proceed()
            here = Driver("perdure", SHAPES["a node that asks twice"], imported(file, into=saver))
            assert [one.id for one in here.waiting()] == [one.id for one in there.waiting()]
        assert here.now().values == there.now().values


def test_source_and_target_may_be_one_database(source):
    say_there(source, "t", 1)
    with connect(source) as saver:
        assert said(imported(source, into=saver), "t") == [1]
    say_there(source, "t", 2)


def test_threads_that_cannot_be_converted_are_named_and_leave_nothing(file):
    say_there(file, "pickled", 1, range(3), serde=TheirSerializer(pickle_fallback=True))
    for name in ("cut", "good", "x" * 600):
        say_there(file, name, 1, 2)
    sql(file, "UPDATE writes SET value = substr(value, 1, 1) WHERE thread_id = 'cut'")
    saver = InMemorySaver()
    failed = import_database(file, saver).failed
    assert list(failed) == ["cut", "pickled", "x" * 600]
    assert "pickle" in failed["pickled"]
    assert [info.thread_id for info in saver._log.threads()] == ["good"]


def test_an_encrypted_source_needs_its_key(source, monkeypatch):
    say_there(source, "t", "word", serde=TheirEncryption.from_pycryptodome_aes(key=b"k" * 16))
    saver = InMemorySaver(serde=Encryption(Encryption.new_key()))
    monkeypatch.delenv("LANGGRAPH_AES_KEY", raising=False)
    assert "LANGGRAPH_AES_KEY" in import_database(source, saver).failed["t"]
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "w" * 16)
    assert "does not decrypt" in import_database(source, saver).failed["t"]
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    assert said(imported(source, into=saver), "t") == ["word"]


def test_an_encrypted_thread_is_stored_in_clear_only_on_request(file, tmp_path, monkeypatch):
    say_there(file, "t", "word", serde=TheirEncryption.from_pycryptodome_aes(key=b"k" * 16))
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    with connect(tmp_path / "t.db") as saver:
        assert "its copy would not be" in import_database(file, saver).failed["t"]
        assert list(saver.list(None)) == []
        assert import_database(file, saver, decrypt=True).imported == 1
        assert said(saver, "t") == ["word"]


def test_a_thread_that_fits_two_graphs_is_given_to_neither(file):
    say_there(file, "t", "word")
    first, second = (chat("perdure", None).builder.compile(name=name) for name in "ab")
    assert imported(file, first, second)._log.thread("t").graph == ""
    assert imported(file, second, second)._log.thread("t").graph == "b"


def test_a_database_that_is_not_langgraphs_is_refused(file):
    sql(file, "CREATE TABLE other (a)")
    with pytest.raises(NotADatabaseError, match="neither LangGraph's checkpoints"):
        import_database(file, InMemorySaver())
    sql(file, "CREATE TABLE checkpoints (a)")
    with pytest.raises(NotADatabaseError, match="not that of LangGraph's"):
        import_database(file, InMemorySaver())


def test_one_thread_and_one_graph_need_no_list_around_them(tmp_path):
    def build(package, saver):
        lib = library(package)
        builder = lib.StateGraph(Log).add_node("a", lambda _: {"log": [1]})
        return builder.add_edge(lib.START, "a").compile(saver)

    with theirs(file := str(tmp_path / "theirs.db")) as langgraph:
        build("langgraph", langgraph).invoke({}, {"configurable": {"thread_id": "ab"}})
    report = import_database(file, InMemorySaver(), build("perdure", None), threads="ab")
    assert (report.imported, report.failed) == (1, {})
