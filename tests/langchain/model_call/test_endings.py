"""Only a reply with a good ending is an answer."""

import typing

import pytest
from anthropic.types import StopReason
from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason
from langchain_core.messages import AIMessage
from openai.types.chat import chat_completion, chat_completion_chunk
from openai.types.responses import ResponseStatus
from openai.types.responses.response import IncompleteDetails
from pydantic import BaseModel

from perdure._langchain.model_call.endings import KNOWN, ending_of
from perdure.agents import END, START, Agent, Team, Workflow, tool
from perdure.errors import IncompleteReplyError
from perdure.graph import MessagesState, StateGraph
from perdure.prebuilt import create_react_agent
from tests.agents.scripts import call, calls_made, model, scripted
from tests.support.provider_replies import Says, calls


def words_in(hint):
    return {hint} if isinstance(hint, str) else set().union(*map(words_in, typing.get_args(hint)))


def field_of(kind, name):
    return kind.model_fields[name].annotation


@pytest.mark.parametrize(
    ("hint", "good"),
    [
        (StopReason, "end_turn stop_sequence tool_use"),
        (BetaStopReason, "end_turn stop_sequence tool_use"),
        (field_of(chat_completion.Choice, "finish_reason"), "stop tool_calls function_call"),
        (field_of(chat_completion_chunk.Choice, "finish_reason"), "stop tool_calls function_call"),
        (ResponseStatus, "completed"),
        (field_of(IncompleteDetails, "reason"), ""),
    ],
)
def test_every_ending_in_the_providers_own_types_is_classified(hint, good):
    assert words_in(hint) and words_in(hint) <= KNOWN.keys()
    assert {word for word in words_in(hint) if KNOWN[word] == "completed"} == set(good.split())


def ending(**about):
    return ending_of(AIMessage("", response_metadata=about))


def test_gemini_has_one_good_ending():
    good = [one.name for one in FinishReason if ending(finish_reason=one.name) == "completed"]
    assert good == ["STOP"]


@pytest.mark.parametrize(
    ("about", "expected"),
    [
        ({}, "completed"),
        ({"finish_reason": None, "status": "ok"}, "completed"),
        ({"stopReason": "end_turn"}, "completed"),
        ({"stopReason": "guardrail_intervened"}, "content_filter"),
        ({"done_reason": "stop"}, "completed"),
        ({"done_reason": "length"}, "max_tokens"),
        ({"done_reason": "unload"}, "incomplete"),
        ({"finish_reason": "tool_callstool_calls"}, "completed"),
        ({"finish_reason": "lengthstop"}, "max_tokens"),
        ({"finish_reason": "stopped_by_error"}, "incomplete"),
        ({"status": "incomplete", "incomplete_details": {"reason": "steered"}}, "incomplete"),
        ({"prompt_feedback": {"block_reason": "SAFETY"}}, "content_filter"),
        ({"prompt_feedback": {"block_reason": 0}, "finish_reason": "STOP"}, "completed"),
    ],
)
def test_other_providers_endings(about, expected):
    assert ending(**about) == expected


class Total(BaseModel):
    total: int


BAD = {
    "openai": {"length": "max_tokens", "content_filter": "content_filter", "odd": "incomplete"},
    "anthropic": {
        "length": "max_tokens",
        "model_context_window_exceeded": "context_window",
        "schema_enforcement_failed": "invalid_reply",
    },
}


@pytest.mark.parametrize("schema", [None, Total])
def test_the_stop_reason_names_a_bad_ending_and_nothing_is_parsed_or_retried(each, schema):
    agent = Agent(model=each.chat(), output_schema=schema)
    for word, reason in BAD[each.name].items():
        each.provider.script = [Says('{"total": 1}', ending=word)]
        result = each.run(agent, session_id="s")
        assert (result.stop_reason, result.output, result.parsed) == (reason, '{"total": 1}', None)
    assert (len(each.provider.requests), result.usage.model_calls) == (3, 1)


@pytest.mark.parametrize("schema", [None, Total])
def test_a_refusal_is_named_and_the_session_goes_on(each, schema):
    agent = Agent(model=each.chat(Says(refusal="I cannot."), "Hello."))
    result = each.run(agent, session_id="s", output_schema=schema)
    assert (result.stop_reason, result.parsed, len(result.messages)) == ("refusal", None, 2)
    assert result.output == "I cannot." or each.streams or each.name == "anthropic"
    assert each.run(agent, session_id="s").output == "Hello."


def test_a_paused_turn_goes_on(claude):
    chat = claude.chat(Says("Let me look. ", ending="pause_turn"), "It is 7.")
    result = claude.run(Agent(model=chat))
    assert (result.output, result.stop_reason) == ("Let me look. It is 7.", "completed")
    assert claude.provider.requests[1]["messages"][-1]["role"] == "assistant"
    assert result.usage.total_tokens == 2200


