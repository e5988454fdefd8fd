"""A call that nobody listens to goes around LangChain's callbacks, and is the same call."""

import asyncio
import gc
import json
import re
import weakref
from contextlib import contextmanager, nullcontext
from decimal import Decimal
from functools import wraps
from typing import Annotated

import openai
import pytest
from langchain_core.callbacks import (
    BaseCallbackHandler,
    dispatch_custom_event,
    get_usage_metadata_callback,
)
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, StructuredTool, tool
from langchain_openai import AzureChatOpenAI, ChatOpenAI
from pydantic import BaseModel, Field, model_serializer

from perdure._langchain import audience
from perdure._langchain.model_call import clients
from perdure._langchain.model_call.clients import set_up
from perdure._langchain.model_call.direct import DirectModel
from perdure._langchain.tools import unheard
from perdure.agents import Agent, Budget
from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import START, MessagesState, StateGraph
from perdure.prebuilt import ToolNode, create_react_agent
from perdure.testing import ScriptedModel, replay
from perdure.threads import Threads
from tests.agents.provider_mock import HUM, Cut
from tests.agents.scripts import call, events_of, text_in
from tests.langchain.model_call.ways import Way
from tests.support.provider_replies import Says, calls

SCRIPT = [
    calls(("pay", {"amount": 5}, "a"), text="First I will pay."),
    calls(("pay", '{"amount": 1', "b"), ending="length"),
    calls(("pay", {"amount": "much"}, "c")),
    Says("It is paid, and there is no more to do."),
]


@pytest.fixture
def shortcuts(monkeypatch):
    """Notes each call that goes around the callbacks."""
    taken = []

    def noting(kind, function):
        return lambda *args: taken.append(kind) or function(*args)

    monkeypatch.setattr(DirectModel, "reply", noting("model", DirectModel.reply))
    monkeypatch.setattr(unheard, "call", noting("tool", unheard.call))
    return taken


class Ear(BaseCallbackHandler):
    def __init__(self):
        self.heard = []

    def on_llm_end(self, response, **_):
        self.heard.append(response.generations[0][0].text)

    def on_tool_end(self, output, **_):
        self.heard.append(output.content)

    def on_custom_event(self, name, data, **_):
        self.heard.append(name)


def recorded(agent):
    return Threads(agent.graph.checkpointer).calls("s")


def all_that_shows(way, run):
    way.provider.reset()
    agent = Agent("Pay.", model=way.chat(*SCRIPT), tools=[way.pay])
    events = result if isinstance(result := run(agent), list) else []
    result = events[-1].payload["result"] if events else result
    kept = [
        [one.get(key) for key in ("kind", "name", "request", "tools", "usage", "cost", "error")]
        for one in recorded(agent)
    ]
    said = [message.model_dump(exclude={"id"}) for message in result.messages]
    said = json.loads(re.sub(r"(chat|msg)_\d+", "", json.dumps(said)))
    return agent, (way.provider.requests, said, text_in(events), result.usage, kept)


def blocking(agent):
    return agent.run_sync("Go", session_id="s")


def awaited(agent):
    return asyncio.run(agent.run("Go", session_id="s"))


def streamed(agent):
    return events_of(agent.stream("Go", session_id="s"))


def streamed_blocking(agent):
    return list(agent.stream_sync("Go", session_id="s"))


@pytest.mark.parametrize("run", [blocking, awaited, streamed, streamed_blocking])
@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_it_sends_streams_and_records_the_same_as_a_call_that_is_heard(
    provider, name, run, shortcuts
):
    each = Way(provider, name, False)
    with get_usage_metadata_callback() as counter:
        _, heard = all_that_shows(each, run)
    assert [one["total_tokens"] for one in counter.usage_metadata.values()] == [4400]
    assert not shortcuts
    agent, shown = all_that_shows(each, run)
    taken = ["model", "tool", "model", "model", "tool", "model"]
    assert shown == heard and shortcuts == (taken if name == "openai" else ["tool", "tool"])
    replay(agent, agent.graph.checkpointer).check()
    assert each.paid == [5, 5]


@pytest.mark.parametrize(
    ("package", "taken"), [("langchain_core", []), ("langchain_openai", ["tool", "tool"])]
)
def test_a_version_that_is_newer_than_those_tested_is_called_in_public(
    provider, shortcuts, monkeypatch, request, package, taken
):
    monkeypatch.setitem(audience._TESTED, package, (1, 0))
    audience.is_tested.cache_clear()
    request.addfinalizer(audience.is_tested.cache_clear)
    all_that_shows(way := Way(provider, "openai", False), awaited)
    assert (shortcuts, way.paid) == (taken, [5])


def test_a_newer_version_makes_its_own_request(provider, monkeypatch):
    def is_changed():
        return "_get_request_payload" in vars(set_up(provider.chat("openai"), False, 1.0).runnable)

    assert is_changed()
    monkeypatch.setattr(clients, "is_tested", lambda _: False)
    assert not is_changed()


@pytest.mark.parametrize("run", [awaited, streamed])
@pytest.mark.parametrize("reply", [400, 401, 429, 500, Cut("Half of it")])
def test_it_fails_with_the_same_error(provider, run, reply):
    def raised(**options):
        chat = Way(provider, "openai", False).chat(reply, **options)
        with pytest.raises(Exception) as caught:
            run(Agent(model=chat, model_retries=0))
        return caught.type, str(caught.value)

    assert raised() == raised(callbacks=[Ear()])


