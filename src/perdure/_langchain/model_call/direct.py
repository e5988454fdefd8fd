"""Sends a call of an OpenAI model that nobody hears straight through the model's client.

Most of what such a call costs is the objects that LangChain and the client make on its way. So
LangChain is asked once what it would send, and then only about unusual messages and responses.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import msgspec
from langchain_core.globals import get_llm_cache
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import RunnableBinding

from perdure._drive.scope import current_scope
from perdure._io.driver import Driver
from perdure._langchain.audience import Originals, has_handlers, is_tested, is_unheard
from perdure._langchain.model_call import clients, forms, openai_format, rehearsal, silence
from perdure._langchain.model_call.watcher import Watcher

OnText = Callable[[str], Awaitable[None]]

_PATH = "/chat/completions"
_MODULE = "langchain_openai.chat_models.base"
# What a direct call goes around, and programs replace to watch or change it.
_OF_MODELS = Originals(
    "langchain_openai.",
    *("_generate", "_agenerate", "_stream", "_astream", "_get_request_payload"),
    *("_create_chat_result", "_convert_chunk_to_generation_chunk"),
)
_OF_MODULE = Originals(
    "langchain_openai.",
    *("_convert_message_to_dict", "_convert_dict_to_message", "_convert_delta_to_message_chunk"),
)
_CALLING = ("invoke", "ainvoke", "stream", "astream")
_OF_BINDINGS = Originals("langchain_core.", *_CALLING)
_OF_CHAT_MODELS = Originals(
    "langchain_core.",
    *(*_CALLING, "generate", "agenerate", "generate_prompt", "agenerate_prompt"),
    *("_generate_with_cache", "_agenerate_with_cache"),
)


def direct_model(
    model: Any, config: Any, is_async: bool, streams: bool, timeout: float
) -> DirectModel | None:
    """For the running task's call of `model`, if nothing is lost by going around LangChain."""
    options: dict[str, Any] = {}
    while isinstance(model, RunnableBinding) and _OF_BINDINGS.are_in(model):
        if model.config_factories or has_handlers(model.config.get("callbacks")):
            return None
        options, model = {**model.kwargs, **options}, model.bound
    if not (_is_stock(model) and is_unheard(current_scope("A model call"), config, model)):
        return None
    if (client := clients.stock_client(model, is_async)) is None:
        return None
    names, retries = [model.model_name], client.max_retries
    setup = clients.Setup(is_async, timeout, model, retries, text_results=True, names=names)
    patience = clients.patience_with(model, timeout) if streams and is_async else 0
    if patience is None or (form := forms.form_of(model, options, streams)) is None:
        return None
    return DirectModel(model, options, client, form, setup, patience)


def _is_stock(chat: Any) -> bool:
    """Whether it is a model of `langchain_openai` that only converts, sends and converts back."""
    return (
        type(chat).__module__.startswith("langchain_openai.chat_models.")
        and is_tested("langchain_openai")
        and not (chat.rate_limiter or chat.include_response_headers or chat.cache)
        and get_llm_cache() is None
        and _OF_CHAT_MODELS.are_in(chat)
        and _OF_MODELS.are_in(chat)
        and _OF_MODULE.are_in(sys.modules[_MODULE])
    )


