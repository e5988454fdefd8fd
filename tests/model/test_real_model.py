"""A real model, served by llama.cpp on loopback. Run by `make test-model`."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from perdure.agents import Agent, tool
from perdure.prebuilt import create_react_agent
from perdure.testing import replay
from tests.agents.scripts import events_of, text_in
from tests.langchain.model_call.ways import own_loop
from tests.model.weather import local_model

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(600)


@contextmanager
def served(log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.model.local_model", str(port)]
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        patch.setenv("no_proxy", "127.0.0.1")
        with subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as server:
            try:
                while not is_up(f"http://127.0.0.1:{port}/health"):
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.2)
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                server.kill()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with served(tmp_path_factory.mktemp("model") / "server.log") as found:
        yield found


def is_up(health):
    with suppress(OSError), urllib.request.urlopen(health, timeout=5):
        return True
    return False


def test_a_conversation_replays_once_its_model_has_been_stopped(tmp_path):
    cities = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return f"It is 17 degrees and sunny in {city}."

    def agent(rules, **options):
        return Agent(rules, model=local_model(url), tools=[get_weather], max_turns=3, **options)

    with served(tmp_path / "server.log") as url, agent("Be brief.", db=tmp_path / "db") as first:
        first.run_sync("Call get_weather for Oslo.", session_id="s")
        last = events_of(first.stream("Say goodbye.", session_id="s"))[-1].payload["result"]
    before = [*cities]
    assert "Oslo" in before and not is_up(url.replace("/v1", "/health"))
    (result := replay(agent("Be brief."), tmp_path / "db", "s")).check()
    assert (result.values["output"], cities) == (last.output, before)
    assert "+ Be kind." in replay(agent("Be kind."), tmp_path / "db", "s").divergence.diff


def test_a_react_agent_streams_and_calls_a_tool_across_a_pause_and_a_new_process(url, tmp_path):
    def process(action):
        command = [sys.executable, "-m", "tests.model.weather", url, tmp_path / "t.db", action]
        return json.loads(subprocess.check_output(command, cwd=ROOT))

    assert process("start")["questions"] == ["Look up Oslo?"]
    ended = process("approve")
    *_, looked_up, (speaker, answer) = ended["messages"]
    assert looked_up == ["tool", "It is 17 degrees and sunny in Oslo."]
    assert (speaker, ended["questions"]) == ("ai", []) and "17" in answer
    assert len(ended["tokens"]) > 3 and "".join(ended["tokens"]) == answer


def test_an_agent_asks_for_approval_and_streams_its_answer(url, tmp_path):
    cities = []

    @tool(destructive=True)
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return f"It is 17 degrees and sunny in {city}."

    def agent():
        return Agent(model=local_model(url), tools=[get_weather], db=tmp_path / "a.db", max_turns=3)

    with agent() as first:
        paused = first.run_sync("Call get_weather for Oslo.", session_id="s", user_id="al")
    assert (paused.pending[0].value["args"], cities) == ({"city": "Oslo"}, [])
    with agent() as second:
        events = events_of(second.stream(session_id="s", user_id="al", answer=True))
    result = events[-1].payload["result"]
    assert (cities, result.stop_reason, result.usage.model_calls) == (["Oslo"], "completed", 2)
    assert len(text_in(events)) > 3 and "".join(text_in(events)) == result.output
    assert "17" in result.output and result.usage.output_tokens > 3


def test_a_call_that_the_model_is_cut_off_in_does_not_run(url):
    cities, prompt = [], "Call get_weather for Rio de Janeiro."

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return "Sunny."

    def streamed(max_tokens):
        bound = local_model(url, max_tokens).bind_tools([get_weather])
        first, *rest = bound.stream(prompt, stream_usage=True)
        return first + rest

    # The highest limit at which LangChain mends the arguments into a call for the wrong city.
    whole = streamed(60)
    assert whole.tool_calls[0]["args"] == {"city": "Rio de Janeiro"}
    limits = range(whole.usage_metadata["output_tokens"] - 3, 0, -1)
    mended = ((n, streamed(n).tool_calls[0]["args"]) for n in limits)
    limit = next(n for n, args in mended if args.get("city") in ("Rio", "Rio de"))
    chat = local_model(url, limit)

    agent = Agent(model=chat, tools=[get_weather], max_turns=1)
    results = [agent.run_sync(prompt), events_of(agent.stream(prompt))[-1].payload["result"]]
    conversations = [result.messages for result in results]
    bound = chat.bind_tools([get_weather])
    own = own_loop(lambda state: {"messages": [bound.invoke(state["messages"])]}, [get_weather])
    for graph in (create_react_agent(chat, [get_weather]), own.compile()):
        modes = {"stream_mode": ["messages", "values"], "interrupt_after": ["tools"]}
        chunks = graph.stream({"messages": [prompt]}, **modes)
        conversations.append([one for mode, one in chunks if mode == "values"][-1]["messages"])
    assert cities == []
    assert all("limit of output tokens" in messages[2].text for messages in conversations)


def test_a_session_outlives_the_real_servers_full_window(url):
    agent = Agent(model=local_model(url, 4))  # it reads 2,048 tokens, and does not say so
    with pytest.raises(Exception, match="context"):
        agent.run_sync("word " * 3000, session_id="s")
    assert agent.run_sync("Say hello.", session_id="s").output