@contextmanager
def watching(owner, method, seen):
    original = getattr(owner, method)

    @wraps(original)
    def watched(self, *args, **options):
        seen.append(options.get("messages") or args[0])
        return original(self, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, watched)
        yield


def test_a_tracer_that_wraps_a_method_sees_the_whole_request(gpt):
    agent, seen = Agent(model=gpt.chat(*["Hi."] * 4)), []
    completions = (
        openai.resources.chat.AsyncCompletions if gpt.streams else openai.resources.chat.Completions
    )
    for tracer in (
        nullcontext(),
        watching(ChatOpenAI, "astream" if gpt.streams else "invoke", seen),
        watching(completions, "create", seen),
        nullcontext(),
    ):
        with tracer:
            assert gpt.run(agent).output == "Hi."
    (message,), sent = seen
    assert message.text == "Go" and sent == [{"role": "user", "content": "Go"}]


def test_a_handler_on_the_model_or_its_binding_hears_it(gpt):
    ear = Ear()
    gpt.run(Agent(model=gpt.chat("One.", callbacks=[ear])))
    gpt.run(Agent(model=gpt.chat("Two.").with_config(callbacks=[ear])))
    gpt.invoke(create_react_agent(gpt.chat("Three."), []), config={"callbacks": [ear]})
    assert ear.heard == ["One.", "Two.", "Three."]


def test_the_text_of_a_stream_that_breaks_is_paid_for(provider):
    way = Way(provider, "openai", streams=True)
    agent = Agent(model=way.chat(Cut("Half of it"), "Whole."), db=InMemorySaver())
    events = events_of(agent.stream("Go", session_id="s", budget=Budget(tokens=10**6)))
    assert text_in(events) == ["Half", " of ", "Whol", "e."]
    assert [one["usage"]["output_tokens"] for one in recorded(agent)] == [2 + 4, 100]


def test_a_stream_of_nothing_but_comments_times_out(provider):
    way = Way(provider, "openai", streams=True)
    vars(chat := way.chat(HUM))["stream_chunk_timeout"] = 0.01  # as its default, of two minutes
    with pytest.raises(TimeoutError, match="sent nothing"):
        way.run(Agent(model=chat, model_timeout=0.5, model_retries=0))


def test_a_change_to_a_model_or_its_client_holds_for_the_next_call(provider):
    agent = Agent(model=(chat := Way(provider, "openai", False).chat("One.", "Two.")))
    agent.run_sync("Go")
    chat.temperature, chat.root_client.api_key = 0.5, "rotated"
    agent.run_sync("Go")
    assert [one.get("temperature") for one in provider.requests] == [None, 0.5]
    assert set_up(chat, False, 600.0).runnable.root_client.api_key == "rotated"


def test_a_client_is_not_kept_alive(provider):
    azure = {"azure_endpoint": provider.url, "api_version": "1", "api_key": "not-a-key"}
    chats = [provider.chat("openai"), AzureChatOpenAI(**azure), provider.chat("anthropic")]
    clients = [weakref.ref(getattr(one, "root_client", None) or one._client) for one in chats]
    while chats:
        set_up(chats.pop(), False, 600.0)
    gc.collect()
    assert [client() for client in clients] == [None] * 3


@pytest.mark.parametrize("listener", [None, "run", "tool"])
def test_a_tool_has_its_config_and_may_send_events(listener, shortcuts):
    ear = Ear()

    @tool
    def look(config: RunnableConfig) -> str:
        """Look."""
        dispatch_custom_event("looking", None)
        return config["configurable"]["where"]

    look.callbacks = [ear] if listener == "tool" else None
    config = {"configurable": {"where": "here"}, "callbacks": [ear] * (listener == "run")}
    graph = create_react_agent(ScriptedModel([call("look"), "Done."]), [look])
    assert graph.invoke({"messages": ["Go"]}, config)["messages"][-2].content == "here"
    heard = {None: [], "run": ["", "looking", "here", "Done."], "tool": ["here"]}[listener]
    assert (ear.heard, shortcuts) == (heard, [] if listener else ["tool"])


class Order(BaseModel):
    item: str = Field(alias="Item")
    count: int = 1
    parts: list[Decimal] = Field(default_factory=list)


class WithSecret(Order):
    note: str = Field("", exclude=True)


class Open(Order, extra="allow"):
    pass


class WithId(Order):
    call_id: Annotated[str, InjectedToolCallId]


class WithArgs(Order):
    args: list[str] = []


class Dumped(Order):
    @model_serializer
    def only_the_item(self):
        return {"item": self.item}


@pytest.mark.parametrize("schema", [Order, WithSecret, Open, WithId, WithArgs, Dumped])
@pytest.mark.parametrize("args", [{"Item": "a", "parts": ["1.5"], "note": "b"}, {"count": "x"}])
def test_a_tool_gets_the_arguments_that_langchain_would_give_it(schema, args, shortcuts):
    order = StructuredTool.from_function(
        lambda **got: repr(got), None, "order", "Order.", args_schema=schema
    )
    builder = StateGraph(MessagesState).add_node(ToolNode([order])).add_edge(START, "tools")
    given = {"messages": [AIMessage("", tool_calls=[{"name": "order", "args": args, "id": "a"}])]}
    heard, unheard = (
        builder.compile().invoke(given, {"callbacks": callbacks})["messages"][-1].content
        for callbacks in ([Ear()], [])
    )
    assert (unheard, shortcuts) == (heard, ["tool"])
    assert ("'item': 'a'" in heard) == ("Item" in args)
