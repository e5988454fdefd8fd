"""Tokens are counted and priced, whether or not the provider reports them."""

import pytest
from genai_prices import Usage, calc_price
from langchain_core.language_models import FakeListChatModel

from perdure._langchain.model_call.tokens import price
from perdure._model.records import ModelCall
from perdure.agents import Agent, Budget, tool
from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import create_react_agent
from tests.langchain.model_call.ways import Way
from tests.support.provider_replies import Says, calls

LOOK = ("pay", {})


def test_a_budget_stops_each_kind_of_agent(each):
    chat, budget = each.chat(*[calls(LOOK)] * 9), Budget(tokens=1500)
    result = each.run(Agent(model=chat, tools=[each.pay], budget=budget))
    assert result.pending[0].value["used"] == result.usage.total_tokens == 2200
    each.invoke(create_react_agent(chat, [each.pay]), budget=budget)
    assert len(each.provider.requests) == 4


@pytest.mark.parametrize("budget", [Budget(tokens=1500), Budget(cost=0.0005)])
def test_a_budget_holds_by_estimate_when_no_usage_comes(gpt, budget):
    chat = gpt.chat(*[calls(LOOK, usage={})] * 9)
    result = gpt.run(Agent(model=chat, tools=[gpt.pay], budget=budget), "word " * 800)
    assert (result.interrupted, len(gpt.provider.requests)) == (True, 2)
    assert 2000 < result.usage.input_tokens < 2100


def test_an_estimate_does_not_pass_for_a_price(each):
    result = each.run(Agent(model=each.chat(Says("Hello.", usage={}))))
    assert result.usage.output_tokens > 0 and result.cost is None


def test_usage_is_not_asked_for_if_the_model_says_not_to(provider):
    way = Way(provider, "openai", streams=True)
    way.run(Agent(model=way.chat("Hi.", stream_usage=False)))
    assert "stream_options" not in provider.requests[0]


def test_a_budget_holds_for_a_nodes_own_model_that_reports_nothing():
    chat = FakeListChatModel(responses=["word " * 400])
    builder = StateGraph(MessagesState).add_node("ask", lambda _: chat.invoke("Go") and None)
    graph = builder.add_edge(START, "ask").add_edge("ask", "ask").compile(InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    (pause,) = graph.invoke({}, config, budget=Budget(tokens=1000))["__interrupt__"]
    assert pause.value == {"kind": "budget", "limit": "tokens", "used": 2 * (5 + 504)}


@pytest.mark.parametrize(
    ("split", "dollars_per_million"),
    [(None, 1.25), ((100_000, 0), 1.25), ((0, 100_000), 2), ((50_000, 50_000), 1.625)],
)
def test_writes_to_anthropics_cache_are_priced(provider, saver, split, dollars_per_million):
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 100_000}
    if split:
        names = ("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
        usage["cache_creation"] = dict(zip(names, split, strict=True))

    @tool(destructive=True)
    def act() -> str:
        """Act."""

    way = Way(provider, "anthropic", False)
    chat = way.chat(calls(("act", {}), usage=usage))
    paused = Agent(model=chat, tools=[act], architecture="self-refine", db=saver)
    cost = paused.run_sync("Go").cost  # from the stored record of the step that paused
    assert cost == pytest.approx(dollars_per_million / 10)
    assert way.run(Agent(model=way.chat(Says("Hi.", usage=usage)))).cost == pytest.approx(cost)


def test_a_given_price_comes_before_the_public_one():
    assert price(ModelCall("gpt-4o", 10**6, 10**6), {"gpt-4o": (1, 2)}) == 3


@pytest.mark.parametrize(
    "model", ["gpt-4.1-mini", "claude-haiku-4-5", "gemini-2.5-pro", "deepseek-chat"]
)
@pytest.mark.parametrize("counts", [(7, 3, 0, 0, 0), (900, 50, 300, 200, 80), (10**6, 9, 5, 0, 0)])
def test_a_price_is_the_public_lists_own(model, counts):
    names = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
    used = Usage(**{f"{name}_tokens": n or None for name, n in zip(names, counts, strict=True)})
    assert price(ModelCall(model, *counts), {}) == float(calc_price(used, model).total_price)


def test_counts_that_contradict_each_other_have_no_price():
    assert price(ModelCall("gpt-4.1-mini", 10, 1, 20), {}) is None
