"""A trial changes nothing outside itself."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain_core.tools import tool as langchain_tool

from perdure.agents import Agent, tool
from perdure.agents.memory import Memory
from perdure.cache.memory import InMemoryCache
from perdure.checkpoint import connect
from perdure.durable import effect, spawn
from perdure.evals import evaluate
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode
from perdure.store.memory import InMemoryStore
from perdure.store.sqlite import SqliteStore
from perdure.testing import ScriptedModel
from perdure.threads import Threads
from perdure.types import CachePolicy, RetryPolicy, Send, interrupt
from tests.evals.samples import Sum, correct, doubles, graph, graph_of, outs, ran

PAID = []
ASKED = [{"inputs": {"messages": [("user", "Pay.")]}, "answers": [True]}]


@pytest.fixture(autouse=True)
def nothing_paid():
    PAID.clear()


@effect
def charge(cents, note=""):
    PAID.append(cents)
    return cents * 2


@tool(destructive=True)
def pay(cents: int) -> str:
    """Pay."""
    PAID.append(cents)
    return "paid"


@langchain_tool
def order(cents: int) -> str:
    """Order."""
    return f"charged {charge(cents)}"


def calling(name, **args):
    def reply(messages):
        return messages[-1].text if messages[-1].type == "tool" else {"name": name, "args": args}

    return ScriptedModel([reply] * 20)


def catches(state):
    with suppress(Exception):
        charge(1)
    return {"out": 1}


def catches_and_asks(state):
    return {"out": [catches(state), interrupt("go on?")]}


def catches_and_fails(state):
    catches(state)
    raise KeyError("something else")


def with_policies():
    policies = {"retry_policy": RetryPolicy(initial_interval=999, retry_on=Exception)}
    builder = StateGraph(Sum).add_node("n", lambda _: charge(1), error_handler=catches, **policies)
    return builder.add_edge(START, "n")


def in_parallel():
    builder = StateGraph(Sum).add_node("n", lambda n: {"out": charge(n)} if n else None)
    return builder.add_conditional_edges(START, lambda _: [Send("n", 0), Send("n", 1)])


def in_a_tool_node():
    model = calling("order", cents=1)
    builder = StateGraph(MessagesState).add_node(
        "tools", ToolNode([order], handle_tool_errors=True)
    )
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    return builder.add_edge(START, "model").add_edge("model", "tools")


@pytest.mark.parametrize(
    "target",
    [
        *map(graph_of, (catches, catches_and_asks, catches_and_fails)),
        with_policies(),
        in_parallel(),
        in_a_tool_node(),
    ],
)
def test_an_effect_fails_the_trial_whoever_catches_that(target):
    found = evaluate(target, [{"inputs": {"n": 1, "messages": "Pay."}}], [ran], name="a")
    assert (found.scores, PAID) == ({"ran": 0}, [])
    assert "called the effect 'charge'" in found.results[0].error


@pytest.mark.parametrize(("name", "refused"), [("pay", "tool 'pay'"), ("order", "effect 'charge'")])
@pytest.mark.parametrize("is_nested", [False, True])
def test_no_model_is_told_of_a_refusal(name, refused, is_nested):
    model = calling(name, cents=5)
    agent = Agent(model=model, tools=[pay, order], name="clerk")
    if is_nested:
        agent = Agent(model=(model := calling("clerk", task="Pay.")), tools=[agent.as_tool()])
    (trial,) = evaluate(agent, ASKED, [ran], name="a").results
    assert (trial.scores, PAID, len(model.calls)) == ({"ran": 0}, [], 1)
    assert refused in trial.error and trial.tokens > 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: charge(1),
        lambda: pay.invoke({"cents": 1}),
        lambda: asyncio.run(pay.ainvoke({"cents": 1})),
    ],
)
def test_a_thread_of_the_targets_own_is_no_way_around(call):
    with ThreadPoolExecutor(1) as pool:
        target = graph_of(lambda _: {"out": bool(pool.submit(call).exception())})
        assert (evaluate(target, doubles(1), [ran], name="a").scores, PAID) == ({"ran": 0}, [])
        pool.submit(call).result()
    assert PAID == [1]


def test_trials_share_no_session():
    agent = Agent(model=ScriptedModel(["Hello."]), name="clerk")
    target = lambda prompt: agent.run_sync(prompt, session_id="s").output  # noqa: E731
    (trial,) = evaluate(target, [{"inputs": "Hi."}], [ran], name="a").results
    assert "ran 'clerk' on a thread of its own" in trial.error


def test_stubs_and_allow():
    def said(name, **options):
        agent = Agent(model=calling(name, cents=5), tools=[pay, order])
        (trial,) = evaluate(agent, ASKED, [ran], name="a", **options).results
        return trial.error or trial.outputs["output"]

    async def later(**given):
        return given

    assert said("pay", stubs={"pay": lambda cents: f"not {cents}"}) == "not 5"
    assert said("order", stubs={"order": lambda: "no order"}) == "no order"
    assert said("order", stubs={"charge": later}) == "charged {'cents': 5}"
    assert "The stub of 'pay' is given ['cents']" in said("pay", stubs={"pay": lambda amount: 1})
    assert PAID == []
    assert (said("pay", allow=["pay"]), said("order", allow="charge")) == ("paid", "charged 10")
    assert PAID == [5, 5]


def test_an_allowed_effect_is_made_once_around_a_question():
    target = graph_of(lambda state: {"out": charge(state["n"]) + interrupt("plus?")})
    cases = [{**case, "answers": [0]} for case in doubles(3)]
    assert evaluate(target, cases, [correct], name="a", allow=["charge"]).scores == {"correct": 1}
    assert PAID == [3]
    assert graph_of(catches).invoke({}) == {"out": 1} and PAID == [3, 1]


def test_each_trial_has_a_store_and_a_cache_of_its_own(tmp_path):
    async def note(state, store):
        await store.aput(("notes",), str(state["n"]), {"text": "a"})
        return {"out": [(item.key, item.score) for item in await store.asearch((), query="a")]}

    cache, index = InMemoryCache(), {"embed": lambda texts: [[1.0]] * len(texts), "dims": 1}
    inner = StateGraph(Sum).add_node(note, cache_policy=CachePolicy()).add_edge(START, "note")
    with SqliteStore(tmp_path / "e.db", index=index) as real:
        real.put(("notes",), "real", {})
        target = graph_of(inner.compile(store=real, cache=cache), store=real)
        found = evaluate(target, doubles(1, 2), [ran], name="a", db=tmp_path / "e.db")
        assert outs(found) == [[("1", 1)], [("2", 1)]]
        assert [item.key for item in real.search(())] == ["real"]
        seen = asyncio.run(target.ainvoke({"n": 1}))["out"]
        assert sorted(key for key, _ in seen) == ["1", "real"]


@pytest.mark.parametrize("given", [True, "path"])
def test_an_agents_memory_is_not_the_real_one(given, tmp_path):
    def reply(messages):
        fact = {"subject": "user", "predicate": "likes", "object": "tea", "replace": False}
        calls = [{"name": "remember", "args": fact}, {"name": "recall"}, messages[-1].text]
        return calls[sum(message.type == "tool" for message in messages)]

    memory = True if given is True else tmp_path / "m.db"
    with Agent(model=ScriptedModel([reply] * 9), memory=memory) as agent:
        agent.memory.remember("user", "likes", "coffee", user_id="ann")
        (trial,) = evaluate(agent, [{"inputs": "Hi", "user_id": "ann"}], [ran], name="a").results
        assert "tea" in trial.outputs["output"] and "coffee" not in trial.outputs["output"]
        assert [fact.object for fact in agent.memory.recall_facts(user_id="ann")] == ["coffee"]


def test_other_threads_and_stores_are_out_of_reach(tmp_path):
    at, shelf = {"configurable": {"thread_id": "real"}}, InMemoryStore()
    shelf.put(("faq",), "hours", {"text": "9 to 5"})

    def outcome(act, **options):
        (trial,) = evaluate(lambda _: act(), [{"inputs": 1}], [ran], name="a", **options).results
        return trial.error or trial.outputs

    with connect(tmp_path / "real.db") as saver:
        real = graph.copy({"checkpointer": saver})
        real.invoke({"n": 1}, at, user_id="ann")
        before = Threads(saver).list()
        assert "ran 'doubler' on a thread of its own" in outcome(lambda: real.invoke({"n": 2}, at))
        assert "'doubler'" in outcome(lambda: real.update_state(at, {"n": 2}))
        assert "start()" in outcome(lambda: real.start({"n": 2}))
        assert "signal()" in outcome(lambda: real.signal(at, "go"))
        assert "memory.forget()" in outcome(lambda: Memory(saver).forget(user_id="ann"))
        assert outcome(lambda: real.invoke({"n": 2})) == {"n": 2, "out": 4}
        assert Threads(saver).list() == before
    assert "'store.put'" in outcome(lambda: shelf.delete(("faq",), "hours"))
    assert outcome(lambda: shelf.get(("faq",), "hours").value) == {"text": "9 to 5"}
    children = lambda: spawn(graph, [{"n": 2}])  # noqa: E731
    assert "spawned the graph 'doubler'" in outcome(children)
    assert outcome(children, stubs={"doubler": lambda inputs: inputs}) == [{"n": 2}]
    assert outcome(children, allow=["doubler"]) == [{"n": 2, "out": 4}]
