"""`replay`."""

import asyncio
import json
import operator
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.tools import tool as langchain_tool

from perdure.agents import Agent, Approval, tool
from perdure.cache.memory import InMemoryCache
from perdure.channels import UntrackedValue
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.compat.importer import export_thread
from perdure.durable import Limit, effect, effect_key, sleep, spawn, wait_for
from perdure.errors import ContextWithheldError, NodeTimeoutError
from perdure.func import entrypoint, task
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import create_react_agent
from perdure.store.memory import InMemoryStore
from perdure.testing import FakeClock, NotRecordedError, ScriptedModel, areplay, replay
from perdure.threads import Threads
from perdure.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from perdure.worker import Worker
from tests.agents.scripts import call
from tests.support.graphs import THREAD, Log, beside, chain, say

ANN = {"session_id": "t", "user_id": "ann"}
RULES = "You handle refunds.\nAlways be polite.\nNever guess."


class Shop:
    """An agent and all that it has done."""

    def __init__(self, saver=None, rules=RULES, script=None, about="Pay back.", **options):
        self.done = []

        @tool(destructive=True, description=about)
        def refund(amount: int) -> str:
            self.done.append(amount)
            return f"paid {amount}"

        self.model = ScriptedModel(script or [])
        self.agent = Agent(
            rules, model=self.model, tools=[refund], db=saver, name="shop", **options
        )


@pytest.fixture
def recorded(saver):
    shop = Shop(saver, script=["Hello.", call("refund", amount=40), "Refunded.", "Bye."])
    shop.agent.run_sync("Hi", **ANN)
    asyncio.run(shop.agent.run("Refund me", **ANN))
    shop.agent.resume_sync("t", True, user_id="ann")
    list(shop.agent.stream_sync("Thanks", **ANN))
    return saver


def test_a_conversation_replays_with_no_call_and_no_write(recorded):
    before, shop = export_thread(recorded, "t"), Shop(recorded)
    result = replay(shop.agent, recorded, "t")
    result.check()
    assert result.ok and result.values["messages"][-1].text == "Bye."
    assert (shop.done, shop.model.calls, export_thread(recorded, "t")) == ([], [], before)


def test_a_changed_word_of_the_prompt_is_named(recorded):
    result = replay(Shop(rules=RULES.replace("polite", "brief")).agent, recorded, "t")
    assert (result.ok, result.divergence.turn, result.divergence.kind) == (False, 1, "model")
    with pytest.raises(AssertionError) as raised:
        result.check()
    assert str(raised.value).endswith("content:\n- Always be polite.\n+ Always be brief.")


def test_a_changed_tool_or_permission_is_a_divergence(recorded):
    found = replay(Shop(about="Pay twice.").agent, recorded, "t").divergence
    assert found.kind == "model" and "+ Pay twice." in found.diff
    found = replay((shop := Shop(permissions=lambda _: "allow")).agent, recorded, "t").divergence
    assert (found.turn, found.kind, found.got, shop.done) == (2, "question", None, [])


def test_a_live_model_may_reword_but_gets_only_the_recorded_tools(recorded):
    script = ["Hey!", call("refund", amount=40), "Sent.", "Ciao."]
    result = replay((shop := Shop(rules="New.", script=script)).agent, recorded, live=["model"])
    result.check()
    said = [message.text for message in result.values["messages"]]
    assert said == ["Hi", "Hey!", "Refund me", "", "paid 40", "Sent.", "Thanks", "Ciao."]
    assert shop.done == [] and shop.model.calls[0][0].text == "New."

    shop = Shop(script=["Hey!", call("refund", amount=400)])
    found = replay(shop.agent, recorded, live=["model"]).divergence
    assert (found.turn, found.kind, found.got["args"]) == (2, "tool", {"amount": 400})
    assert shop.done == []


def test_the_source_may_be_a_path_or_an_export(tmp_path):
    with connect(tmp_path / "db") as saver:
        Shop(saver, script=["Hello."]).agent.run_sync("Hi", **ANN)
        text = json.dumps(export_thread(saver, "t"), indent=2)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "t.json").write_text(text, encoding, newline="\r\n")
        assert replay(Shop().agent, tmp_path / "t.json").ok
    assert asyncio.run(areplay(Shop().agent, str(tmp_path / "db"), "t")).ok
    (tmp_path / "t.json").write_text(text[:-9])
    with pytest.raises(ValueError, match=r"t.json cannot be replayed: .*line"):
        replay(Shop().agent, tmp_path / "t.json")
    with pytest.raises(LookupError):
        replay(Shop().agent, tmp_path / "db", "other")


