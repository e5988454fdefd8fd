"""What a ToolNode hands to tools, and what it makes of their results and errors."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import InjectedToolArg, tool
from pydantic import BaseModel

from perdure import agents
from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import START, MessagesState, StateGraph, add_messages
from perdure.prebuilt import (
    InjectedState,
    InjectedStore,
    ToolNode,
    ToolRuntime,
    ValidationNode,
    create_react_agent,
    tools_condition,
)
from perdure.store.memory import InMemoryStore
from perdure.testing import ScriptedModel
from perdure.types import Command, Overwrite, Send, interrupt
from tests.langchain.test_tool_tasks import calling, replies
from tests.support.graphs import THREAD, chain


class Account(MessagesState):
    user: str


def divide(a: int, b: int):
    """Divide."""
    return {"quotient": a // b}


SIX_BY_TWO, BY_ZERO = ("divide", {"a": 6, "b": 2}), ("divide", {"a": 1, "b": 0})


@pytest.fixture(params=["invoke", "ainvoke"])
def run(request):
    if request.param == "invoke":
        return lambda runnable, input, **options: runnable.invoke(input, **options)
    return lambda runnable, input, **options: asyncio.run(runnable.ainvoke(input, **options))


def test_it_runs_outside_a_graph_on_each_kind_of_input(run):
    node, state = ToolNode([divide]), calling(SIX_BY_TWO, ("divide", {"a": 8, "b": 2}))
    expected = ['{"quotient": 3}', '{"quotient": 4}']
    assert replies(run(node, state)) == expected
    assert replies(run(node, state["messages"][0].tool_calls)) == expected
    assert [message.content for message in run(node, state["messages"])] == expected
    with pytest.raises(ZeroDivisionError):
        run(node, calling(SIX_BY_TWO, BY_ZERO))


@pytest.mark.parametrize(
    ("input", "cause"),
    [([], "No message"), ({"other": 1}, "No message"), ([HumanMessage("hi")], "No AIMessage")],
)
def test_input_without_calls_is_refused(input, cause):
    with pytest.raises(ValueError, match=cause):
        ToolNode([divide]).invoke(input)


def test_tools_condition_follows_the_last_message():
    assert tools_condition(calling(SIX_BY_TWO)) == "tools"
    assert tools_condition({"chat": [AIMessage("done")]}, "chat") == "__end__"


def test_the_run_fills_injected_arguments_and_the_model_cannot(run):
    @tool
    def whoami(
        user: Annotated[str, InjectedState("user")],
        store: Annotated[InMemoryStore, InjectedStore()],
        runtime: ToolRuntime,
        role: Annotated[str, InjectedToolArg] = "guest",
        plan: Annotated[str, InjectedState("plan")] = "free",
    ):
        """Describe the user."""
        return [user, store is given, runtime.context, runtime.tool_call_id, role, plan]

    given = InMemoryStore()
    graph = chain(Account, tools=ToolNode([whoami])).compile(store=given)
    forged = calling(("whoami", {"user": "root", "role": "admin", "plan": "gold"}))
    output = run(graph, {**forged, "user": "ada"}, context="shop")
    assert replies(output) == ['["ada", true, "shop", "c0", "guest", "free"]']
    assert whoami.tool_call_schema.model_json_schema()["properties"] == {}
    with pytest.raises(ValueError, match="compile your graph with a store"):
        run(ToolNode([whoami]), {**forged, "user": "ada"})
    with pytest.raises(KeyError, match="needs 'user' from the state"):
        run(graph, forged)


def test_a_call_that_comes_by_send_sees_the_graphs_state(run):
    @dataclass
    class State:
        messages: Annotated[list, add_messages]
        user: str

    def whoami(runtime: ToolRuntime):
        """Name the user."""
        return runtime.state.user

    builder = StateGraph(State).add_node(ToolNode([whoami]))
    builder.add_conditional_edges(START, lambda s: Send("tools", s.messages[-1].tool_calls))
    assert replies(run(builder.compile(), {**calling(("whoami", {})), "user": "ada"})) == ["ada"]


def test_the_model_hears_of_its_own_mistakes_but_not_of_injected_values(run):
    def pay(amount: int, user: Annotated[int, InjectedState("user")]):
        """Pay."""

    state = {**calling(("pay", {"amount": "lots"}), ("steal", {})), "user": "hunter2"}
    invalid, unknown = run(ToolNode([pay]), state)["messages"]
    assert (invalid.status, unknown.status) == ("error", "error")
    assert "amount: Input should be a valid integer" in invalid.content
    assert "hunter2" not in invalid.content and "user" not in invalid.content
    assert unknown.content == "Error: steal is not a valid tool, try one of [pay]."


def on_arithmetic(error: "KeyError | ArithmeticError"):
    return type(error).__name__


def on_lookup(error: LookupError):
    return "not reached"


WRAPPERS = [None, lambda request, execute: execute(request)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("handling", "start"),
    [
        (True, "Error: ZeroDivisionError("),
        ((KeyError, ZeroDivisionError), "Error: ZeroDivisionError("),
        ("Try again.", "Try again."),
        (on_arithmetic, "ZeroDivisionError"),
    ],
)
def test_a_handled_error_becomes_the_reply(run, wrapper, handling, start):
    node = ToolNode([divide], handle_tool_errors=handling, wrap_tool_call=wrapper)
    (reply,) = run(node, calling(BY_ZERO))["messages"]
    assert reply.status == "error" and reply.content.startswith(start)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("handling", [False, KeyError, on_lookup])
def test_any_other_error_is_raised(run, wrapper, handling):
    with pytest.raises(ZeroDivisionError):
        run(
            ToolNode([divide], handle_tool_errors=handling, wrap_tool_call=wrapper),
            calling(BY_ZERO),
        )


@pytest.mark.parametrize("handling", [3, str, (KeyError, "x"), [KeyError]])
def test_senseless_error_handling_is_refused_at_once(handling):
    with pytest.raises(ValueError, match="handle_tool_errors"):
        ToolNode([divide], handle_tool_errors=handling)


def test_a_wrapper_can_retry_with_another_call_or_tool(run):
    @tool("divide")
    def excuse(user: Annotated[str, InjectedState("user")]):
        """Stand in."""
        return f"Sorry, {user}."

    def wrapper(request, execute):
        try:
            return execute(request)
        except ZeroDivisionError:
            call = {**request.tool_call, "args": {}}
            return execute(request.override(tool=excuse, tool_call=call, state={"user": "Ada"}))

    output = run(ToolNode([divide], wrap_tool_call=wrapper), calling(BY_ZERO, SIX_BY_TWO))
    assert replies(output) == ["Sorry, Ada.", '{"quotient": 3}']


@pytest.mark.anyio
async def test_an_async_wrapper_can_ask_about_each_call(saver):
    async def approve(request, execute):
        if interrupt(request.tool_call["args"]["b"]):
            return await execute(request)
        return ToolMessage("refused", tool_call_id=request.tool_call["id"])

    node = ToolNode([divide], awrap_tool_call=approve, handle_tool_errors=True)
    graph = chain(MessagesState, tools=node).compile(saver)
    paused = await graph.ainvoke(calling(BY_ZERO, SIX_BY_TWO), THREAD)
    answers = {asked.id: asked.value != 0 for asked in paused["__interrupt__"]}
    done = await graph.ainvoke(Command(resume=answers), THREAD)
    assert replies(done) == ["refused", '{"quotient": 3}']


@pytest.mark.parametrize("write", [lambda m: [m], lambda m: m, lambda m: Overwrite([m])])
def test_a_command_from_a_tool_updates_and_routes(run, write):
    def log_in(runtime: ToolRuntime):
        """Log in."""
        reply = ToolMessage("in", tool_call_id=runtime.tool_call_id)
        return Command(update={"user": "ada", "messages": write(reply)}, goto="greet")

    builder = chain(Account, tools=ToolNode([log_in]))
    builder.add_node("greet", lambda state: {"user": state["user"].title()})
    output = run(builder.compile(), calling(("log_in", {})))
    assert (replies(output), output["user"]) == (["in"], "Ada")


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (Command(update={"user": "ada"}), "matching ToolMessage"),
        (Command(update=[ToolMessage("", tool_call_id="c0")]), "list of messages"),
        ([ToolMessage("", tool_call_id="c0")] * 2, "exactly one"),
    ],
)
def test_a_result_that_would_break_the_conversation_is_refused(returned, cause):
    broken = tool("broken", description="Return it.")(lambda: returned)
    with pytest.raises(ValueError, match=cause):
        ToolNode([broken]).invoke(calling(("broken", {})))


def test_parallel_hand_offs_all_reach_the_parent_with_their_updates(run):
    def hand_off(to: str):
        """Hand off."""
        update = {"messages": [HumanMessage(f"for {to}")]}
        return Command(graph=Command.PARENT, goto=[Send("work", to)], update=update)

    builder = chain(MessagesState, desk=chain(MessagesState, t=ToolNode([hand_off])).compile())
    builder.add_node("work", lambda name: {"messages": [AIMessage(name)]})
    output = run(builder.compile(), calling(*[("hand_off", {"to": name}) for name in "ab"]))
    assert [m.content for m in output["messages"][1:]] == ["for a", "for b", "a", "b"]


def test_a_tool_streams_deltas_under_its_call_id():
    def count(runtime: ToolRuntime):
        """Count."""
        runtime.emit_output_delta("one")

    graph = chain(MessagesState, tools=ToolNode([count])).compile()
    chunks = list(graph.stream(calling(("count", {})), stream_mode="tools"))
    assert {"event": "tool-output-delta", "tool_call_id": "c0", "delta": "one"} in chunks


def test_validation_node_checks_calls_and_runs_nothing(run):
    class Pick(BaseModel):
        n: int

    calls = calling(("Pick", {"n": "3"}), BY_ZERO, ("Pick", {}), ("Other", {}))
    checked = run(ValidationNode([Pick, divide]), calls)["messages"]
    assert [m.content for m in checked[:2]] == ['{"n":3}', '{"a":1,"b":0}']
    assert [bool(m.additional_kwargs) for m in checked] == [False, False, True, True]


@pytest.mark.parametrize(("routed", "writes"), [(False, 2), (True, 3)])
def test_a_lone_call_shares_its_steps_commit_unless_a_router_follows(routed, writes):
    def ping() -> str:
        """Ping."""
        return "pong"

    saver, batches = InMemorySaver(), []
    write = saver._log.tables.write
    saver._log.tables.write = lambda batch: write(batch) or batches.append(batch)
    builder = chain(MessagesState, tools=ToolNode([ping]))
    if routed:
        builder.add_conditional_edges("tools", lambda _: "__end__")
    call = AIMessage("", tool_calls=[{"name": "ping", "args": {}, "id": "1"}])
    builder.compile(saver).invoke({"messages": [call]}, THREAD)
    assert len(batches) == writes


def test_a_tool_that_needs_approval_is_refused_where_nobody_would_ask(run):
    refund = agents.tool(lambda: pytest.fail("It ran."), name="refund", destructive=True)
    for make in (ToolNode, partial(create_react_agent, ScriptedModel([]))):
        with pytest.raises(TypeError, match="'refund' is destructive"):
            make([refund])
    node = ToolNode(
        [], wrap_tool_call=lambda request, execute: execute(request.override(tool=refund))
    )
    with pytest.raises(TypeError, match="'refund' is destructive"):
        run(node, calling(("refund", {})))


def test_a_sync_run_does_not_skip_an_async_wrapper():
    async def deny(request, execute):
        return ToolMessage("Denied.", tool_call_id=request.tool_call["id"])

    def wipe():
        """Delete everything."""
        pytest.fail("It ran.")

    node = ToolNode([wipe], awrap_tool_call=deny, handle_tool_errors=True)
    for runnable in (node, chain(MessagesState, tools=node).compile()):
        with pytest.raises(TypeError, match="only awrap_tool_call"):
            runnable.invoke(calling(("wipe", {})))