def test_a_turn_that_only_pauses_is_not_completed():
    paused = AIMessage("Hm.", response_metadata={"stop_reason": "pause_turn"})
    assert scripted(*[paused] * 11).run_sync("Go").stop_reason == "incomplete"


def half(text="The dose is 1"):
    return AIMessage(text, response_metadata={"finish_reason": "content_filter"})


GOOD, PLAN = {"score": 1}, {"steps": ["Look."]}
THOUGHTS = [{"thoughts": ["a"]}, GOOD]
SCRIPTS = {
    "plan-and-execute": [PLAN, "Looked.", "Answer."],
    "rewoo": [{"steps": []}, "Answer."],
    "reflexion": ["Draft.", {"score": 0}, "Lesson.", "Answer.", GOOD],
    "self-refine": ["Answer.", "No issues."],
    "tree-of-thoughts": [*THOUGHTS, "Answer."],
}


@pytest.mark.parametrize("architecture", SCRIPTS)
def test_any_reply_of_any_architecture_ends_the_run_with_its_reason(architecture):
    script = SCRIPTS[architecture]
    assert scripted(*script, architecture=architecture).run_sync("Go").stop_reason == "completed"
    for n in range(len(script)):
        agent = scripted(*script[:n], half(), architecture=architecture, output_schema=Total)
        result = agent.run_sync("Go")
        assert (result.stop_reason, result.parsed) == ("content_filter", None)
        assert calls_made(agent) == n + 1


TEAMS = {
    "router": lambda one: Team.router({"a": one}, model=model({"route": "a"})),
    "swarm": lambda one: Team.swarm({"a": one, "b": scripted()}, max_handoffs=0),
    "debate": lambda one: Team.debate([one, scripted("The dose is 1")]),
    "judge": lambda one: Team.debate([scripted("a"), scripted("b")], judge=one, rounds=1),
    "actor": lambda one: Team.actor_critic(one, scripted(GOOD)),
    "critic": lambda one: Team.actor_critic(scripted("Draft."), one),
    "blackboard": lambda one: Team.blackboard({"a": one}, model=model({"agent": "a"})),
}


@pytest.mark.parametrize("team", TEAMS)
def test_a_members_half_answer_is_not_the_teams_whole_one(team):
    assert TEAMS[team](scripted(half())).run_sync("Go").stop_reason == "content_filter"


def test_a_debate_first_waits_for_the_approval_that_another_debater_needs():
    careful = scripted(
        call("act"), "Done.", tools=[tool(lambda: "Ok", name="act", destructive=True)]
    )
    team = Team.debate([scripted(half()), careful])
    assert team.run_sync("Go", session_id="s").interrupted
    assert team.resume_sync("s", True).stop_reason == "content_filter"


def test_a_lead_is_told_that_its_worker_did_not_finish():
    delegate = call("delegate", worker="a", task="Go")
    team = Team.supervisor({"a": scripted(half())}, model=model(delegate, "Sorry."))
    caller = scripted(call("a", task="Go"), "Sorry.", tools=[scripted(half()).as_tool("a")])
    for agent in (team, caller):
        told = agent.run_sync("Go").messages[2]
        assert told.status == "error" and "content_filter" in told.text


def test_an_architecture_of_ones_own_cannot_call_half_a_reply_completed():
    class Own:
        name = "own"

        def build(self, flow):
            flow.step("answer", self.answer)

        async def answer(self, turn):
            return turn.finish(f"So: {(await turn.reply(turn.messages)).text}")

    assert scripted(half(), architecture=Own()).run_sync("Go").stop_reason == "content_filter"


def test_a_workflow_does_not_pass_half_an_answer_on():
    flow = Workflow("w")
    flow.add_node("ask", scripted(half()))
    flow.add_edge(START, "ask")
    flow.add_edge("ask", END)
    with pytest.raises(IncompleteReplyError) as raised:
        flow.run_sync("Go")
    assert (raised.value.stop_reason, raised.value.output) == ("content_filter", "The dose is 1")


def test_a_graph_gets_a_nodes_half_output_only_with_its_stop_reason():
    class Output(MessagesState):
        output: str

    class Reasoned(Output):
        stop_reason: str

    def run(state):
        builder = StateGraph(state).add_node("a", scripted(half())).add_edge(START, "a")
        return builder.compile().invoke({"messages": ["Go"]})

    assert run(Reasoned)["stop_reason"] == "content_filter"
    with pytest.raises(IncompleteReplyError):
        run(Output)


def test_a_prebuilt_agent_structures_only_whole_replies(each):
    def structured(ending=None):
        text = '{"total": 12}'
        return (
            Says(text, ending=ending)
            if each.name == "openai"
            else calls(("Total", text), ending=ending)
        )

    graph = create_react_agent(each.chat("12.", structured()), [], response_format=Total)
    assert each.invoke(graph)["structured_response"] == Total(total=12)
    for script in (["1250.", structured("length")], [Says("12", ending="length")]):
        each.provider.script = script
        with pytest.raises(IncompleteReplyError, match="limit of output tokens"):
            each.invoke(graph)