@dataclass
class Context:
    region: str


class World:
    """A graph that does one of everything. Each keyword changes one line of it."""

    def __init__(self, saver=None, fee=1, asks="Ship?", key="ann", suffix="", route="ship"):
        self.done, self.store = [], InMemoryStore()

        @effect
        def charge(amount, key):
            self.done.append(amount)
            return f"receipt {time.time()}"

        @langchain_tool
        def stock(item: str) -> float:
            """Counts."""
            self.done.append(item)
            return time.time()

        def prepare(state, config, runtime):
            tier = self.store.get(("tiers",), key)
            runtime.store.put(("seen",), "it", {"at": time.time()})
            said = [runtime.context.region, config["configurable"]["shop"], runtime.user_id]
            said += [tier and tier.value, stock.invoke({"item": "tea"}), charge(fee, effect_key())]
            return {"log": [*said, f"prepared{suffix}"]}

        def ship(_):
            words = "".join(
                one.text for one in ScriptedModel([f"at {time.time()}"]).stream("When?")
            )
            answer = interrupt(f"{asks} {words}")
            sleep(3600)
            return {"log": [answer, wait_for("go"), spawn(child, [{"log": [1]}, {"log": [2]}])]}

        child = chain(Log, note=lambda _: self.done.append("child")).compile(name="child")
        builder = StateGraph(Log, Context).add_node(prepare).add_node(ship).add_node("skip", say(0))
        builder.add_edge(START, "prepare").add_conditional_edges("prepare", lambda _: route)
        self.graph = builder.compile(saver, store=self.store, record=True, name="world")


@pytest.fixture(scope="module")
def world():
    world, config = World(connect(":memory:")), {"configurable": {"thread_id": "t", "shop": "b2"}}
    world.store.put(("tiers",), "ann", {"tier": "gold"})
    with FakeClock() as clock:
        for region in ("eu", "us"):
            world.graph.invoke({}, config, context=Context(region), user_id="ann")
            world.graph.update_state(config, {"log": ["edited"]}, as_node="prepare")
            world.graph.invoke(None, config)
            world.graph.invoke(Command(resume="yes", update={"log": ["patched"]}), config)
            world.graph.signal(config, "go", region)
            clock.advance(3601)
            Worker(world.graph).run_once()
    return world


def test_all_that_came_from_outside_comes_from_the_record(world):
    result = replay((today := World()).graph, world.graph.checkpointer, "t")
    result.check()
    assert result.values == world.graph.get_state(THREAD).values
    assert result.values["log"].count("patched") == 2 and "us" in result.values["log"]
    assert (today.done, today.store.list_namespaces()) == ([], [])


@pytest.mark.parametrize(
    ("change", "node", "kind", "words"),
    [
        ({"fee": 2}, "prepare", "effect", "args.amount:\n- 1\n+ 2"),
        ({"asks": "Send?"}, "ship", "question", "+ Send?"),
        ({"key": "bob"}, "prepare", "state", "+ bob"),
        ({"suffix": "!"}, "prepare", "state", "+ prepared!"),
        ({"route": "skip"}, "prepare", "route", "- ship\n+ skip"),
    ],
)
def test_each_kind_of_change_is_found(world, change, node, kind, words):
    found = replay((today := World(**change)).graph, world.graph.checkpointer, "t").divergence
    assert (found.turn, found.node, found.kind, today.done) == (1, node, kind, [])
    assert words in found.diff


def test_edits_and_answers_apply_with_a_live_model_too(world):
    result = replay((today := World()).graph, world.graph.checkpointer, "t", live="model")
    result.check()
    assert result.values["log"] == world.graph.get_state(THREAD).values["log"] and not today.done


def test_only_the_current_branch_is_replayed():
    model = ScriptedModel(["first", "second"])
    builder = chain(Log, a=say("a"), b=lambda _: {"log": [model.invoke("?").text]})
    (graph := builder.compile(InMemorySaver(), record=True)).invoke({}, THREAD)
    graph.invoke(None, next(s for s in graph.get_state_history(THREAD) if s.next == ("b",)).config)
    assert replay(builder, graph.checkpointer).values == {"log": ["a", "second"]}


