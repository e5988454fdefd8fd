"""`compile(eager=True)`. Branches wait for each other's events, so no test depends on a clock."""

import asyncio
import operator
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest

from benchmarks.processes import until
from perdure.channels import Topic
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import Budget, effect, sleep, wait_for
from perdure.errors import GraphRecursionError, InvalidUpdateError
from perdure.graph import END, START, StateGraph
from perdure.testing import crash_everywhere, replay
from perdure.threads import Threads
from perdure.types import Command, Overwrite, Send, interrupt
from perdure.worker import Worker
from tests.support.graphs import THREAD, say
from tests.threads.conftest import db, stored  # noqa: F401


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    value: object


def wired(edges, schema=State, **nodes):
    """`edges` is such as "a>b b>c a+b>j", where ^ is START. A node says its name by default."""
    builder, pairs = StateGraph(schema), [edge.split(">") for edge in edges.split()]
    for name in sorted({n for pair in pairs for part in pair for n in part.split("+")} - {"^"}):
        builder.add_node(name, nodes.get(name, say(name)), defer=name == "deferred")
    for source, target in pairs:
        builder.add_edge(source.split("+") if "+" in source else source.replace("^", START), target)
    return builder


def after(event, node):
    return lambda state: event.wait(60) and node(state)


def setting(event, node):
    return lambda state: event.set() or node(state)


def sees(name):
    return lambda state: {"log": [f"{name}({' '.join(state['log'])})"]}


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda graph, *args, **options: graph.invoke(*args, **options)
    return lambda graph, *args, **options: asyncio.run(graph.ainvoke(*args, **options))


@pytest.mark.parametrize("saver", [None, InMemorySaver], ids=["unsaved", "saved"])
def test_a_branch_goes_on_beside_its_slow_sibling_and_sees_only_its_own(saver, invoke):
    ahead = threading.Event()
    nodes = {"a": after(ahead, say("a")), "b2": sees("b2"), "b3": setting(ahead, say("b3"))}
    builder = wired("^>a ^>b a>j b>b2 b2>b3 b3>j", **nodes, j=sees("j"))
    log = invoke(builder.compile(saver and saver(), eager=True), {"log": ["in"]}, THREAD)["log"]
    assert log == ["in", "a", "b", "b2(in b)", "b3", "j(in a b b2(in b) b3)"]


@pytest.mark.parametrize("edges", ["a>j b>j", "a+b>j"])
def test_a_meeting_waits_only_for_the_branches_that_can_reach_it(edges, invoke):
    met = threading.Event()
    nodes = {"slow": after(met, say("slow")), "j": setting(met, sees("j")), "deferred": sees("d")}
    builder = wired(f"^>a ^>b ^>slow {edges} a>deferred", **nodes)
    log = invoke(builder.compile(eager=True), {})["log"]
    assert log == ["a", "b", "j(a b)", "slow", "d(a b j(a b) slow)"]


def test_chained_sends_are_a_pipeline_for_each_item(invoke):
    last_is_through, ran = threading.Event(), Counter()

    def stage(name, following):
        def node(item):
            if item == 0 and name == "a":
                assert last_is_through.wait(60)
            if item == 2 and name == "b":
                last_is_through.set()
            return Command(
                update={"log": [f"{name}{item}"]}, goto=[Send(following, item)] * bool(following)
            )

        return node

    builder = StateGraph(State).add_node("a", stage("a", "b"), destinations=["b"])
    builder.add_node("b", stage("b", None)).add_node("sum", lambda _: ran.update(["sum"]))
    builder.add_conditional_edges(START, lambda _: [Send("a", n) for n in range(3)], ["a"])
    graph = builder.add_edge("b", "sum").compile(InMemorySaver(), eager=True)
    assert invoke(graph, {}, THREAD)["log"] == ["a0", "b0", "a1", "b1", "a2", "b2"]
    assert ran == {"sum": 1}
    _, _, fanned, *_ = graph.get_state_history(THREAD)
    assert [task.name for task in fanned.tasks] == ["a", "b"] * 3


def looping(times, **nodes):
    builder = wired("^>loop ^>other", loop=lambda s: {"value": s.get("value", 0) + 1}, **nodes)
    return builder.add_conditional_edges(
        "loop", lambda s: "loop" if s["value"] < times else END, ["loop", END]
    )


