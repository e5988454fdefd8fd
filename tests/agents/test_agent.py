import asyncio
import operator
import threading
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool as langchain_tool
from langchain_core.utils.function_calling import convert_to_openai_tool

from perdure.agents import (
    Agent,
    Budget,
    RunContext,
    Team,
    UnknownSessionError,
    get_run_context,
    tool,
)
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import effect, wait_for
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolRuntime
from perdure.testing import ScriptedModel
from perdure.types import Command, interrupt
from perdure.worker import Worker
from tests.agents.scripts import Bank, add, asked, call, calls_made, model, scripted, tool_replies

THREAD = {"configurable": {"thread_id": "t"}}


def test_it_calls_a_tool_and_answers(way):
    agent = scripted(call("add", a=2, b=3), "Five.", tools=[add])
    result = way.run(agent, "2 + 3?")
    assert (result.output, result.interrupted, result.stop_reason) == ("Five.", False, "completed")
    assert asked(agent) == "Help.\n2 + 3?\n\n5"


def test_a_session_continues_in_another_agent_on_the_same_database(saver):
    scripted("Hello, Al.", db=saver).run_sync("I am Al.", session_id="s", user_id="al")
    agent = scripted("Al.", "Who?", db=saver)
    agent.run_sync("Who am I?", session_id="s", user_id="al")
    assert asked(agent) == "Help.\nI am Al.\nHello, Al.\nWho am I?"
    agent.run_sync("Who am I?", user_id="al")
    assert asked(agent) == "Help.\nWho am I?"


@pytest.mark.anyio
@pytest.mark.parametrize(("owner", "other"), [("al", "bo"), ("al", None), (None, "bo")])
async def test_a_session_refuses_another_user_whatever_they_call(owner, other):
    bank = Bank()
    agent = scripted(call("pay", amount=5), "Paid.", tools=[bank.pay])
    await agent.run("Pay.", session_id="s", user_id=owner)

    async def stream():
        return [event async for event in agent.stream("Hi", session_id="s", user_id=other)]

    for attempt in [
        partial(agent.run, "Hi", session_id="s", user_id=other),
        partial(agent.resume, "s", True, user_id=other),
        partial(agent.resume, "s", user_id=other),
        partial(agent.signal, "s", "go", user_id=other),
        partial(agent.messages, "s", user_id=other),
        partial(agent.pending, "s", user_id=other),
        stream,
    ]:
        with pytest.raises(PermissionError):
            await attempt()
    assert bank.paid() == []
    assert len(await agent.pending("s", user_id=owner)) == 1
    assert (await agent.resume(session_id="s", answer=True, user_id=owner)).output == "Paid."
    assert len(await agent.messages("s", user_id=owner)) == 4


def test_resuming_an_unknown_session_says_so(way):
    with pytest.raises(UnknownSessionError, match="no session 'typo'"):
        way.resume(scripted(), "typo", True)


def test_every_kind_of_tool_runs(way):
    @tool
    async def awaited(x: int):
        await asyncio.sleep(0)
        return {"x": x}

    @tool(name="renamed", description="Doubles.")
    def double(x: int) -> int:
        return 2 * x

    @langchain_tool
    def foreign(x: int) -> int:
        """Negates."""
        return -x

    class Counter:
        def __call__(self, x: int) -> int:
            return x + 1

        def method(self, x: int) -> int:
            return x + 2

    names = ["awaited", "renamed", "foreign", "Counter", "method"]
    tools = [awaited, double, foreign, Counter(), Counter().method, partial(add, b=10)]
    agent = scripted([*(call(name, x=4) for name in names), call("add", a=4)], "Ok", tools=tools)
    assert tool_replies(way.run(agent, "Go")) == ['{"x": 4}', "8", "-4", "5", "6", "14"]
    assert double(3) == 6
    assert list(agent.toolbox.local[-1].args) == ["a"]