class Stamped(TypedDict, total=False):
    at: float
    client: Annotated[object, UntrackedValue]
    log: Annotated[list, operator.add]


def test_ignored_keys_may_differ_and_untracked_ones_are_carried():
    def speak(state):
        return {
            "log": [ScriptedModel("ok").invoke(f"At {state['at']}").text, bool(state["client"])]
        }

    builder = chain(Stamped, stamp=lambda _: {"at": time.time(), "client": object()}, speak=speak)
    (graph := builder.compile(InMemorySaver(), record=True)).invoke({}, THREAD)
    assert replay(graph, graph.checkpointer).divergence.node == "stamp"
    replay(graph, graph.checkpointer, ignore=["at"]).check()
    with pytest.raises(ValueError, match="Unknown state key 'a'"):
        replay(graph, graph.checkpointer, ignore=["a"])


def recorded_and_replayed(builder, *inputs, **options):
    graph = builder.compile(InMemorySaver(), record=True, **options)
    for one in inputs:
        asyncio.run(graph.ainvoke(one, THREAD))
    (result := replay(graph, graph.checkpointer)).check()
    assert result.values == graph.get_state(THREAD).values
    return graph


def test_parallel_tasks_and_calls_may_come_in_any_order():
    model = ScriptedModel([lambda said: f"{said[0].text} {time.time()}"] * 99)
    delays = iter([0.02, 0.01, 0] * 3 + [0, 0.01, 0.02] * 9)

    async def one(text):
        await asyncio.sleep(next(delays))
        return (await model.ainvoke(text)).text

    async def ask(n):
        return {"log": await asyncio.gather(*(one(f"{n}{part}") for part in "abc"))}

    builder = StateGraph(Log).add_node(ask)
    recorded_and_replayed(
        builder.add_conditional_edges(START, lambda _: [Send("ask", n) for n in "123"]), {}
    )
    assert len(model.calls) == 9


def test_calls_on_a_nodes_own_threads_are_recorded_and_not_made_again():
    model, used = ScriptedModel([lambda said: f"{said[0].text} {time.time()}"] * 9), []
    send = langchain_tool("send", description="Sends.")(lambda text: used.append(text))

    def ask(_):
        with ThreadPoolExecutor() as pool:
            pool.submit(send.invoke, {"text": "mail"}).result()
            return {"log": [reply.text for reply in pool.map(model.invoke, "abc")]}

    recorded_and_replayed(chain(Log, ask=ask), {})
    assert (len(model.calls), used) == (3, ["mail"])


@pytest.mark.parametrize("checkpointer", [None, True, False])
def test_subgraphs_of_each_kind_with_loops_and_breakpoints(checkpointer):
    model = ScriptedModel([lambda _: str(time.time())] * 99)
    inner = chain(MessagesState, think=lambda s: {"messages": [model.invoke(s["messages"])]})
    inner.add_conditional_edges("think", lambda s: "think" if len(s["messages"]) % 3 else "__end__")
    inner = inner.compile(
        checkpointer, interrupt_before=["think"] if checkpointer is None else None
    )
    outer = chain(
        Log, call=lambda _: {"log": [inner.invoke({"messages": ["Go"]})["messages"][-1].text]}
    )
    recorded_and_replayed(outer, *([{}, None, None] if checkpointer is None else [{}]) * 2)
    assert len(model.calls) == 4


def test_retries_fallbacks_caches_and_limits():
    flaky = ScriptedModel([ConnectionError("down"), "second try", *[ValueError("no")] * 2])

    def fall_back(_):
        try:
            return {"log": [flaky.invoke("again").text]}
        except ValueError as error:
            return {"log": [f"fell back from {error}"]}

    builder = StateGraph(Log).add_edge(START, "retried").add_edge("retried", "fall_back")
    retry, limit = RetryPolicy(initial_interval=0, jitter=False), Limit("replayed", concurrency=1)
    policies = {"retry_policy": retry, "cache_policy": CachePolicy(key_func=lambda _: 1)}
    builder.add_node("retried", lambda _: {"log": [flaky.invoke("try").text]}, **policies)
    recorded_and_replayed(builder.add_node(fall_back, limit=limit), {}, {}, cache=InMemoryCache())
    assert len(flaky.calls) == 4


