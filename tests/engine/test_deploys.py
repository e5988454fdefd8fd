"""New code meets the threads of old code."""

from typing import TypedDict

import pytest

from perdure.durable import effect, sleep
from perdure.errors import GraphChangedError
from perdure.graph import START, MessagesState
from perdure.testing import FakeClock, ScriptedModel
from perdure.types import Command, Send, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, Slot, beside, chain, say


class Dollars(TypedDict):
    dollars: int


class Cents(TypedDict):
    cents: int


def ask(_):
    return {"log": [interrupt("?")]}


def to_cents(values):
    return {"cents": values["dollars"] * 100}


def test_a_removed_node_is_an_error_and_the_thread_is_kept(saver):
    old = chain(Log, review=ask).compile(saver)
    old.invoke({}, THREAD)
    with pytest.raises(GraphChangedError, match=r"'review'.*renamed="):
        chain(Log, approve=ask).compile(saver).invoke(Command(resume=1), THREAD)
    assert old.invoke(Command(resume=1), THREAD) == {"log": [1]}


def test_a_renamed_node_keeps_its_questions_effects_and_subgraph(saver):
    done = []
    note = effect(done.append, name="note")
    inner = chain(Log, first=lambda _: done.append("first"), ask=ask).compile()

    def node(state):
        note("effect")
        return inner.invoke(state)

    (asked,) = chain(Log, review=node).compile(saver).invoke({}, THREAD)["__interrupt__"]
    renamed = {"review": "check", "check": "approve"}
    new = chain(Log, approve=node, end=say("end")).compile(saver, renamed=renamed)
    state = new.get_state(THREAD, subgraphs=True)
    assert (state.next, state.tasks[0].state.next) == (("approve",), ("ask",))
    assert new.invoke(Command(resume={asked.id: "yes"}), THREAD) == {"log": ["yes", "end"]}
    assert done == ["effect", "first"]


@pytest.mark.parametrize("paused", [False, True])
def test_a_renamed_node_keeps_the_state_of_its_subgraphs(saver, paused):
    def build(outer, inner, renamed=None, within=None):
        def count(state):
            return {"log": [interrupt("?") if paused and len(state["log"]) == 1 else "x"]}

        counter = chain(Log, count=count).compile(True)
        middle = chain(Slot, **{inner: lambda _: {"value": len(counter.invoke({})["log"])}})
        return chain(Slot, **{outer: middle.compile(renamed=within)}).compile(
            saver, renamed=renamed
        )

    old, new = build("a", "b"), build("x", "y", {"a": "x"}, {"b": "y"})
    old.invoke({}, THREAD)
    old.invoke({}, THREAD)
    if paused:
        assert new.invoke(Command(resume=1), THREAD) == {"value": 2}
    assert [new.invoke({}, THREAD)["value"] for _ in "ab"] == [3, 4]
    assert build("x", "y").invoke({}, THREAD) == {"value": 5}


def test_renaming_reaches_sends_joins_and_the_choices_of_finished_tasks(saver):
    def build(early, sent, chosen, **options):
        builder = chain(Log, **{early: say("early")})
        builder.add_node(sent, ask).add_node(chosen, say("chosen")).add_node("end", say("end"))
        builder.add_node("pick", lambda _: Command(goto=chosen)).add_edge([early, sent], "end")
        builder.add_conditional_edges(early, lambda _: [Send(sent, {}), "pick"])
        return builder.compile(saver, **options)

    build("a", "b", "c").invoke({}, THREAD)
    new = build("x", "y", "z", renamed={"a": "x", "b": "y", "c": "z"})
    assert new.invoke(Command(resume=1), THREAD) == {"log": ["early", 1, "end", "chosen"]}


def test_a_worker_takes_an_unnamed_graphs_threads_after_a_renaming(saver):
    with FakeClock() as clock:
        chain(Log, nap=lambda _: sleep(5) and None).compile(saver).invoke({}, THREAD)
        clock.advance(5)
        new = chain(Log, rest=say("woke")).compile(saver, renamed={"nap": "rest"})
        assert Worker(new).run_once() == 1


