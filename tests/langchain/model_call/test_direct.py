"""A direct call of OpenAI sends what LangChain would send, and reads what LangChain would read."""

import asyncio
import gc
import json
import re
import weakref

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.rate_limiters import InMemoryRateLimiter
from langchain_openai import AzureChatOpenAI
from langchain_openai.chat_models import base

from perdure._io.aio import ASYNC
from perdure._io.sync import SYNC, drive
from perdure._langchain.model_call import rehearsal
from perdure._langchain.model_call.call import Request
from perdure.checkpoint.memory import InMemorySaver
from perdure.graph import START, MessagesState, StateGraph
from perdure.threads import Threads
from tests.agents.provider_mock import Raw
from tests.agents.scripts import add

USAGE = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}
DETAILS = {
    "prompt_tokens_details": {"cached_tokens": 64, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 4, "more": 1},
    "queue_time": 0.5,
}
IMAGE = {"type": "image", "base64": "aW1hZ2U=", "mime_type": "image/png"}


def asks(arguments='{"a": 1, "b": "ü"}', id="one", name="add", **more):
    return {
        "id": id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
        **more,
    }


def whole(said=(), choice=(), **more):
    message = {"role": "assistant", "content": "Hi.", **dict(said)}
    choices = [{"index": 0, "message": message, "finish_reason": "stop", **dict(choice)}]
    return {"id": "chat", "model": "gpt-4.1-mini-1", "choices": choices, "usage": USAGE, **more}


def stream(*deltas, ending="stop", usage=USAGE, **more):
    choices = [{"delta": {"role": "assistant", "content": ""}}, *({"delta": one} for one in deltas)]
    choices += [{"delta": {}, "finish_reason": ending}] * bool(ending)
    about = {"id": "chat", "model": "gpt-4.1-mini-1", **more}
    events = [{**about, "choices": [{"index": 0, **one}]} for one in choices]
    return events + [{**about, "choices": [], "usage": usage}] * bool(usage)


def calling(*pieces):
    return {"tool_calls": [{"index": n, **piece} for n, piece in pieces]}


def further(arguments):
    return {"function": {"arguments": arguments}}


TEXT = [{"content": "H"}, {"content": "i", "refusal": None}, {"content": "."}]
ABOUT = {"system_fingerprint": "fp", "service_tier": "default"}
USUAL = [
    whole(),
    whole({"annotations": [], "reasoning_content": "Hm"}, usage=USAGE | DETAILS, **ABOUT),
    whole(usage=USAGE | {"prompt_tokens_details": {}, "completion_tokens_details": None}),
    whole({"content": None, "tool_calls": [asks(), asks("", "two")]}),
    whole({"tool_calls": [asks('{"a": "x\ny"}')]}, {"finish_reason": "tool_calls"}),
    whole({"tool_calls": []}, {"finish_reason": "tool_calls"}),
    Raw(whole(), "text/plain"),
    stream(*TEXT),
    stream({"reasoning_content": "Hm"}, *TEXT, usage=USAGE | DETAILS, **ABOUT),
    [{"choices": [], "id": "", "model": ""}, *stream({"role": "assistant", "content": "Hi"})],
    [{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}], "usage": USAGE}],
    stream(*TEXT, calling((0, asks('{"a"'))), calling((0, further(": 1}")), (1, asks("", "two")))),
    stream(calling((0, asks())), ending="tool_calls"),
]
UNUSUAL = [
    *(whole({"tool_calls": [asks(text)]}) for text in ('{"a": 1', "null", '{"a": 1, "a": 2}')),
    *(whole({"tool_calls": [one]}) for one in (asks('{"a": NaN}'), asks(None), asks(name=None))),
    *(whole(choice={"finish_reason": ending}) for ending in ("length", "eos", None)),
    whole({"content": None, "refusal": "No."}),
    whole({"content": [{"type": "text", "text": "Hi."}]}),
    whole({"name": "Ann", "function_call": {"name": "add", "arguments": "{}"}}),
    whole({"role": None}),
    whole(choice={"logprobs": {"content": []}}),
    whole(choices=whole()["choices"] * 2),
    *(whole(usage=usage) for usage in (None, {}, {"prompt_tokens": 5})),
    whole(service_tier="flex"),
    whole(error={"message": "Busy"}),
    *(Raw(body, "text/html") for body in ("<p>", {}, whole(choices=None), whole(choices=[]))),
    *(stream(*TEXT, ending=ending) for ending in ("length", None)),
    *(stream(calling((0, asks(text)))) for text in ('{"a": 12', "{}{}", "[]")),
    stream(calling((0, asks())), ending=None),
    stream(calling((0, asks("{")), (1, asks("{", "two")), (0, further("}")), (1, further("}")))),
    stream(calling((0, asks())), calling((0, asks(id="two")))),
    stream({"tool_calls": [asks()]}),
    stream({"refusal": "No."}),
    stream({"content": [{"type": "text", "text": "Hi."}]}),
    stream(*TEXT, usage=None),
    stream(*TEXT, service_tier="priority"),
    [event | {"usage": USAGE} for event in stream(*TEXT)],
    stream(*TEXT) + stream(calling((0, asks())), ending=None, usage=None),
    stream(*TEXT) + stream(usage=None),
    [*stream(*TEXT, ending=None, usage=None), {"error": {"message": "Oh", "type": "server_error"}}],
    [],
]