def test_an_entrypoint_and_a_react_agent():
    used = []

    def search(query: str) -> str:
        """Search."""
        used.append(query)
        return query * 2

    script = [call("search", query="tea"), call("search", wrong=1), "Found."]
    agent = create_react_agent(ScriptedModel(script), [search])
    ask = task(lambda text: agent.invoke({"messages": [text]})["messages"][-1].text)

    @entrypoint(checkpointer=InMemorySaver(), record=True)
    def flow(text):
        return [ask(text).result(), interrupt("Good?")]

    flow.invoke("Find tea", THREAD)
    replay(flow, flow.checkpointer).check()
    flow.invoke(Command(resume=True), THREAD)
    assert (replay(flow, flow.checkpointer).values, used) == (["Found.", True], ["tea"])


def test_a_failure_replays_as_one_and_its_fix_shows():
    def build(divisor):
        return beside(Log, divide=lambda _: {"log": [1 / divisor]}, other=say("other"))

    with pytest.raises(ZeroDivisionError):
        (graph := build(0).compile(InMemorySaver(), record=True)).invoke({}, THREAD)
    replay(graph, graph.checkpointer).check()
    fixed = replay(build(2), graph.checkpointer)
    assert fixed.values == {"log": [0.5, "other"]} and fixed.divergence.got == {"error": None}

    (graph := build(2).compile(InMemorySaver(), record=True)).invoke({}, THREAD)
    broken = replay(build(0), graph.checkpointer).divergence
    assert broken.node == "divide" and "ZeroDivisionError" in broken.got["error"]


def test_dropped_approvals_memory_and_approval_by_others(saver):
    def build(db=None):
        @tool(approval=Approval(allowed="boss"))
        def wire(amount: int) -> str:
            """Wire."""
            return "wired"

        tools = [wire, tool(lambda: "gone", name="erase", description="Erase.", destructive=True)]
        return Agent(model=ScriptedModel(script if db else []), tools=tools, db=db, memory=True)

    fact = {"subject": "ann", "predicate": "likes", "object": "tea"}
    script = [[call("remember", **fact), call("erase")], call("wire", amount=5), "Asked.", "Wired."]
    agent = build(saver)
    agent.run_sync("Remember and erase", **ANN)
    agent.run_sync("No, wire", **ANN)
    agent.resume_sync("t", True, user_id="boss")
    (result := replay(today := build(), saver, "t")).check()
    assert result.values["output"] == "Wired." and today.memory.history(user_id="ann") == []


@tool(approval=Approval(allowed="boss"))
def transfer(amount: int) -> str:
    """Transfer."""
    return "sent"


def test_an_approval_that_is_asked_in_place(saver):
    def build(script):
        agent = Agent(model=ScriptedModel(script), tools=[transfer], name="bank")
        return StateGraph(MessagesState).add_node("bank", agent).add_edge(START, "bank")

    script = [call("transfer", amount=5), "Sent."]
    graph = build(script).compile(saver, record=True)
    graph.invoke({"messages": ["Send it"]}, THREAD, user_id="ann")
    replay(build([]), saver).check()
    graph.invoke(Command(resume=True), THREAD, user_id="boss")
    replay(build([]), saver).check()
    replay(build(script), saver, live=["model"]).check()


def test_a_live_model_that_asks_approval_for_another_amount_diverges(saver):
    def build(amount, db=None):
        script = [call("transfer", amount=amount), "Asked."]
        return Agent(model=ScriptedModel(script), tools=[transfer], db=db)

    build(5, saver).run_sync("Send it", **ANN)
    replay(build(5), saver, "t", live=["model"]).check()
    assert "+ 500" in replay(build(500), saver, "t", live=["model"]).divergence.diff
    [waiting] = Threads(saver).list(parent_id="t")
    with pytest.raises(NotRecordedError, match="Replay its session, 't'"):
        replay(build(5), saver, waiting.thread_id)


def test_a_stream_that_was_left_early(saver):
    def build(script):
        def begin(_):
            heard = ""
            for chunk in ScriptedModel(script).stream("Count"):
                if "two" in (heard := heard + chunk.text):
                    return {"log": [heard]}
            raise AssertionError(heard)

        return chain(Log, begin=begin)

    build(["one two three"]).compile(saver, record=True).invoke({}, THREAD)
    (result := replay(build([]), saver)).check()
    assert result.values["log"] == ["one two "]