def test_a_migration_applies_once_and_includes_finished_writes(saver):
    wait = {"wait": lambda _: interrupt("?") and None, "bill": lambda _: {"dollars": 7}}
    beside(Dollars, **wait).compile(saver, version="1").invoke({"dollars": 5}, THREAD)
    twice = {"wait": lambda s: interrupt("?") and interrupt(s) and None, "bill": pytest.fail}
    new = beside(Cents, **twice).compile(saver, version="2", migrations={"1": to_cents})
    assert new.get_state(THREAD).values == {"cents": 700}
    assert new.invoke(Command(resume=1), THREAD)["__interrupt__"][0].value == {"cents": 700}
    assert new.invoke(Command(resume=1), THREAD) == {"cents": 700}
    assert new.get_state(THREAD).values == {"cents": 700}
    versions = [state.metadata["graph_version"] for state in new.get_state_history(THREAD)]
    assert versions == ["2", "1", "1"]


@pytest.mark.parametrize(
    ("stored", "listed", "expected"),
    [
        ("1", ["9", "1", "2"], ["1", "2", "9"]),
        ("3", ["1", "2", "9"], ["9"]),
        (None, [None, "2"], [None, "2"]),
        (None, ["2"], []),
        ("beta", ["alpha", "beta", "gamma"], ["beta", "gamma"]),
        ("11", ["1", "11"], ["11"]),
    ],
)
def test_migrations_chain_from_the_threads_version(saver, stored, listed, expected):
    builder = chain(Slot, a=lambda state: state)
    builder.compile(saver, version=stored).invoke({"value": []}, THREAD)
    migrations = {v: lambda values, v=v: {"value": [*values["value"], v]} for v in listed}
    graph = builder.compile(saver, version="10", migrations=migrations)
    assert graph.invoke({}, THREAD) == graph.invoke({}, THREAD) == {"value": expected}


def test_older_code_reads_a_newer_thread_but_does_not_run_it(saver):
    builder = chain(Log, ask=ask)
    builder.compile(saver, version="10").invoke({}, THREAD)
    old = builder.compile(saver, version="9")
    assert old.get_state(THREAD).next == ("ask",)
    for input in ({}, Command(resume=1)):
        with pytest.raises(GraphChangedError, match="version '10'"):
            old.invoke(input, THREAD)


@pytest.mark.parametrize("migration", [to_cents, lambda values: None])
def test_a_failing_migration_changes_nothing(saver, migration):
    builder = chain(Log, ask=ask)
    builder.compile(saver, version="1").invoke({}, THREAD)
    new = builder.compile(saver, version="2", migrations={"1": migration})
    with pytest.raises(GraphChangedError, match="from version '1'"):
        new.invoke(Command(resume=1), THREAD)
    assert builder.compile(saver, version="1").get_state(THREAD).interrupts


@pytest.mark.parametrize(
    "options",
    [
        {"migrations": {"1": to_cents}},
        {"version": "1", "migrations": {"1": to_cents}},
        {"renamed": {"old": "nowhere"}},
        {"renamed": {"ask": START}},
        {"renamed": {"p": "q", "q": "p"}},
    ],
)
def test_contradictory_options_are_refused(options):
    with pytest.raises(ValueError, match=r"migrations|renamed"):
        chain(Log, ask=ask).compile(**options)


def test_a_run_records_its_version_and_models_beside_the_users_metadata(saver):
    large, small = (
        ScriptedModel(["a"], model_name="large"),
        ScriptedModel(["b"], model_name="small"),
    )

    def reply(state):
        if len(state["messages"]) == 1:
            effect(large.invoke)("plan")
            interrupt("?")
            small.invoke("write")

    graph = chain(MessagesState, reply=reply).compile(saver, version="7")
    config = {**THREAD, "metadata": {"prompt": "v3"}}
    graph.invoke({"messages": ["hi"]}, config)
    graph.invoke(Command(resume=1), config)
    recorded = {"prompt": "v3", "graph_version": "7", "models": ["large", "small"]}
    assert graph.get_state(THREAD).metadata.items() >= recorded.items()
    graph.invoke({"messages": ["again"]}, config)
    assert "models" not in graph.get_state(THREAD).metadata