@pytest.fixture
def rehearsed(monkeypatch):
    """Notes each response that is left to LangChain."""
    left, read = [], rehearsal.reply_in
    monkeypatch.setattr(rehearsal, "reply_in", lambda *args: left.append(1) or read(*args))
    return left


def outcome(provider, model, reply, messages, is_async, callbacks):
    """Whether the call was direct, and all that can be seen of it."""
    provider.reset()
    provider.script.append(reply if isinstance(reply, Raw) else Raw(reply))
    texts, made = [], []

    async def hear(text):
        texts.append(text)

    async def ask(_):
        on_text = hear if isinstance(reply, list) else None
        request = Request(ASYNC if is_async else SYNC, model, retries=0, on_text=on_text)
        try:
            said = (await request.reply(messages)).model_dump()
        except Exception as error:
            said = [type(error).__name__, str(error)]
        made.extend([request._direct is not None, said])

    builder = StateGraph(MessagesState).add_node(
        "ask", ask if is_async else lambda _: drive(ask(_))
    )
    graph = builder.add_edge(START, "ask").compile(saver := InMemorySaver(), record=True)
    given = {"messages": []}, {"configurable": {"thread_id": "t"}, "callbacks": callbacks}
    asyncio.run(graph.ainvoke(*given)) if is_async else graph.invoke(*given)
    keys = ("kind", "name", "request", "messages", "tools", "usage", "cost", "error")
    kept = [[call.get(key) for key in keys] for call in Threads(saver).calls("t")]
    sent = [
        (path, {k: v for k, v in headers.items() if k.lower() != "x-stainless-raw-response"})
        for path, headers in provider.envelopes
    ]
    shown = json.dumps([made[1], texts, provider.requests, sent, kept], default=repr)
    return made[0], json.loads(re.sub(r"\w{8}(-\w{4}){3}-\w{12}", "", shown))


def is_direct(provider, model, reply, messages=None, is_async=False):
    """Asserts that the call is the same when a handler listens."""
    messages = messages or [HumanMessage("Go")]
    was_direct, heard = outcome(provider, model, reply, messages, is_async, [BaseCallbackHandler()])
    assert not was_direct
    was_direct, unheard = outcome(provider, model, reply, messages, is_async, [])
    assert unheard == heard
    return was_direct


@pytest.fixture(scope="module")
def gpt(_server):
    return _server.chat("openai").bind_tools([add])


@pytest.mark.parametrize("reply", USUAL)
def test_a_usual_reply_is_read_without_langchain(provider, gpt, reply, rehearsed):
    assert is_direct(provider, gpt, reply) and not rehearsed


@pytest.mark.parametrize("reply", UNUSUAL)
def test_any_other_reply_is_left_to_langchain(provider, gpt, reply, rehearsed):
    assert is_direct(provider, gpt, reply) and rehearsed


CALL = {"name": "add", "args": {"a": "ü\n", "b": [1.5, None]}, "id": "one"}


