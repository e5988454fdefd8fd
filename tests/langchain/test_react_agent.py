"""`create_react_agent`, beside LangGraph's and on its own."""

import asyncio
import itertools
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool

from perdure.checkpoint import connect
from perdure.graph import add_messages
from perdure.managed import RemainingSteps
from perdure.prebuilt import create_react_agent
from perdure.prebuilt.chat_agent_executor import AgentState, AgentStatePydantic
from perdure.types import Command, interrupt
from tests.langchain.test_tool_tasks import calling, replies
from tests.support.graphs import THREAD

ASK = {"messages": [("user", "2 3")]}


class Caller(BaseChatModel):
    """Calls `echo` on each word of a user's message, and otherwise repeats all that it sees."""

    @property
    def _llm_type(self):
        return "caller"

    def bind_tools(self, tools, **_):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def with_structured_output(self, schema):
        return RunnableLambda(lambda messages: {schema["title"]: [m.text for m in messages]})

    def _generate(self, messages, stop=None, run_manager=None, tools=None):
        if tools and messages[-1].type == "human":
            calls = [("echo", {"word": word}) for word in messages[-1].text.split()]
            (reply,) = calling(*calls, prefix=f"{len(messages)}.")["messages"]
        else:
            reply = AIMessage("|".join(message.text for message in messages[-4:]))
        return ChatResult(generations=[ChatGeneration(message=reply)])


def echo(word: str):
    """Repeat a word."""
    return word * 2


def answer_one_call(state):
    calls = state["messages"][-1].tool_calls
    return {"messages": [ToolMessage("by hook", tool_call_id=call["id"]) for call in calls[:1]]}


TOOLS = {"none": [], "plain": [echo], "direct": [tool(echo, return_direct=True)]}
OPTIONS = {
    "prompt": "Be brief.",
    "pre_model_hook": lambda state: {"llm_input_messages": state["messages"][-3:]},
    "post_model_hook": answer_one_call,
    "response_format": ("Sum up.", {"title": "seen"}),
}
CHOICES = [chosen for n in (0, 1, 4) for chosen in itertools.combinations(OPTIONS, n)]


def steps(package, tools, **options):
    agent = import_module(f"{package}.prebuilt").create_react_agent(Caller(), tools, **options)
    return [
        ([(m.type, m.text, m.name) for m in state["messages"]], state.get("structured_response"))
        for state in agent.stream(ASK, stream_mode="values")
    ]


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("chosen", CHOICES, ids="+".join)
@pytest.mark.parametrize("tools", TOOLS)
def test_each_step_is_as_on_langgraph(tools, chosen, version):
    options = {"name": "bot", **{name: OPTIONS[name] for name in chosen}}
    # LangGraph's v1 fails with a post-model hook, so its v2 is the measure for both.
    expected = steps("langgraph", TOOLS[tools], **options)
    assert steps("perdure", TOOLS[tools], version=version, **options) == expected


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_parallel_calls_pause_apart_and_run_once(saver, version):
    ran = []

    def echo(word: str):
        """Ask before the word 3."""
        ran.append(interrupt(word) if word == "3" else word)
        return ran[-1]

    agent = create_react_agent(Caller(), [echo], checkpointer=saver, version=version)
    assert [asked.value for asked in agent.invoke(ASK, THREAD)["__interrupt__"]] == ["3"]
    assert replies(agent.invoke(Command(resume="yes"), THREAD)) == ran == ["2", "yes"]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_call_that_is_edited_while_paused_runs_as_edited(saver, version):
    def echo(word: str):
        """Ask first."""
        return f"{word} {interrupt(word)}"

    agent = create_react_agent(Caller(), [echo], checkpointer=saver, version=version)
    message = agent.invoke({"messages": [("user", "old")]}, THREAD)["messages"][-1]
    message.tool_calls[0]["args"] = {"word": "new"}
    agent.update_state(THREAD, {"messages": [message]})
    assert replies(agent.invoke(Command(resume="yes"), THREAD)) == ["new yes"]


@dataclass(frozen=True)
class Frozen:
    messages: Annotated[list, add_messages]
    remaining_steps: RemainingSteps = 25


@pytest.mark.parametrize("schema", [AgentState, AgentStatePydantic, Frozen])
@pytest.mark.parametrize("shown", [None, "only this"])
def test_a_hook_chooses_what_the_model_sees_in_any_kind_of_state(schema, shown):
    def hook(_):
        return {"llm_input_messages": [HumanMessage(shown)]} if shown else {}

    agent = create_react_agent(Caller(), [], state_schema=schema, pre_model_hook=hook)
    assert [m.text for m in agent.invoke(ASK)["messages"]] == ["2 3", shown or "2 3"]


def test_functions_choose_the_model_and_the_prompt():
    async def choose(state, runtime):
        return Caller().bind_tools([echo]) if runtime.context == "tools" else Caller()

    async def prompt(state, config):
        return [("system", config["configurable"]["tone"]), *state["messages"]]

    agent, config = create_react_agent(choose, [echo], prompt=prompt), {"tone": "Dry."}
    outputs = [asyncio.run(agent.ainvoke(ASK, config, context=c)) for c in ("tools", "plain")]
    assert [output["messages"][-1].text for output in outputs] == ["2 3||22|33", "Dry.|2 3"]
    with pytest.raises(RuntimeError, match="ainvoke"):
        agent.invoke(ASK)


def test_a_name_is_made_into_a_model_by_langchain():
    with pytest.raises(ValueError, match="Unable to infer model provider"):
        create_react_agent("no-such-model", [echo])


def test_it_apologises_when_too_few_steps_are_left():
    output = create_react_agent(Caller(), [echo]).invoke(ASK, {"recursion_limit": 2})
    assert output["messages"][-1].text == "Sorry, need more steps to process this request."


def test_a_call_without_a_reply_never_reaches_the_model():
    with pytest.raises(ValueError, match="do not have a corresponding ToolMessage"):
        create_react_agent(Caller(), [echo]).invoke(calling(("echo", {"word": "a"})))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"version": "v3"}, "Invalid version"),
        ({"prompt": 3}, "unexpected type for `prompt`"),
        ({"state_schema": AgentState, "response_format": {}}, "structured_response"),
        ({"model": Caller().bind_tools([echo]), "tools": []}, "1 tools bound"),
        ({"model": Caller().bind_tools([tool("other")(echo)])}, "Missing tools"),
        ({"model": None}, "no bind_tools"),
        ({"promt": ""}, "promt"),
    ],
)
def test_a_wrong_argument_is_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        create_react_agent(**{"model": Caller(), "tools": [echo], **options})


def test_sends_that_carry_the_state_do_not_store_it_again(tmp_path):
    def size(turns):
        path = tmp_path / f"{turns}.db"
        with connect(path) as saver:
            agent = create_react_agent(Caller(), [echo], checkpointer=saver)
            for turn in range(turns):
                agent.invoke({"messages": [("user", f"a{turn} b{turn}")]}, THREAD)
        return path.stat().st_size

    empty = size(1)
    assert size(45) - empty < 4 * (size(15) - empty)  # 3 times if linear, 9 if quadratic