def test_the_model_hears_of_each_kind_of_failed_call(way):
    def fail() -> str:
        raise KeyError("no such city")

    broken = AIMessage(
        "", invalid_tool_calls=[{"name": "add", "args": "{a", "id": "c", "error": ""}]
    )
    calls = [call("fail"), call("add", a="x", b=1), call("missing")]
    result = way.run(scripted(calls, broken, "Sorry.", tools=[fail, add]), "Go")
    expected = ["failed with KeyError", "valid integer", "not a valid tool", "not valid JSON"]
    for words, reply in zip(expected, tool_replies(result), strict=True):
        assert words in reply
    assert result.output == "Sorry."


def test_a_tool_gets_the_runtime_and_can_hold_an_effect(way):
    charges = []

    @effect
    def charge(user_id):
        charges.append(user_id)

    def buy(runtime: ToolRuntime) -> str:
        charge(runtime.user_id)
        return f"{interrupt('Wrap it?')} {runtime.state['messages'][0].text}"

    agent = scripted(call("buy"), "Ok", tools=[buy])
    way.run(agent, "Go", session_id="s", user_id="al")
    assert (tool_replies(way.resume(agent, "s", "Yes", user_id="al")), charges) == (
        ["Yes Go"],
        ["al"],
    )


def test_a_run_outlasts_reworded_instructions_and_pays_for_no_reply_twice():
    class Asking:
        name = "asking"

        def build(self, flow):
            async def step(turn):
                return turn.finish(await turn.ask("Draft") + interrupt("And?"))

            flow.step("ask", step)

    saver = InMemorySaver()
    scripted("Paid for", architecture=Asking(), db=saver).run_sync("Go", session_id="s")
    later = scripted(instructions="Reworded.", architecture=Asking(), db=saver)
    result = later.resume_sync("s", " once")
    assert (result.output, result.usage.model_calls) == ("Paid for once", 1)


async def approve(call, user_id):
    return True


@pytest.mark.parametrize("handler", [None, approve])
def test_sync_tools_run_side_by_side(way, handler):
    together = threading.Barrier(4, timeout=60)

    def meet(n: int) -> int:
        together.wait()
        return n

    agent = scripted(
        [call("meet", n=n) for n in range(4)], "Ok", tools=[meet], approval_handler=handler
    )
    assert tool_replies(way.run(agent, "Go")) == [str(n) for n in range(4)]


@pytest.mark.anyio
async def test_run_sync_works_on_a_running_loop_even_inside_an_async_tool():
    async def leaf() -> str:
        return "leaf"

    inner = scripted([call("leaf"), call("leaf")], "inner", tools=[leaf])

    async def nested() -> str:
        return inner.run_sync("Go").output

    result = scripted(call("nested"), "outer", tools=[nested]).run_sync("Go")
    assert (result.output, tool_replies(result)) == ("outer", ["inner"])


def test_the_run_context_reaches_sub_agents_and_outlasts_a_pause(way):
    seen = []

    @tool(destructive=True)
    def look() -> str:
        seen.append(get_run_context())
        return "seen"

    inner = scripted(call("look"), "inner", tools=[look], name="inner")
    agent = scripted(call("inner", task="Look"), "outer", "again", tools=[inner.as_tool()])
    way.run(agent, "Go", session_id="s", user_id="al", metadata={"plan": "pro"})
    result = way.resume(agent, "s", True, user_id="al")
    assert seen == [RunContext("al", "s", result.run_id, {"plan": "pro"})]
    assert result.usage.model_calls == 4
    assert way.run(agent, "More", session_id="s", user_id="al").run_id not in (None, result.run_id)
    assert get_run_context() == RunContext()


def test_metadata_belongs_to_one_run_and_the_anonymous_user_is_none():
    def look() -> str:
        return f"{get_run_context().user_id} {get_run_context().metadata}"

    agent = scripted(call("look"), "Ok", call("look"), "Ok", tools=[look])
    agent.run_sync("Go", session_id="s", metadata={"n": 1})
    assert tool_replies(agent.run_sync("Go", session_id="s")) == ["None {'n': 1}", "None {}"]