@pytest.mark.parametrize(
    "messages",
    [
        [
            *(SystemMessage("Be.", name="Rules"), HumanMessage("Gö \U0001f600", name="Ann")),
            *(AIMessage("", tool_calls=[CALL]), ToolMessage("3", tool_call_id="one", name="add")),
            AIMessage(
                "So.", tool_calls=[CALL | {"id": "two"}], additional_kwargs={"refusal": None}
            ),
            *(ToolMessage("No", tool_call_id="two", status="error"), AIMessage("Three.")),
        ],
        [HumanMessage([{"type": "text", "text": "Look"}, IMAGE])],
        [HumanMessage([{"type": "image"}, {"type": "file", "url": "http://127.0.0.1/a.pdf"}])],
        [SystemMessage("Be.", additional_kwargs={"__openai_role__": "developer"})],
        [HumanMessage("Go", additional_kwargs={"name": "Ann"}), HumanMessage("On", name="")],
        [AIMessage("", additional_kwargs={"audio": {"id": "a"}}), ChatMessage("Go", role="user")],
        [
            AIMessage("", tool_calls=[CALL | {"args": {"a": {1}}}]),
            ToolMessage("", tool_call_id="one"),
        ],
        [("system", "Be."), {"role": "user", "content": "Go"}],
        ChatPromptValue(messages=[HumanMessage("Go")]),
        "Go",
    ],
)
def test_messages_are_sent_as_langchain_sends_them(provider, gpt, messages):
    assert is_direct(provider, gpt, whole(), messages)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("settings", "bound", "direct"),
    [
        ({"model": "o3-mini", "max_tokens": 9, "default_query": {"v": "1"}}, {"stop": ["x"]}, True),
        ({"extra_body": {"top_k": 3}, "timeout": 5, "stream_usage": False}, {"seed": 1}, True),
        ({"output_version": "v1", "default_headers": {"X-Team": "a"}}, {}, True),
        ({}, {"extra_headers": {"X-Team": "a"}}, False),
        ({}, {"unheard_of": 1}, False),
        ({}, {"response_format": {"type": "json_object"}}, False),
        ({"rate_limiter": InMemoryRateLimiter(requests_per_second=1e6)}, {}, False),
    ],
)
def test_settings_hold(provider, settings, bound, direct, streams):
    model = provider.chat("openai", **settings).bind(**bound)
    reply, messages = stream(*TEXT) if streams else whole(), [SystemMessage("Be.")]
    assert is_direct(provider, model, reply, messages, is_async=streams) == direct


@pytest.mark.parametrize("base", ["", "/a%20b/v1/", "/v1?team=a"])
def test_any_base_url_leads_to_the_same_address(provider, base):
    assert is_direct(provider, provider.chat("openai", base_url=provider.url + base), whole())


@pytest.mark.parametrize("reply", [whole(prompt_filter_results=[]), stream(*TEXT)])
def test_azure_gets_its_own_address_and_key(provider, reply):
    azure = AzureChatOpenAI(azure_endpoint=provider.url, api_version="1", api_key="k", model="m")
    assert is_direct(provider, azure, reply, is_async=True)
    assert provider.envelopes[0][0] == "/openai/deployments/m/chat/completions?api-version=1"


def test_an_edit_in_place_of_a_setting_or_a_tool_holds_for_the_next_call(provider):
    model = provider.chat("openai", extra_body={"top_k": 3}).bind_tools([add])
    assert is_direct(provider, model, whole())
    model.bound.extra_body["top_k"] = 4
    assert is_direct(provider, model, whole()) and provider.requests[0]["top_k"] == 4
    model.kwargs["tools"][0]["function"]["description"] = "Sum."
    assert is_direct(provider, model, whole()) and "Sum." in str(provider.requests)


def test_a_program_that_replaces_a_conversion_keeps_it(provider, gpt, monkeypatch):
    assert is_direct(provider, gpt, whole())
    monkeypatch.setattr(base, "_convert_dict_to_message", lambda _: AIMessage("Mine."))
    assert not is_direct(provider, gpt, whole())


def test_a_model_that_its_own_settings_refer_to_is_not_kept_alive(provider):
    chat = provider.chat("openai", metadata={})
    chat.metadata["owner"] = lambda chat=chat: chat
    assert is_direct(provider, chat, whole())
    gone, chat = weakref.ref(chat), None
    gc.collect()
    assert gone() is None
