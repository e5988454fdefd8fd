"""Model names, through the real provider packages, against a mock on loopback."""

import json
import sys

import pytest
from pydantic import BaseModel

from perdure._langchain.model_call import call as model_call
from perdure.agents import Agent, ModelConfigError
from perdure.testing import replay
from tests.agents.provider_mock import Cut, Provider
from tests.agents.scripts import Bank, add, call, events_of, text_in

# With their list prices for 1,000 tokens in and 100 out.
COSTS = {"gpt-4.1-mini": 0.00056, "claude-haiku-4-5": 0.0015}


@pytest.fixture(scope="module")
def server():
    with Provider() as running:
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def provider(server, monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, f"{server.url}/v1")
    for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"):
        monkeypatch.setenv(name, server.url)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "not-a-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(model_call, "_FIRST_WAIT", 0.0)
    server.reset()
    return server


@pytest.fixture(params=COSTS)
def name(request):
    return request.param


def test_a_named_model_calls_a_tool_and_is_priced(provider, name, way):
    provider.script = [call("add", a=20, b=22), "It is 42."]
    result = way.run(Agent("Be brief.", model=name, tools=[add]), "20 + 22?")
    first, second = provider.requests
    assert (result.output, first["model"]) == ("It is 42.", name)
    assert "Be brief." in json.dumps(first) and "Add two numbers." in json.dumps(first["tools"])
    assert '"42"' in json.dumps(second["messages"][-1])
    assert (result.usage.total_tokens, result.cost) == (2200, pytest.approx(2 * COSTS[name]))


@pytest.mark.parametrize("name", ["openai:local:7b", "anthropic:local:7b"])
def test_a_prefix_picks_the_provider(provider, name):
    provider.script = ["Hello."]
    result = Agent(model=name).run_sync("Hi")
    assert (result.output, result.cost, provider.requests[0]["model"]) == (
        "Hello.",
        None,
        "local:7b",
    )
    assert result.messages[-1].response_metadata["model_provider"] == name.split(":")[0]


def test_text_and_tool_calls_stream_across_a_pause(provider, name, tmp_path):
    bank, provider.script = Bank(), [call("pay", amount=1200), "It is paid."]
    with Agent(model=name, tools=[bank.pay], db=tmp_path / "a.db") as agent:
        assert events_of(agent.stream("Pay", session_id="s"))[-2].kind == "permission_ask"
    with Agent(model=name, tools=[bank.pay], db=tmp_path / "a.db") as agent:
        events = events_of(agent.stream(session_id="s", answer=True))
    assert (text_in(events), bank.paid()) == (["It i", "s pa", "id."], [1200])
    assert events[-1].payload["result"].usage.total_tokens == 2200
    assert [request["stream"] for request in provider.requests] == [True, True]


def test_a_rate_limit_an_outage_and_a_cut_connection_are_retried(provider, name, way):
    provider.script = [429, 503, Cut("Lost"), "At last."]
    assert way.run(Agent(model=name), "Hi").output == "At last."


@pytest.mark.parametrize("tidy", [False, True])
def test_a_cut_stream_starts_over_and_its_text_is_not_kept(provider, name, tidy):
    provider.script = [Cut("Lost for good", tidy), "Whole."]
    events = events_of(Agent(model=name).stream("Hi"))
    retry = [event.kind for event in events].index("model_retry")
    assert (text_in(events[:retry])[0], text_in(events[retry:])) == ("Lost", ["Whol", "e."])
    assert [message.text for message in events[-1].payload["result"].messages] == ["Hi", "Whole."]


@pytest.mark.parametrize(("status", "tries"), [(429, 2), (401, 1)])
def test_a_lasting_refusal_is_raised_and_the_run_resumes_later(provider, name, status, tries):
    agent, provider.script = Agent(model=name, model_retries=1), [*[status] * tries, "Back."]
    with pytest.raises(Exception, match=f"Status {status}"):
        agent.run_sync("Hi", session_id="s")
    assert len(provider.requests) == tries
    assert agent.resume_sync("s").output == "Back."


class City(BaseModel):
    people: int


@pytest.mark.parametrize("streams", [False, True])
def test_the_providers_structured_output_is_asked_for_and_checked(provider, name, streams):
    def reply(people):
        return json.dumps({"people": people}) if "gpt" in name else call("City", people=people)

    agent, provider.script = Agent(model=name, output_schema=City), [reply("many"), reply(7)]
    result = (
        events_of(agent.stream("Hi"))[-1].payload["result"] if streams else agent.run_sync("Hi")
    )
    first, second = provider.requests
    assert result.parsed == City(people=7)
    assert "City" in json.dumps(first.get("response_format") or first["tool_choice"])
    assert "valid integer" in json.dumps(second["messages"][-1])


def test_beside_other_tools_the_result_has_a_tool_of_its_own(provider, name, way):
    provider.script = [call("add", a=3, b=4), call("City", people=7), "Hello."]
    agent = Agent(model=name, tools=[add])
    assert way.run(agent, "Hi", session_id="s", output_schema=City).parsed == City(people=7)
    assert "people" in json.dumps(provider.requests[0]["tools"][1])
    assert way.run(agent, "Thanks", session_id="s").output == "Hello."


def test_a_missing_key_says_what_to_set_and_drawing_needs_none(name, monkeypatch):
    key = "OPENAI_API_KEY" if "gpt" in name else "ANTHROPIC_API_KEY"
    monkeypatch.delenv(key)
    agent = Agent(model=name)
    assert "tools" in agent.graph.get_graph().nodes
    with pytest.raises(ModelConfigError, match=f"Set the environment variable {key}"):
        agent.run_sync("Hi")


def test_a_replay_needs_no_key(name, provider, monkeypatch):
    provider.script = [call("add", a=3, b=4), "Seven."]
    recorded = Agent(model=name, tools=[add])
    recorded.run_sync("Hi", session_id="s")
    monkeypatch.delenv("OPENAI_API_KEY" if "gpt" in name else "ANTHROPIC_API_KEY")
    agent, saver = Agent(model=name, tools=[add]), recorded.graph.checkpointer
    replay(agent, saver, "s").check()
    assert replay(Agent(model=name), saver, "s").divergence.kind == "model"
    with pytest.raises(ModelConfigError, match="needs a key"):
        agent.run_sync("Hi")
    with pytest.raises(ModelConfigError, match="needs a key"):
        replay(agent, saver, "s", live=["model"])
    assert len(provider.requests) == 2


def test_a_missing_package_says_what_to_install(name, monkeypatch):
    extra = "openai" if "gpt" in name else "anthropic"
    monkeypatch.setitem(sys.modules, f"langchain_{extra}", None)
    with pytest.raises(ModelConfigError, match=f'pip install "langchain-{extra}>='):
        Agent(model=name).run_sync("Hi")


def test_another_provider_goes_through_langchain(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_groq", None)
    with pytest.raises(ModelConfigError, match="langchain-groq"):
        Agent(model="groq:llama").run_sync("Hi")
