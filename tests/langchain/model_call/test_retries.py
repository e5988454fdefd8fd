"""Which failures are retried, how often, and after how long."""

import asyncio
import gc
import threading
import time
import urllib.error
from contextlib import nullcontext
from email.message import Message
from email.utils import formatdate

import httpx
import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import RunnableLambda
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import AzureChatOpenAI, ChatOpenAI

from perdure._langchain.model_call import call
from perdure._langchain.model_call.clients import set_up
from perdure._model.policies import retry_delay
from perdure.agents import Agent
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import create_react_agent
from perdure.testing import ScriptedModel
from perdure.types import RetryPolicy
from tests.agents.provider_mock import SILENCE, Status
from tests.agents.scripts import add, text_in
from tests.langchain.model_call.ways import Way


@pytest.mark.parametrize("wrap", [lambda chat: chat, lambda chat: chat.bind(temperature=0)])
def test_a_clients_own_retries_do_not_multiply_an_agents(each, wrap):
    chat = each.chat(*[503] * 9, max_retries=5)
    with pytest.raises(Exception, match="Status 503"):
        each.run(Agent(model=wrap(chat), tools=[add], model_retries=2))
    assert len(each.provider.requests) == 3
    assert (chat.root_client if each.name == "openai" else chat._client).max_retries == 5


@pytest.mark.parametrize("own", [0, 1])
def test_a_prebuilt_agent_retries_as_often_as_its_client_would(each, own):
    with pytest.raises(Exception, match="Status 429"):
        each.invoke(create_react_agent(each.chat(*[429] * 9, max_retries=own), []))
    assert len(each.provider.requests) == own + 1


def test_a_model_that_retries_by_itself_is_not_retried():
    class Persistent(ScriptedModel):
        max_retries: int = 6

    down = [ConnectionError("Down.")] * 9
    plain, persistent = ScriptedModel(down), Persistent(down)
    wrapped = plain.with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    for model in (wrapped, persistent):
        with pytest.raises(ConnectionError):
            Agent(model=model).run_sync("Go")
    assert (len(plain.calls), len(persistent.calls)) == (2, 1)


def test_the_provider_says_whether_and_when_to_retry(each, monkeypatch):
    waits, wait = [], call._wait
    monkeypatch.setattr(call, "_wait", lambda *given: waits.append(wait(*given)) or 0)
    again = Status(400, {"x-should-retry": "true", "retry-after-ms": "1500", "retry-after": "9"})
    chat = each.chat(
        again, Status(429, {"retry-after": "7"}), Status(500, {"x-should-retry": "false"})
    )
    with pytest.raises(Exception, match="Status 500"):
        each.run(Agent(model=chat, model_retries=9))
    assert waits == [1.5, 7]


def test_a_silent_provider_times_out_and_is_asked_again(each):
    agent = Agent(model=each.chat(SILENCE, *["Here."] * 4), model_timeout=0.5)
    assert each.run(agent).output == "Here."


def test_a_models_own_timeout_holds(provider):
    way = Way(provider, "anthropic", False)
    with pytest.raises(Exception, match="timed out"):
        way.invoke(create_react_agent(way.chat(SILENCE, timeout=0.2, max_retries=0), []))


@pytest.mark.parametrize(("allowed", "ends_whole"), [(5, True), (0.05, False)])
def test_an_openai_stream_may_be_silent_for_as_long_as_is_allowed(provider, allowed, ends_whole):
    class Slow(ChatOpenAI):
        stream_chunk_timeout: float = 0.01  # LangChain's default, of two minutes

        async def _astream(self, *args, **kwargs):
            await asyncio.wait_for(asyncio.sleep(0.3), self.stream_chunk_timeout)
            ending = {"finish_reason": "stop"}
            yield ChatGenerationChunk(message=AIMessageChunk("Here."), generation_info=ending)

    async def heard():
        agent = Agent(model=model, model_timeout=allowed, model_retries=0)
        return text_in([event async for event in agent.stream("Go")])

    model = Slow(api_key="none", base_url=provider.url)
    with nullcontext() if ends_whole else pytest.raises(TimeoutError, match="sent nothing"):
        assert asyncio.run(heard()) == ["Here."]


def test_any_silent_model_times_out_in_an_async_run():
    async def hang(_):
        await asyncio.Event().wait()

    agent = Agent(model=RunnableLambda(hang), model_timeout=0.05, model_retries=0)
    with pytest.raises(TimeoutError, match=r"nothing for 0\.05 seconds"):
        asyncio.run(agent.run("Go"))


class ChatOllama(BaseChatModel):
    """Streams `pieces`. Like the real one, it names its provider only beside its ending."""

    pieces: object
    _llm_type = "chat-ollama"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    def _stream(self, *args, **kwargs):
        for piece in self.pieces():
            about = None if piece else {"done_reason": "stop", "model_provider": "ollama"}
            yield ChatGenerationChunk(message=AIMessageChunk(piece), generation_info=about)