class DirectModel(NamedTuple):
    chat: Any
    options: dict[str, Any]  # those that were bound to it, such as its tools
    client: Any
    form: forms.Form
    setup: clients.Setup
    patience: float  # the seconds that its stream may be silent, or 0 if only its client times it

    async def reply(self, io: Driver, watcher: Watcher, sent: Any, on_text: OnText | None) -> Any:
        """With `on_text`, it is streamed to that."""
        import openai

        streams, run_id, received = on_text is not None, uuid4(), _Received(on_text)
        messages = type(sent) is list and openai_format.as_sent(sent, self.form.system_role)
        if is_plain := bool(messages):
            crossing, error = self.form.crossing._replace(messages=sent), None
        else:
            arguments, crossing, error = rehearsal.asked(self.chat, self.options, streams, sent)
            messages = arguments.get("messages", [])
        watcher.begin(run_id, crossing)
        try:
            if error is not None:
                raise error
            receive = partial(received.take, io, self._poster(messages, is_plain))
            await (silence.awaited(receive, watcher, self.patience) if self.patience else receive())
        except openai.APIError as raised:
            error = raised
        except BaseException as raised:
            if text := "".join(received.texts):  # which is paid for
                chunk = ChatGenerationChunk(message=AIMessageChunk(content=text))
                watcher.on_llm_new_token(run_id=run_id, chunk=chunk)
            watcher.on_llm_error(raised, run_id=run_id)
            raise
        if error is None and (reply := self._usual_reply(received.data(), streams, run_id)):
            watcher.end(run_id, [reply], {})
            return reply
        tape = rehearsal.Tape(received.data(), error)
        return rehearsal.reply_in(tape, self.chat, self.options, streams, watcher, run_id)

    def _poster(self, messages: Any, is_plain: bool) -> Callable[..., Any]:
        """What makes the request, and gives its response as JSON data."""
        import openai

        client, body = self.client, {"messages": messages, **self.form.body}
        timeout = client.timeout or self.setup.timeout
        options = {"max_retries": 0, "timeout": timeout, "security": {"bearer_auth": True}}
        options |= {"headers": {}, "params": {}}  # whose defaults the client would copy deeply
        post = partial(client.post, cast_to=object, options=options)
        is_openais = type(client) in (openai.OpenAI, openai.AsyncOpenAI)  # Azure's reads the body
        if not (is_plain and is_openais):
            return partial(post, _PATH, body=body)
        # The client is slow to join an address, and to look through a body for images.
        base = str(client.base_url)
        is_folder = base.endswith("/") and "?" not in base and "#" not in base
        address = base[:-1] + _PATH if is_folder else _PATH
        return partial(post, address, content=msgspec.json.encode(body))

    def _usual_reply(self, data: list[Any], streams: bool, run_id: UUID) -> AIMessage | None:
        if type(self.chat).__name__ != "ChatOpenAI" or self.chat.output_version:
            return None  # Azure's class adds to a reply, and a later version reshapes it
        if streams:
            return openai_format.streamed_reply(data, run_id)
        return openai_format.whole_reply(data[0], run_id)


class _Received:
    """A response as JSON data. The events of a stream that only add text are joined."""

    def __init__(self, on_text: OnText | None) -> None:
        self.texts: list[str] = []
        self._on_text = on_text
        self._data: list[Any] = []
        self._kept = 0  # of the texts, those that `_data` holds

    async def take(self, io: Driver, post: Callable[..., Any]) -> None:
        import openai

        if self._on_text is None:
            self._keep_whole(await post() if io.is_async else post())
        elif io.is_async:
            async with await post(stream=True, stream_cls=openai.AsyncStream[object]) as stream:
                async for event in stream:
                    await self._on_text(self._text_of(event))
        else:
            with post(stream=True, stream_cls=openai.Stream[object]) as stream:
                for event in stream:
                    await self._on_text(self._text_of(event))

    def _keep_whole(self, data: Any) -> None:
        if isinstance(data, str):  # its server did not call it JSON
            with suppress(ValueError):
                data = json.loads(data)
        self._data.append(data)

    def _text_of(self, event: Any) -> str:
        """Keeps the event too."""
        text = ""
        match event:
            case {"choices": [{"delta": {"content": str(text), **rest}} as choice, *_]}:
                says_more = choice.get("finish_reason") or choice.get("logprobs")
                if text and not (says_more or event.get("usage") or any(rest.values())):
                    self.texts.append(text)
                    return text
            case {"choices": [{"delta": {"content": list(blocks)}}, *_]}:
                text = str(AIMessageChunk(content=blocks).text)
        self.data().append(event)
        self.texts.append(text)
        self._kept += 1
        return text

    def data(self) -> list[Any]:
        if text := "".join(self.texts[self._kept :]):
            self._data.append({"choices": [{"delta": {"content": text}}]})
        self._kept = len(self.texts)
        return self._data