def test_async_calls_that_a_node_gave_up(saver):
    class Silent(ScriptedModel):
        async def _agenerate(self, *_, **options):
            await asyncio.Event().wait()

    def build(script):
        async def hurry(_):
            async for chunk in ScriptedModel(script).astream("Count"):
                first = chunk.text
                break
            try:
                return {"log": [await asyncio.wait_for(Silent().ainvoke("Well?"), patience)]}
            except TimeoutError:
                return {"log": [first, "too slow"]}

        patience = 0.2 if script else None
        return chain(Log, hurry=hurry)

    asyncio.run(build(["one two"]).compile(saver, record=True).ainvoke({}, THREAD))
    (result := replay(build([]), saver)).check()
    assert result.values["log"] == ["one ", "too slow"]


@pytest.mark.parametrize("kind", ["tool", "effect"])
@pytest.mark.parametrize("by", ["its code", "its timeout", "its timeout, for good"])
def test_a_tool_or_an_effect_that_a_node_gave_up(saver, kind, by):
    begun = []

    async def hang(text: str):
        """Never return."""
        begun.append(text)
        await asyncio.Event().wait()

    slow = langchain_tool(hang).ainvoke if kind == "tool" else effect(hang)

    async def hurry(_):
        try:
            await asyncio.wait_for(slow("x"), 0.15 if by == "its code" else None)
        except TimeoutError:
            return {"log": ["too slow"]}

    options = {} if by == "its code" else {"timeout": 0.15}
    options |= {"error_handler": say("too slow")} if by == "its timeout" else {}
    builder = StateGraph(Log).add_node(hurry, **options).add_edge(START, "hurry")
    with suppress(NodeTimeoutError):
        asyncio.run(builder.compile(saver, record=True).ainvoke({}, THREAD))
    begun.clear()
    (result := replay(builder, saver)).check()
    assert result.values["log"] == ["too slow"] * ("for good" not in by) and not begun


def test_the_export_of_a_failed_thread(saver):
    builder = chain(Log, divide=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        builder.compile(saver, record=True).invoke({}, THREAD)
    exported = json.loads(json.dumps(export_thread(saver, THREAD["configurable"]["thread_id"])))
    replay(builder, exported).check()
    assert "ZeroDivisionError" in replay(chain(Log, divide=say("a")), exported).divergence.diff


def test_no_other_thread_is_written_to(tmp_path):
    with connect(tmp_path / "db") as saver:
        other = chain(Log, a=say("a")).compile(saver, name="other")
        starts = chain(Log, start=lambda _: {"log": [other.start({}).run_id]})
        runs = chain(Log, run=lambda _: other.invoke({}, {"thread_id": "side"}))
        for id, builder in (("starts", starts), ("runs", runs)):
            builder.compile(saver, record=True).invoke({}, {"thread_id": id})
        before = saver._log.rows.query("SELECT * FROM perdure_threads")
        replay(starts, saver, "starts").check()
        assert "outside an effect" in replay(runs, saver, "runs").divergence.diff
        assert saver._log.rows.query("SELECT * FROM perdure_threads") == before


def test_a_secret_context_must_be_given_again():
    builder = chain(Log, a=lambda _, runtime: {"log": [len(runtime.context["token"])]})
    (graph := builder.compile(InMemorySaver(), record=True)).invoke(
        {}, THREAD, context={"token": "x"}
    )
    with pytest.raises(ContextWithheldError, match="context="):
        replay(graph, graph.checkpointer)
    replay(graph, graph.checkpointer, context={"token": "y"}).check()


@pytest.mark.parametrize(
    ("records", "durability", "words"),
    [
        ([None], "sync", "was not recorded,"),
        ([True, None], "sync", "in turn 2"),
        ([True], "exit", "'exit'"),
    ],
)
def test_a_thread_without_a_whole_record_is_refused(records, durability, words):
    saver, builder = InMemorySaver(), chain(Log, a=say("a"))
    for record in records:
        builder.compile(saver, record=record).invoke({}, THREAD, durability=durability)
    with pytest.raises(NotRecordedError, match=words):
        replay(builder, saver)