def test_a_branch_may_loop_within_the_limits():
    done = threading.Event()
    graph = looping(50, other=after(done, say("other"))).compile(eager=True)
    for chunk in graph.stream({}):
        if chunk == {"loop": {"value": 50}}:
            done.set()
    assert chunk == {"other": {"log": ["other"]}}
    graph = looping(50).compile(InMemorySaver(), eager=True)
    with pytest.raises(GraphRecursionError):
        graph.invoke({}, {**THREAD, "recursion_limit": 10})
    assert graph.get_state(THREAD).values["value"] == 10
    paused = graph.invoke({"value": 0}, THREAD, budget=Budget(steps=5))
    assert paused["__interrupt__"][0].value["kind"] == "budget" and paused["value"] <= 6
    assert graph.invoke(None, THREAD, budget=Budget(steps=99))["value"] == 50


def test_a_key_without_a_reducer_takes_writes_in_a_row_and_none_side_by_side():
    puts = {name: lambda _, name=name: {"value": name} for name in ("a", "a2", "b")}
    assert wired("^>a a>a2 ^>c", **puts).compile(eager=True).invoke({})["value"] == "a2"
    graph = wired("^>a ^>x x>b", **puts).compile(InMemorySaver(), eager=True)
    with pytest.raises(InvalidUpdateError, match="'value': nodes 'a' and 'b'"):
        graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"value": "settled"}, as_node="b")
    assert graph.invoke(None, THREAD) == {"log": ["x"], "value": "settled"}
    resets = wired("^>a a>reset reset>c ^>z", reset=lambda _: {"log": Overwrite(["new"])})
    assert resets.compile(eager=True).invoke({})["log"] == ["new", "c", "z"]


class WithTopic(TypedDict):
    log: Annotated[list, Topic(str)]


def test_shapes_that_cannot_run_this_way_are_refused():
    with pytest.raises(ValueError, match=r"router 'route' of node 'a' does not say"):

        def route(_):
            return END

        wired("^>a").add_conditional_edges("a", route).compile(eager=True)
    with pytest.raises(ValueError, match="key 'log': a Topic"):
        wired("^>a", WithTopic).compile(eager=True)
    with pytest.raises(InvalidUpdateError, match="'a' of an eager graph goes to 'b'"):
        wired("^>a ^>b", a=lambda _: Command(goto="b")).compile(eager=True).invoke({})


def test_a_question_holds_up_no_other_branch_and_nothing_runs_twice(saver, durability):
    ran = Counter()
    nodes = {
        name: lambda _, name=name: ran.update([name]) or {"log": [name]}
        for name in ("a", "b", "b2", "j")
    }
    builder = wired(
        "^>a a>ask ask>j ^>b b>b2 b2>j", **nodes, ask=lambda s: {"log": [interrupt(s["log"])]}
    )
    graph = builder.compile(saver, eager=True)
    paused = graph.invoke({}, THREAD, durability=durability)
    assert (paused["log"], paused["__interrupt__"][0].value) == (["a", "b", "b2"], ["a"])
    assert graph.get_state(THREAD).next == Threads(saver).get("t").next == ("ask",)
    log = graph.invoke(Command(resume="yes"), THREAD, durability=durability)["log"]
    assert (log, set(ran.values())) == (["a", "yes", "b", "b2", "j"], {1})


@pytest.mark.parametrize("way", ["answer", "start"])
def test_a_branch_takes_its_answer_timer_and_signal_while_another_runs(stored, way, durability):  # noqa: F811
    through, paid, threads = threading.Event(), [], Threads(stored)
    pay = effect(lambda: paid.append(1))

    def waits(_):
        pay()
        sleep(0.05)
        return {"log": [wait_for("go"), interrupt("ok?", allowed=["boss"])]}

    nodes = {
        "waits": waits,
        "next": setting(through, say("next")),
        "slow": after(through, say("slow")),
    }
    graph = wired("^>a a>waits waits>next ^>slow", **nodes).compile(stored, eager=True, name="g")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(graph.invoke, {}, THREAD, user_id="ann", durability=durability)
        graph.signal(THREAD, "go", "go")
        assert (
            until(lambda: threads.questions(user_id="boss"))
            and threads.get("t").status == "running"
        )
        if way == "answer":
            threads.answer("t", "yes", user_id="boss")
        else:
            handle = graph.start(Command(resume="yes"), THREAD, user_id="boss")
        assert (running.result(60)["log"], paid) == (["a", "go", "yes", "next", "slow"], [1])
    if way == "start":
        Worker(graph).run_once()
        assert handle.status() == "done"
    assert threads.get("t").status == "done" and graph.get_answers(THREAD)[-1].by == "boss"


