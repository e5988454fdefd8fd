"""A call runs only if its reply ended normally and the model wrote whole arguments."""

import operator
from functools import reduce

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, message_chunk_to_message
from langchain_core.tools import tool

from perdure.agents import Agent
from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import add_messages
from perdure.prebuilt import ToolNode, ValidationNode, create_react_agent
from perdure.testing import ScriptedModel
from perdure.types import Send
from tests.langchain.model_call.ways import LOOPS, Way, own_loop
from tests.support.graphs import THREAD
from tests.support.provider_replies import Says, calls

HALF, WHOLE = ("pay", '{"amount": 12'), ("pay", {"amount": 1250})
MALFORMED = ['{"amount": 12', '{"amount": 1}{"amount": 2}', '{"amount": 1,}', '{"amount": NaN}']
MALFORMED += ["null", "[]", '[{"amount": 1}]', '"{\\"amount\\": 1}"', '{"amount": 1, "amount": 2}']
ERRORS = ["error"] * len(MALFORMED)


def results(messages):
    return [message.status for message in messages if message.type == "tool"]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_call_that_was_cut_off_does_not_run_and_the_model_may_try_again(each, loop):
    chat = each.chat(calls(HALF, ending="length"), calls(WHOLE), "Done.")
    messages = each.converse(loop, chat, [each.pay])
    assert (each.paid, results(messages)) == ([1250], ["error", "success"])
    assert "limit of output tokens" in str(each.provider.requests[1]["messages"][-1])
    assert (messages[1].tool_calls, messages[-1].text) == ([], "Done.")


@pytest.mark.parametrize("ending", ["refusal", "schema_enforcement_failed", "pause_turn", "new"])
def test_whole_arguments_do_not_run_after_an_ending_that_is_not_good(claude, ending):
    chat = claude.chat(calls(WHOLE, WHOLE, ending=ending), "Done.")
    assert results(claude.converse("agent", chat, [claude.pay])) == ["error", "error"]
    assert claude.paid == []


@pytest.mark.parametrize("loop", LOOPS[:3])
def test_malformed_arguments_do_not_run_and_their_whole_sibling_does(gpt, loop):
    chat = gpt.chat(calls(*(("pay", text) for text in MALFORMED), WHOLE), "Done.")
    messages = gpt.converse(loop, chat, [gpt.pay])
    assert (gpt.paid, sorted(results(messages))) == ([1250], [*ERRORS, "success"])


def test_anthropics_stream_is_not_mended_either(provider):
    way = Way(provider, "anthropic", streams=True)
    chat = way.chat(calls(*(("pay", text) for text in MALFORMED)), "Done.")
    assert (results(way.converse("agent", chat, [way.pay])), way.paid) == (ERRORS, [])


def test_a_blocking_stream_and_a_served_agent_refuse_a_mended_call_too(provider):
    way = Way(provider, "openai", streams=True)
    agent = Agent(model=way.chat(*[calls(HALF), "Done."] * 2), tools=[way.pay])
    *_, last = agent.stream_sync("Go")
    served = way.invoke(agent.graph, config=THREAD)
    for messages in (last.payload["result"].messages, served["messages"]):
        assert (results(messages), way.paid) == (["error"], [])


def test_a_call_without_arguments_is_whole(each):
    each.converse("agent", each.chat(calls(("pay", "")), "Done."), [each.pay])
    assert each.paid == [0]


def test_an_agent_stops_asking_after_three_such_replies_and_its_session_goes_on(each):
    chat = each.chat(*[calls(HALF, ending="length")] * 3, "Hello.")
    agent = Agent(model=chat, tools=[each.pay])
    assert each.run(agent, session_id="s").stop_reason == "max_tokens"
    assert (each.run(agent, session_id="s").output, each.paid) == ("Hello.", [])


def test_a_prebuilt_agent_stops_asking_too(each):
    chat = each.chat(*[calls(HALF, ending="length")] * 3, "Hello.")
    messages = each.converse("react_v2", chat, [each.pay])
    assert "could not be run" in messages[-1].text and len(each.provider.requests) == 3
    assert each.converse("react_v2", chat, [each.pay], [*messages, "Hi"])[-1].text == "Hello."


def test_a_refused_call_of_a_direct_tool_does_not_end_the_run(gpt):
    chat = gpt.chat(calls(HALF), calls(WHOLE))
    assert gpt.converse("react_v2", chat, [tool(gpt.pay, return_direct=True)])[-1].text == "Paid."