def test_usage_and_cost_cover_one_run():
    def reply(read, written):
        used = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return AIMessage("Ok", usage_metadata=used)

    prices = Budget(prices={"scripted": (2.0, 10.0)})
    agent = scripted(reply(1000, 100), reply(3000, 0), reply(1, 1))
    agent.run_sync("One", session_id="s", budget=prices)
    result = agent.run_sync("Two", session_id="s", budget=prices)
    assert (result.usage.input_tokens, result.usage.total_tokens, result.cost) == (
        3000,
        3000,
        0.006,
    )
    assert agent.run_sync("Unpriced").cost is None


def test_a_spent_budget_pauses_and_a_larger_one_goes_on(way):
    agent = scripted(call("add", a=1, b=1), "Two.", tools=[add], budget=Budget(tokens=1))
    paused = way.run(agent, "Go", session_id="s")
    assert paused.interrupted and paused.pending[0].value["kind"] == "budget"
    assert way.resume(agent, "s", budget=Budget(tokens=10_000)).output == "Two."
    assert calls_made(agent) == 2


def test_a_run_that_pauses_at_once_does_not_show_the_last_runs_result():
    agent = scripted("One.")
    first = agent.run_sync("Go", session_id="s")
    paused = agent.run_sync("Again", session_id="s", budget=Budget(steps=0))
    assert (paused.interrupted, paused.output, paused.usage.model_calls) == (True, "", 0)
    assert paused.run_id != first.run_id


def test_a_failed_run_resumes_without_repeating_finished_work(way):
    bank = Bank()
    replies = call("pay", amount=5), ValueError("the model is down"), "Paid."
    agent = scripted(*replies, tools=[bank.pay], approval_handler=lambda call, user: True)
    with pytest.raises(ValueError, match="is down"):
        way.run(agent, "Pay", session_id="s")
    assert (way.resume(agent, "s").output, bank.attempts) == ("Paid.", 1)


@pytest.mark.anyio
async def test_a_tool_can_ask_a_question_and_wait_for_a_signal():
    def order() -> str:
        return f"{interrupt('Which size?')} {wait_for('stock')}"

    agent = scripted(call("order"), "Ordered.", tools=[order])
    assert (await agent.run("Go", session_id="s")).pending[0].value == "Which size?"
    assert (await agent.resume("s", "L")).pending[0].value == {"kind": "signal", "name": "stock"}
    await agent.signal("s", "stock", 3)
    assert tool_replies(await agent.resume("s")) == ["L 3"]


@pytest.mark.anyio
async def test_a_worker_knows_an_agents_sessions_by_its_stable_name(tmp_path):
    def wait() -> str:
        return f"{wait_for('go')} for {get_run_context().user_id}"

    def make(instructions="Help."):
        replies = call("wait"), "Done."
        return scripted(*replies, instructions=instructions, tools=[wait], db=tmp_path / "a.db")

    with make() as first, make() as second, make("Other.") as other:
        assert first.name == second.name != other.name
        await first.run("Go", session_id="s", user_id="al")
        await first.signal("s", "go", "now", user_id="al")
        await asyncio.to_thread(Worker([second]).run_once)
        said = [message.text for message in await first.messages("s", user_id="al")]
        assert said[-2:] == ["now for al", "Done."]


