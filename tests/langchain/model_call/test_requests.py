"""Nothing is sent that a provider refuses, and one bad turn does not end a session."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate

from perdure._langchain.model_call.requests import sendable
from perdure._langchain.model_call.tool_calls import with_judged_calls
from perdure.agents import Agent
from perdure.prebuilt import create_react_agent
from tests.agents.provider_mock import Status
from tests.langchain.model_call.ways import LOOPS, Way
from tests.support.provider_replies import Says, calls
from tests.support.provider_rules import CORRUPT


def image(data="iVBORw0KGgo="):
    return {"type": "image", "base64": data, "mime_type": "image/png"}


def asking(id="c", name="pay", **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": id}])


def result(content, id="c", **fields):
    return ToolMessage(content, tool_call_id=id, **fields)


MALFORMED = AIMessage("", invalid_tool_calls=[{"name": "pay", "args": '{"a": 1,', "id": "c"}])
THINKING = [{"type": "thinking", "thinking": "Let me"}]
HISTORIES = {
    "malformed": [MALFORMED, result("Error")],
    "malformed and unanswered": [MALFORMED],
    "repeated id": [asking(), result("1"), asking(), result("2")],
    "made-up name": [asking(name="multi_tool.parallel"), result("No.", status="error")],
    "empty list": [asking(), result([])],
    "rows": [asking(), result([{"type": "file", "name": "a.txt"}, {"type": "text", "size": 3}])],
    "image": [asking(), result([{"type": "text", "text": "Look"}, image()])],
    "text and image": [asking(), result(["Look", image()])],
    "blank": [AIMessage([]), HumanMessage([]), AIMessage("\n"), HumanMessage(""), AIMessage("")],
    "half a thought": [AIMessage(THINKING, response_metadata={"stop_reason": "max_tokens"})],
    "half a character": [asking(), result("caf\udce9")],
    "half a character in a block": [asking(), result([{"type": "text", "text": "caf\udce9"}])],
    "half a character in a call": [asking(to={"names": ["\ud83d"]}), result("1")],
    "rows named like blocks": [
        *(asking("a"), result([{"type": "json", "size": 3}], "a")),
        *(asking("b"), result([{"type": "search_result", "content": "Oslo"}], "b")),
    ],
}


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("history", HISTORIES)
def test_a_stored_turn_that_providers_would_refuse_is_sent_mended(provider, name, history):
    way, given = Way(provider, name, False), [HumanMessage("Go"), *HISTORIES[history], "Again"]
    before = repr(given)
    for loop in ("agent", "react_v2"):
        copies = [one if isinstance(one, str) else one.model_copy() for one in given]
        assert way.converse(loop, way.chat("Fine."), [way.pay], copies)[-1].text == "Fine."
    assert (provider.refused, repr(given)) == ([], before)


@pytest.mark.parametrize("history", [name for name in HISTORIES if "character" not in name])
def test_the_mock_does_refuse_those_turns(provider, history):
    provider.script = ["Fine."] * 2
    for name in ("openai", "anthropic"):
        try:
            provider.chat(name).invoke(["Go", *HISTORIES[history], "Again"])
        except Exception as error:
            assert error.status_code == 400
    assert provider.refused


@pytest.mark.parametrize("loop", LOOPS)
def test_calls_that_share_an_id_each_run_and_have_their_own_result(each, loop):
    first, second, third = (("pay", {"amount": n}, "x") for n in (1, 2, 3))
    chat = each.chat(calls(first, second), calls(third), calls(third), "Done.")
    assert each.converse(loop, chat, [each.pay])[-1].text == "Done."
    assert (sorted(each.paid), each.provider.refused) == ([1, 2, 3, 3], [])
    earlier, later = (request["messages"] for request in each.provider.requests[-2:])
    assert later[: len(earlier)] == earlier  # for the provider's cache


@pytest.mark.parametrize("loop", ["agent", "react_v2"])
def test_thinking_goes_back_with_its_calls(claude, loop):
    cut = calls(("pay", '{"amount": 1'), thinking="Hm.", ending="length")
    chat = claude.chat(cut, calls(("pay", {}), thinking="Now."), Says(thinking="So."), "Hi.")
    messages = claude.converse(loop, chat, [claude.pay])
    assert claude.converse(loop, chat, [claude.pay], [*messages, "More"])[-1].text == "Hi."
    assert claude.provider.refused == [] and "Now." in json.dumps(claude.provider.requests[-1])


def test_the_messages_of_a_prompt_template_are_mended_too(claude):
    prompt = ChatPromptTemplate([("system", "Be brief."), ("placeholder", "{messages}")])
    chat = claude.chat(Says("So, ", ending="pause_turn"), "fine.")
    graph = create_react_agent(chat, [claude.pay], prompt=prompt)
    output = claude.invoke(graph, ["Go", *HISTORIES["repeated id"], "Again"])
    assert (output["messages"][-1].text, claude.provider.refused) == ("So, fine.", [])


def test_a_cut_call_of_openais_responses_api_goes_back_well_formed(provider):
    written = {"type": "function_call", "call_id": "c", "name": "pay", "arguments": '{"amount": 12'}
    mended = {"name": "pay", "args": {"amount": 12}, "id": "c"}
    reply = with_judged_calls(AIMessage([{**written, "id": "fc_1"}], tool_calls=[mended]))
    chat = provider.chat("openai", use_responses_api=True)
    sent = chat._get_request_payload(sendable([reply, result("Error")]))["input"]
    assert reply.tool_calls == []
    assert [(one["call_id"], one.get("arguments")) for one in sent] == [("c", "{}"), ("c", None)]


def screenshots(*data):
    shots = iter(data)

    def screenshot() -> list:
        """Look."""
        return [image(next(shots))]

    return screenshot


def test_a_tools_image_reaches_the_model(each):
    chat = each.chat(calls(("screenshot", {}), ("screenshot", {})), "Nice.")
    assert each.run(Agent(model=chat, tools=[screenshots("AAAA", "BBBB")])).output == "Nice."
    sent = json.dumps(each.provider.requests[-1])
    assert "AAAA" in sent and "BBBB" in sent and not each.provider.refused


def test_a_tools_image_that_the_provider_refuses_is_left_out_and_no_other(each):
    chat = each.chat(*[calls(("screenshot", {}))] * 3, "Nice.")
    agent = Agent(model=chat, tools=[screenshots("AAAA", CORRUPT, "BBBB")])
    assert each.run(agent).output == "Nice."
    sent = json.dumps(each.provider.requests[-1])
    assert all(part in sent for part in ("AAAA", "BBBB", "refused to read it"))
    assert len(each.provider.refused) == 1


@pytest.mark.parametrize("architecture", ["react", "self-refine"])
@pytest.mark.parametrize("bad", [[{"type": "text", "text": "See?"}, image(CORRUPT)], CORRUPT])
def test_a_prompt_that_the_provider_refuses_fails_only_its_own_turn(gpt, architecture, bad):
    agent = Agent(model=gpt.chat(*["No issues."] * 4), architecture=architecture)
    with pytest.raises(Exception, match="Could not process"):
        gpt.run(agent, bad, session_id="s")
    for prompt in ("Never mind.", "Hello?"):
        assert gpt.run(agent, prompt, session_id="s").stop_reason == "completed"
    sent = json.dumps(gpt.provider.requests[-1])
    assert "Never mind." in sent and ("See?" in sent) == isinstance(bad, list)


def test_a_refusal_for_another_cause_withholds_nothing(gpt):
    agent = Agent(model=gpt.chat(*[Status(400, message="No credit.")] * 3, "Back."))
    for prompt in ("Refund A1.", "Well?"):
        with pytest.raises(Exception, match="No credit"):
            gpt.run(agent, prompt, session_id="s")
    assert gpt.run(agent, "Now?", session_id="s").output == "Back."
    assert "Refund A1." in json.dumps(gpt.provider.requests[-1])


def test_anthropics_search_results_reach_openai_as_text(gpt):
    text = [{"type": "text", "text": "It rains."}]
    found = [{"type": "search_result", "source": "s", "title": "Oslo", "content": text}]
    gpt.converse("agent", gpt.chat("Fine."), [gpt.pay], ["Go", asking(), result(found)])
    assert json.loads(gpt.provider.requests[0]["messages"][-1]["content"]) == found


def test_an_attachment_that_the_client_cannot_send_does_not_end_the_session(gpt):
    def report():
        return [{"type": "file", "url": f"{gpt.provider.url}/report.pdf"}]

    agent = Agent(model=gpt.chat(calls(("report", {})), "One.", "Two."), tools=[report])
    assert [gpt.run(agent, session_id="s").output for _ in range(2)] == ["One.", "Two."]
