import asyncio
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage

from perdure._threads import diagnosis
from perdure.checkpoint import connect
from perdure.durable import Budget
from perdure.errors import UnknownInterruptError, UnknownPriceError
from perdure.func import entrypoint, task
from perdure.graph import MessagesState
from perdure.prebuilt import create_react_agent
from perdure.testing import FakeClock, ScriptedModel
from perdure.types import Command, interrupt
from tests.support.graphs import THREAD, Log, Slot, chain, say

USAGE = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}


def forever(schema, node):
    return chain(schema, again=node).add_edge("again", "again")


def model(name="scripted"):
    return ScriptedModel([AIMessage("hm", usage_metadata=USAGE)] * 50, model_name=name)


def talker(chat):
    return forever(MessagesState, lambda state: {"messages": [chat.invoke(state["messages"])]})


def spent(result):
    (asked,) = result["__interrupt__"]
    assert asked.value["kind"] == "budget"
    return asked.value["limit"], asked.value["used"]


def test_a_spent_budget_pauses_and_a_larger_one_goes_on(saver, durability):
    graph = forever(Log, say("x")).compile(saver, budget=Budget(steps=3))
    assert spent(graph.invoke({}, THREAD, durability=durability)) == ("steps", 3)
    assert graph.get_state(THREAD).interrupts[0].value["used"] == 3
    assert graph.invoke(None, THREAD)["log"] == ["x"] * 3
    with pytest.raises(UnknownInterruptError, match="budget="):
        graph.invoke(Command(resume="go on"), THREAD)
    assert graph.invoke(None, THREAD, budget=Budget(steps=5))["log"] == ["x"] * 5
    assert graph.invoke({}, THREAD)["log"] == ["x"] * 8  # new input, new count


def test_a_budget_needs_no_checkpointer():
    assert spent(forever(Log, say("x")).compile().invoke({}, budget=Budget(steps=2)))[1] == 2


def test_a_calls_budget_and_its_count_outlast_a_pause_and_an_error(saver):
    def node(state):
        if len(state["log"]) == 1 and interrupt("?") == "fail":
            raise ValueError
        return {"log": ["x"]}

    graph = forever(Log, node).compile(saver)
    graph.invoke({}, THREAD, budget=Budget(steps=4))
    with suppress(ValueError):
        graph.invoke(Command(resume="fail"), THREAD)
    assert graph.invoke(Command(resume="go"), THREAD)["log"] == ["x"] * 4


@pytest.mark.parametrize("where", ["outer", "inner"])
def test_a_budget_covers_subgraphs(saver, where):
    budgets = {where: Budget(steps=3)}
    steps = []
    inner = forever(Log, lambda _: steps.append(1)).compile(budget=budgets.get("inner"))
    graph = chain(Log, inner=inner).compile(saver, budget=budgets.get("outer"))
    assert spent(graph.invoke({}, THREAD)) == ("steps", 3)
    graph.invoke(None, THREAD, budget=Budget(steps=5))
    assert len(steps) == 5


def test_a_subgraphs_budget_holds_under_a_larger_one_and_counts_its_own_use(saver):
    steps = []
    inner = forever(Log, lambda _: steps.append(1)).compile(budget=Budget(steps=3))
    graph = chain(Log, first=say("x"), inner=inner).compile(saver)
    for input, budget in (({}, Budget(steps=9)), (None, None), (None, Budget(steps=9))):
        assert spent(graph.invoke(input, THREAD, budget=budget)) == ("steps", 3)
        assert len(steps) == 3
    assert spent(graph.invoke(None, THREAD, budget=Budget(steps=6))) == ("steps", 6)
    assert len(steps) == 5


@pytest.mark.parametrize("priced", ["inner", "outer"])
def test_an_outer_budget_holds_in_a_subgraph_that_limits_something_else(priced):
    prices = {priced: {"scripted": (1000, 0)}}
    inner = talker(model()).compile(budget=Budget(steps=9, prices=prices.get("inner")))
    graph = chain(MessagesState, inner=inner).compile()
    budget = Budget(cost=2, prices=prices.get("outer"))
    assert spent(graph.invoke({"messages": ["hi"]}, budget=budget)) == ("cost", 2)


@pytest.mark.anyio
async def test_tokens_come_from_usage_data(saver):
    graph = talker(model()).compile(saver)
    result = await graph.ainvoke({"messages": ["hi"]}, THREAD, budget=Budget(tokens=3000))
    assert spent(result) == ("tokens", 3300)


def test_a_loop_of_model_calls_inside_one_node_is_stopped(saver):
    chat = model()
    graph = chain(Slot, loop=lambda _: [chat.invoke("hi") for _ in range(50)]).compile(saver)
    assert spent(graph.invoke({}, THREAD, budget=Budget(tokens=2000))) == ("tokens", 2200)
    assert len(chat.calls) == 2