@pytest.mark.parametrize("as_node", [lambda a: a, lambda a: a.graph], ids=["agent", "graph"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_it_is_a_node_of_a_graph_and_pauses_that(as_node, saver):
    bank = Bank()
    agent = scripted(call("pay", amount=5), "Paid.", tools=[bank.pay])
    builder = StateGraph(MessagesState).add_node("clerk", as_node(agent)).add_edge(START, "clerk")
    graph = builder.compile(saver)
    assert graph.invoke({"messages": ["Pay"]}, THREAD)["__interrupt__"][0].value["tool"] == "pay"
    said = [message.text for message in graph.invoke(Command(resume=True), THREAD)["messages"]]
    assert (said, bank.paid()) == (["Pay", "", "paid 5", "Paid."], [5])
    assert "clerk:tools" in graph.get_graph(xray=True).nodes


@pytest.mark.anyio
async def test_as_a_node_it_takes_a_prompt_or_appends_only_its_own_messages():
    class Plain(TypedDict):
        prompt: str
        output: str

    class Appending(TypedDict):
        messages: Annotated[list, operator.add]

    def graph(state):
        builder = StateGraph(state).add_node(scripted("Hi.", name="greeter"))
        return builder.add_edge(START, "greeter").compile()

    assert await graph(Plain).ainvoke({"prompt": "Hello"}) == {"prompt": "Hello", "output": "Hi."}
    assert len((await graph(Appending).ainvoke({"messages": ["Hello"]}))["messages"]) == 2


def test_it_remembers_for_each_user_apart():
    fact = call("remember", subject="user", predicate="lives_in", object="Oslo")
    agent = scripted(fact, "Noted.", call("recall"), "Oslo.", call("recall"), "?", memory=True)
    agent.run_sync("I live in Oslo.", user_id="al")
    assert "Oslo" in tool_replies(agent.run_sync("Where?", user_id="al"))[0]
    assert "Oslo" not in tool_replies(agent.run_sync("Where?"))[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": None}, "model must be"),
        ({"model": "llama"}, "provider:name"),
        ({"tools": ["add"]}, "A tool is a function"),
        ({"tools": [add, add]}, "Several tools are named 'add'"),
        ({"architecture": "reakt"}, "react"),
        ({"architecture": "debate"}, "Team.debate"),
        ({"max_turns": 0}, "max_turns must be"),
        ({"history": "drop"}, "Unknown history"),
        ({"permissions": ["add"]}, "A policy is"),
        ({"db": 3}, "db must be"),
        ({"output_schema": threading.Thread}, "output_schema must be"),
        ({"output_schema": {"type": "thing"}}, "no valid JSON Schema"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Agent("Help.", **{"model": ScriptedModel(), **options})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompt": None}, "A prompt is"),
        ({"session_id": ""}, "session_id must be"),
        ({"user_id": ""}, "user_id must be"),
        ({"user_id": "<anonymous>"}, "reserved"),
        ({"metadata": "pro"}, "metadata must be"),
    ],
)
def test_a_bad_argument_is_refused_before_the_model_is_called(arguments, words):
    agent = scripted("Hi.")
    with pytest.raises((TypeError, ValueError), match=words):
        agent.run_sync(**{"prompt": "Hello", **arguments})
    assert calls_made(agent) == 0


BLOCKS = [{"type": "text", "text": "Hi"}, {"type": "image", "base64": "cG5n", "mime_type": "a/b"}]
SAID = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    "prompt", ["Hi", SAID, [SAID], [("user", "Hi")], HumanMessage("Hi"), BLOCKS]
)
def test_run_and_the_graph_take_the_same_prompts(prompt):
    by_graph = scripted("Yes.").graph.invoke({"prompt": prompt}, THREAD)["messages"]
    for messages in (by_graph, scripted("Yes.").run_sync(prompt).messages):
        expected = [("human", BLOCKS if prompt is BLOCKS else "Hi"), ("ai", "Yes.")]
        assert [(message.type, message.content) for message in messages] == expected


def test_the_graph_takes_a_chat_clients_messages_and_a_forms_empty_prompt():
    graph = scripted("One.", "Two.").graph
    graph.invoke({"messages": [{"type": "human", "id": "1", "content": BLOCKS[:1]}]}, THREAD)
    messages = graph.invoke({"messages": [SAID], "prompt": ""}, THREAD)["messages"]
    assert [message.text for message in messages] == ["Hi", "One.", "Hi", "Two."]


@pytest.mark.parametrize("given", [{"input": "More"}, {"messages": []}, {"prompt": ""}])
def test_input_with_nothing_to_answer_calls_no_model_in_a_later_turn_either(given):
    agent = scripted("One.", "Two.")
    agent.graph.invoke({"prompt": "Hi"}, THREAD)
    with pytest.raises(ValueError, match="something to answer"):
        agent.graph.invoke(given, THREAD)
    assert agent.graph.invoke({"prompt": "More"}, THREAD)["output"] == "Two."


@pytest.mark.parametrize("id", [None, "", "same"])
def test_calls_without_an_id_of_their_own_get_their_results(id):
    calls = [{"name": "add", "args": {"a": a, "b": 1}, "id": id} for a in (1, 2)]
    agent = scripted(AIMessage("", tool_calls=calls), "Done.", tools=[add])
    agent.run_sync("Go")
    reply, *results = agent.model.chat.calls[-1][-3:]
    assert [result.text for result in results] == ["2", "3"]
    assert len({result.tool_call_id for result in results}) == 2
    assert [r.tool_call_id for r in results] == [call["id"] for call in reply.tool_calls]


def test_a_tools_parameters_may_have_the_names_that_langchain_uses(way):
    def run(
        args: list[str],
        kwargs: dict,
        config: Annotated[str, "A file."],
        callbacks: int,
        real: RunnableConfig,
        run_manager: str = "me",
        _hidden: int = 0,
    ):
        return f"{args} {kwargs} {config} {callbacks} {run_manager} {real['metadata']['thread_id']}"

    given = {"args": ["-l"], "kwargs": {}, "config": "a.ini", "callbacks": 2}
    result = way.run(scripted(call("run", **given), "Done.", tools=[run]), "Go", session_id="s")
    assert tool_replies(result) == ["['-l'] {} a.ini 2 me s"]
    shown = convert_to_openai_tool(tool(run))["function"]["parameters"]
    assert (shown["required"], list(shown["properties"])) == ([*given], [*given, "run_manager"])
    assert shown["properties"]["config"]["description"] == "A file."


def lines():
    yield "one"


def deploy(runtime: str): ...


@pytest.mark.parametrize(
    ("given", "complaint"),
    [(lines, "yields"), (deploy, "Rename"), (lambda _id: 1, "'_id'"), (dict, "is a function")],
)
def test_a_tool_that_could_never_work_is_refused_at_once(given, complaint):
    with pytest.raises(TypeError, match=complaint):
        scripted(tools=[given])


def test_an_agent_as_a_tool_has_a_name_that_providers_accept():
    assert scripted(name="Research agent (EU)").as_tool().name == "Research_agent__EU_"


@pytest.mark.parametrize("about", [{"finish_reason": "length"}, {"stopReason": "MAX_TOKENS"}])
def test_a_reply_that_was_cut_short_is_not_called_completed(about):
    result = scripted(AIMessage("It beg", response_metadata=about)).run_sync("Go")
    assert (result.output, result.stop_reason) == ("It beg", "max_tokens")


def test_a_chat_client_is_streamed_neither_routes_nor_summaries():
    team = Team.router({"a": scripted("Hello there.")}, model=model({"route": "a"}))
    chunks = team.graph.stream({"messages": [SAID]}, THREAD, stream_mode="messages")
    assert "".join(message.text for message, _ in chunks) == "Hello there."
    agent = scripted("One.", "A summary.", "Two.", history="summarize", max_history_tokens=100)
    agent.graph.invoke({"prompt": "word " * 50}, THREAD)
    chunks = agent.graph.stream({"prompt": "word " * 50}, THREAD, stream_mode="messages")
    assert "".join(message.text for message, _ in chunks if message.type != "human") == "Two."