NODES = {
    "invokes": lambda chat, messages: chat.invoke(messages),
    "joins": lambda chat, messages: reduce(operator.add, chat.stream(messages)),
    "converts": lambda chat, messages: message_chunk_to_message(NODES["joins"](chat, messages)),
}


@pytest.mark.parametrize("ending", ["length", None, "cut"])
@pytest.mark.parametrize("node", NODES)
def test_a_tool_node_refuses_what_a_users_own_node_hands_it(each, node, ending):
    if node == "invokes" and not each.streams and (ending == "cut" or each.name == "anthropic"):
        ending = "length"  # a reply that is not streamed has no such fault
    chat = each.chat(calls(WHOLE if ending == "cut" else HALF, ending=ending)).bind_tools(
        [each.pay]
    )

    def model(state):
        messages = state["messages"]
        return {"messages": [AIMessage("Bye.") if messages[1:] else NODES[node](chat, messages)]}

    messages = each.invoke(own_loop(model, [each.pay]).compile())["messages"]
    assert (each.paid, results(messages)) == ([], ["error"])


@pytest.mark.parametrize("how", ["list", "reducer", "sent"])
def test_a_tool_node_refuses_a_mended_chunk_however_it_arrives(provider, how):
    way = Way(provider, "openai", False)
    written = {"name": "pay", "args": HALF[1], "id": "c", "index": 0}
    chunk = AIMessageChunk("", tool_call_chunks=[written])
    if how == "sent":
        builder = own_loop(lambda _: {}, [way.pay])
        builder.add_conditional_edges("__start__", lambda _: [Send("tools", chunk.tool_calls)])
        replies = builder.compile(interrupt_after=["tools"]).invoke({"messages": [chunk]})
        replies = replies["messages"]
    else:
        replies = ToolNode([way.pay]).invoke(add_messages([], chunk) if how != "list" else [chunk])
    assert (way.paid, results(replies)) == ([], ["error"])


def test_a_validation_node_does_not_pass_a_call_that_was_cut_off():
    def pay(amount: int): ...

    mended = {"name": "pay", "args": {"amount": 12}, "id": "c"}
    reply = AIMessage("", tool_calls=[mended], response_metadata={"finish_reason": "length"})
    assert ValidationNode([pay]).invoke([reply])[0].additional_kwargs == {"is_error": True}


def test_a_person_may_edit_the_arguments_of_a_whole_reply(each, saver):
    chat = each.chat(calls(WHOLE), "Done.")
    graph = create_react_agent(chat, [each.pay], checkpointer=saver, interrupt_before=["tools"])
    reply = each.invoke(graph, config=THREAD)["messages"][-1]
    reply.tool_calls[0]["args"] = {"amount": 7}
    graph.update_state(THREAD, {"messages": [reply]})
    assert (graph.invoke(None, THREAD)["messages"][-1].text, each.paid) == ("Done.", [7])


def test_a_mended_call_stays_refused_across_a_pause(provider):
    way = Way(provider, "openai", streams=True)
    chat = way.chat(calls(HALF))
    builder = own_loop(lambda state: {"messages": [chat.invoke(state["messages"])]}, [way.pay])
    graph = builder.compile(InMemorySaver(), interrupt_before=["tools"], interrupt_after=["tools"])
    way.invoke(graph, config=THREAD)
    assert (results(graph.invoke(None, THREAD)["messages"]), way.paid) == (["error"], [])


def test_a_stream_that_breaks_off_in_a_call_is_asked_for_again(provider):
    way = Way(provider, "anthropic", streams=True)
    chat = way.chat(Says("So", [HALF], "cut"), calls(WHOLE), "Done.")
    assert results(way.converse("react_v2", chat, [way.pay])) == ["success"]
    assert way.paid == [1250]


def test_a_scripted_malformed_call_is_one_when_streamed_too(gpt):
    broken = AIMessage("", invalid_tool_calls=[{"name": "pay", "args": HALF[1], "id": "c"}])
    messages = gpt.converse("agent", ScriptedModel([broken, "Done."]), [gpt.pay])
    assert (gpt.paid, results(messages)) == ([], ["error"])


def test_a_tool_node_refuses_a_number_that_json_lacks(gpt):
    reply = gpt.chat(calls(("pay", '{"amount": NaN}'), ("pay", '{"amount": 1e999}'))).invoke("Go")
    assert (results(ToolNode([gpt.pay]).invoke([reply])), gpt.paid) == (["error"] * 2, [])