def test_cost_uses_list_prices(saver):
    graph = talker(model("gpt-4o-2024-08-06")).compile(saver)
    result = graph.invoke({"messages": ["hi"]}, THREAD, budget=Budget(cost=0.005))
    assert spent(result) == ("cost", pytest.approx(2 * (1000 * 2.5 + 100 * 10) / 1e6))


def test_an_unknown_price_stops_the_run_until_it_is_given(saver):
    graph = talker(model("in-house")).compile(saver)
    with pytest.raises(UnknownPriceError, match="'in-house'"):
        graph.invoke({"messages": ["hi"]}, THREAD, budget=Budget(cost=1))
    priced = Budget(cost=1, prices={"in-house": (300, 1000)})
    assert spent(graph.invoke(None, THREAD, budget=priced)) == ("cost", pytest.approx(1.2))


def test_seconds_count_running_and_not_waiting(saver):
    def node(state):
        if len(state["log"]) == 1:
            interrupt("?")
        clock.advance(10)
        return {"log": ["x"]}

    graph = forever(Log, node).compile(saver, budget=Budget(seconds=25))
    with FakeClock() as clock:
        graph.invoke({}, THREAD)
        clock.advance(days=1)
        assert spent(graph.invoke(Command(resume=1), THREAD)) == ("seconds", pytest.approx(30))


def test_repeats_catch_a_cycle_but_not_progress(saver):
    seen = []
    flip = forever(Slot, lambda s: seen.append(1) or {"value": not s["value"]}).compile(saver)
    assert spent(flip.invoke({"value": True}, THREAD, budget=Budget(repeats=2))) == ("repeats", 2)
    assert len(seen) == 6
    growing = forever(Log, say("x")).compile(budget=Budget(repeats=0, steps=20))
    assert spent(growing.invoke({})) == ("steps", 20)


def test_repeats_catch_an_agent_that_calls_a_tool_again_and_again(saver):
    calls = []

    def search(query: str) -> str:
        """Search."""
        calls.append(query)
        return "nothing"

    replies = [{"name": "search", "args": {"query": q}} for q in "abbbbbb"]
    agent = create_react_agent(ScriptedModel(replies), [search], checkpointer=saver)
    result = agent.invoke({"messages": ["find it"]}, THREAD, budget=Budget(repeats=2))
    assert (spent(result), calls) == (("repeats", 2), list("abbb"))


def test_an_entrypoint_pauses_between_its_tasks(saver):
    chat = model()
    think = task(lambda n: chat.invoke(str(n)).content, name="think")
    flow = entrypoint(saver)(lambda count: [think(n).result() for n in range(count)])
    assert spent(flow.invoke(4, THREAD, budget=Budget(tokens=2000))) == ("tokens", 2200)
    assert flow.invoke(None, THREAD, budget=Budget(tokens=9000)) == ["hm"] * 4
    assert len(chat.calls) == 4


def test_an_entrypoints_tasks_count_as_steps(saver):
    ran = []
    work = task(ran.append, name="work")
    flow = entrypoint(saver)(lambda count: [work(n).result() for n in range(count)])
    assert (spent(flow.invoke(9, THREAD, budget=Budget(steps=3))), ran) == (("steps", 3), [0, 1, 2])


@pytest.mark.parametrize(
    "given", [{"steps": -1}, {"cost": float("nan")}, {"tokens": "5"}, {"prices": {"m": 3}}]
)
def test_a_bad_budget_is_refused(given):
    with pytest.raises(ValueError, match="must be"):
        Budget(**given)


@pytest.mark.parametrize("way", ["node", "async node", "unsaved subgraph"])
def test_a_nodes_tokens_are_stored_while_it_runs(tmp_path, way):
    """What another process reads of the thread is what a kill would leave."""
    chat, seen = model(), []

    def stored_tokens():
        with connect(tmp_path / "app.db") as other:
            row = other._log.tables.thread(THREAD["configurable"]["thread_id"])
            return (diagnosis.stored(other._log, row.spending) or {}).get("tokens", 0)

    def node(_):
        for _ in range(3):
            if way == "node":
                chat.invoke("Go on.")
            else:
                talk.invoke({})
            seen.append(stored_tokens())

    async def async_node(_):
        for _ in range(3):
            await chat.ainvoke("Go on.")
        async with asyncio.timeout(30):
            while stored_tokens() < 2200:
                await asyncio.sleep(0.01)

    talk = chain(Log, talk=lambda _: chat.invoke("Go on.") and None).compile(False)
    with connect(tmp_path / "app.db") as saver:
        builder = chain(Log, a=async_node if way == "async node" else node)
        asyncio.run(builder.compile(saver, budget=Budget(tokens=9999)).ainvoke({}, THREAD))
    assert seen == ([] if way == "async node" else [0, 1100, 2200])
    assert stored_tokens() == 3300