def test_any_silent_model_times_out_in_a_sync_run_and_is_heard_no_more():
    wake, ended, said = threading.Event(), threading.Event(), []

    def pieces():
        try:
            wake.wait(60)
            for piece in "ab":
                said.append(piece)
                yield piece
        finally:
            ended.set()

    with pytest.raises(TimeoutError, match=r"nothing for 0\.05 seconds"):
        list(Agent(model=ChatOllama(pieces=pieces), model_timeout=0.05).stream_sync("Go"))
    wake.set()
    gc.collect()
    assert ended.wait(60) and said == ["a"]


def test_a_sync_stream_may_be_longer_than_its_buffer():
    agent = Agent(model=ChatOllama(pieces=lambda: ["a"] * 600 + [""]))
    assert len(text_in(agent.stream_sync("Go"))) == 600
    graph = create_react_agent(agent.model.chat, [])
    assert len([*graph.stream({"messages": ["Go"]}, stream_mode="messages")]) > 600


def test_a_stream_of_ollama_that_breaks_off_is_asked_for_again(monkeypatch):
    monkeypatch.setattr(call, "_FIRST_WAIT", 0.0)
    replies = iter([["Pay 12"], ["Pay 12", "50", ""]])
    *_, last = Agent(model=ChatOllama(pieces=lambda: next(replies))).stream_sync("Go")
    assert last.payload["result"].output == "Pay 1250"


@pytest.mark.parametrize(("own", "tries"), [(None, 1), (0, 2)])
def test_bedrock_retries_by_itself_unless_it_is_told_not_to(monkeypatch, own, tries):
    class ChatBedrockConverse(ScriptedModel):
        max_retries: int | None = own

    monkeypatch.setattr(call, "_FIRST_WAIT", 0.0)
    model = ChatBedrockConverse([ConnectionError("Down.")] * 9)
    with pytest.raises(ConnectionError):
        Agent(model=model, model_retries=1).run_sync("Go")
    assert len(model.calls) == tries


def test_fallbacks_are_kept_with_tools_and_with_a_typed_result(each):
    def agent(**options):
        spare = ScriptedModel(['{"n": 1}'])
        return Agent(model=each.chat(503).with_fallbacks([spare]), model_retries=0, **options)

    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    assert each.run(agent(output_schema=schema)).parsed == {"n": 1}
    assert each.run(agent(tools=[add])).output == '{"n": 1}'
    assert len(each.provider.requests) == 2


@pytest.mark.parametrize(("status", "attempts"), [(429, 3), (529, 3), (400, 1), (401, 1)])
def test_a_retry_policy_retries_a_providers_error_only_if_it_may_pass(each, status, attempts):
    chat = each.chat(*[status] * 3, max_retries=0)
    policy = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(MessagesState).add_edge(START, "ask")
    builder.add_node("ask", lambda state: chat.invoke(state["messages"]), retry_policy=policy)
    with pytest.raises(Exception, match=f"Status {status}"):
        each.invoke(builder.compile())
    assert len(each.provider.requests) == attempts


def of_httpx(status, headers):
    response = httpx.Response(status, headers=headers)
    return httpx.HTTPStatusError("", request=None, response=response)


def of_urllib(status, headers):
    message = Message()
    for header in headers.items():
        message.add_header(*header)
    return urllib.error.HTTPError("", status, "", message, None)


@pytest.mark.parametrize("error", [of_httpx, of_urllib])
def test_a_retry_policy_waits_as_long_as_a_server_asks(error):
    def delay(status, asked):
        return retry_delay([RetryPolicy(jitter=False)], error(status, {"Retry-After": asked}), 1, 0)

    asked = ["20", "0", "9999", "soon", "-1", "nan"]
    assert [delay(429, one) for one in asked] == [20, 0.5, 128, 0.5, 0.5, 0.5]
    assert delay(503, formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=20)
    assert delay(404, "20") is None


def test_other_clients_get_a_timeout_on_a_copy_that_leaves_them_usable(provider):
    azure = AzureChatOpenAI(azure_endpoint=provider.url, api_key="none", api_version="1", model="m")
    provider.script = [503, 503, "Hi."]
    with pytest.raises(Exception, match="Status 503"):
        Agent(model=azure, model_retries=1).run_sync("Go")
    gemini = ChatGoogleGenerativeAI(model="gemini-2.5-flash", api_key="none", base_url=provider.url)
    assert set_up(gemini, False, 7).runnable.timeout == 7
    gc.collect()
    assert azure.invoke("Go").text == "Hi."
    assert gemini.timeout is None and not gemini.client._api_client._httpx_client.is_closed