@pytest.mark.parametrize("at", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
def test_a_breakpoint_stops_its_branch_and_then_the_run(at):
    graph = wired("^>a a>b b>c ^>x x>y").compile(InMemorySaver(), eager=True, **at)
    assert graph.invoke({}, THREAD)["log"] == ["a", "x", "y"]
    assert graph.get_state(THREAD).next == ("b",)
    assert graph.invoke(None, THREAD)["log"] == ["a", "x", "y", "b", "c"]


def test_new_input_and_an_edit_keep_what_the_branches_have_finished():
    pay = effect(lambda: "paid")
    nodes = {
        "ask": lambda _: {"log": [interrupt("?")]},
        "pays": lambda _: pay() and interrupt("?") and None,
    }
    graph = wired("^>a a>ask ^>b b>b2", **nodes).compile(InMemorySaver(), eager=True)
    graph.invoke({}, THREAD)
    assert graph.invoke({"log": ["again"]}, THREAD)["log"] == [
        "a",
        "b",
        "b2",
        "again",
        "a",
        "b",
        "b2",
    ]
    graph.update_state(THREAD, {"log": ["edited"]}, as_node="ask")
    assert graph.invoke(None, THREAD)["log"][-4:] == ["a", "b", "b2", "edited"]

    graph = wired("^>a a>pays ^>b", **nodes).compile(InMemorySaver(), eager=True)
    graph.invoke({}, THREAD)
    with pytest.raises(InvalidUpdateError, match="'pays' is under way"):
        graph.update_state(THREAD, {"log": ["edited"]}, as_node="b")


def test_a_failed_branch_goes_on_from_its_last_node(invoke):
    ran, b_is_through = Counter(), threading.Event()

    def flaky(_):
        if ran.update(["flaky"]) or ran["flaky"] == 1:
            raise ConnectionError
        return {"log": ["flaky"]}

    nodes = {"a": lambda _: ran.update(["a"]), "flaky": after(b_is_through, flaky)}
    builder = wired("^>a a>flaky ^>b", **nodes, b=setting(b_is_through, say("b")))
    graph = builder.compile(InMemorySaver(), eager=True)
    with pytest.raises(ConnectionError):
        invoke(graph, {}, THREAD)
    assert (invoke(graph, None, THREAD)["log"], ran["a"]) == (["flaky", "b"], 1)


def random_graph(seed, dawdle, paid):
    """Each node says a digest of what it saw, so any change of a view or an order shows."""
    rng, builder = random.Random(seed), StateGraph(State)
    names, pay = [f"n{n}" for n in range(rng.randint(3, 7))], effect(paid.append, on_unknown="ask")

    def node(name, sends, back):
        def work(state):
            dawdle()
            pay(word := f"{name}.{random.Random(repr(state['log'])).randrange(10**6)}")
            goto = [Send(to, {"log": [*state["log"], word, n]}) for n, to in enumerate(sends)]
            loops = back and sum(str(one).startswith(name) for one in state["log"]) < 1
            return Command(update={"log": [word]}, goto=goto + [back] * bool(loops))

        return work

    for n, name in enumerate(names):
        later = names[n + 1 :]
        sends = rng.choices(later, k=rng.choice([0, 0, 0, 2])) if later else []
        back = rng.choice(names[: n + 1]) if rng.random() < 0.2 else None
        options = {"destinations": {*sends, *[back] * bool(back)}, "defer": rng.random() < 0.1}
        builder.add_node(name, node(name, sends, back), **options)
    for name in names[: rng.randint(2, 3)]:
        builder.add_edge(START, name)
    for n, name in enumerate(names[1:], 1):
        sources = rng.sample(names[:n], min(n, rng.choice([0, 1, 1, 2])))
        for source in [sources] if len(sources) > 1 and rng.random() < 0.5 else sources:
            builder.add_edge(source, name)
    return builder


@pytest.mark.parametrize("seed", range(25))
def test_the_result_of_a_random_graph_does_not_depend_on_timing(seed):
    rng, logs = random.Random(seed), []
    for limit in (1, None, None):
        builder = random_graph(seed, lambda: time.sleep(rng.random() / 250), paid := [])
        graph = builder.compile(InMemorySaver(), eager=True, record=True)
        logs.append(graph.invoke({}, {**THREAD, "max_concurrency": limit})["log"])
        assert sorted(paid) == sorted(logs[-1])
    assert logs[0] == logs[1] == logs[2]
    replay(graph, graph.checkpointer).check()


@pytest.mark.parametrize("seed", [5])
def test_a_random_graph_survives_a_crash_anywhere(seed):
    def make(saver):
        builder = random_graph(seed, lambda: None, paid := [])
        return builder.compile(saver, eager=True), lambda: sorted(paid)

    assert crash_everywhere(make, {}) > 10
