"""Sets up the chat models inside a Runnable for one call, on copies.

Left alone, OpenAI's and Anthropic's clients retry inside each of our tries and wait for ever, and
OpenAI's reports no usage in a stream from another server.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.retry import RunnableRetry

from perdure._langchain.audience import Originals, is_tested
from perdure._langchain.model_call import silence
from perdure._langchain.model_call.tool_calls import is_broken

_CHUNK_VARIABLE = "LANGCHAIN_OPENAI_STREAM_CHUNK_TIMEOUT_S"
_SENDING = Originals("langchain_openai.", "_generate", "_agenerate", "_stream", "_astream")
_OF_CLIENTS = {
    package: (Originals(f"{package}.", "post", "request"), Originals(f"{package}.", "create"))
    for package in ("openai", "anthropic")
}

_twins: WeakKeyDictionary[Any, tuple[Any, Any]] = (
    WeakKeyDictionary()
)  # settings and a copy, by client


@dataclass
class Setup:
    """`runnable` is the one to call. The rest is what was learned about its chat models."""

    is_async: bool
    timeout: float
    runnable: Any = None
    retries_taken: int = 0  # those that a client would have made
    retries_itself: bool = False
    has_retry_wrapper: bool = False  # `with_retry()`, which leaves streams alone
    may_hang: bool = False  # a client has no limit on its wait
    text_results: bool = False  # a tool's message may hold only text
    names: list[str] = field(default_factory=list)


def set_up(runnable: Any, is_async: bool, timeout: float) -> Setup:
    setup = Setup(is_async, timeout)
    setup.runnable = _visited(runnable, setup)
    return setup


def with_each_fallback(model: Any, change: Callable[[Any], Any]) -> Any:
    """`change(model)`. LangChain passes only some methods on to a model's fallbacks."""
    if not isinstance(model, RunnableWithFallbacks):
        return change(model)
    first, *others = (with_each_fallback(one, change) for one in model.runnables)
    return model.model_copy(update={"runnable": first, "fallbacks": others})


def _visited(runnable: Any, setup: Setup) -> Any:
    if isinstance(runnable, RunnableWithFallbacks):
        return with_each_fallback(runnable, lambda one: _visited(one, setup))
    if isinstance(runnable, RunnableSequence):
        first, *middle, last = (_visited(step, setup) for step in runnable.steps)
        return runnable.model_copy(update={"first": first, "middle": middle, "last": last})
    if isinstance(runnable, RunnableBindingBase):
        setup.has_retry_wrapper |= isinstance(runnable, RunnableRetry)
        bound = _visited(runnable.bound, setup)
        return runnable if bound is runnable.bound else runnable.model_copy(update={"bound": bound})
    return _chat(runnable, setup)


def _chat(chat: Any, setup: Setup) -> Any:
    fields = getattr(chat, "__dict__", {})
    if name := fields.get("model_name") or fields.get("model"):
        setup.names.append(str(name))
    kinds = {kind.__name__ for kind in type(chat).__mro__}  # so that no package need be imported
    if "BaseChatOpenAI" in kinds:
        return _openai(chat, setup)
    if "ChatAnthropic" in kinds:
        return _anthropic(chat, setup)
    retries = fields.get("max_retries")
    is_boto = bool(kinds & {"ChatBedrock", "ChatBedrockConverse"})  # which retries by default
    setup.retries_itself |= bool(retries) or (is_boto and retries is None)
    if "ChatGoogleGenerativeAI" in kinds:
        return _copied(chat, {"timeout": chat.timeout or setup.timeout})
    setup.may_hang |= not (fields.get("timeout") or fields.get("request_timeout"))
    return chat


def _copied(chat: Any, update: dict[str, Any], **attributes: Any) -> Any:
    getattr(chat, "_serialized", None)  # slow to make, and cached, so that each copy inherits it
    copy = chat.model_copy(update=update)
    vars(copy).update(attributes)
    return copy


def _openai(chat: Any, setup: Setup) -> Any:
    setup.text_results = True
    clients, methods = {}, {}
    part = "async_client" if setup.is_async else "client"
    root = getattr(chat, f"root_{part}")
    if root is not None and getattr(chat, part) is root.chat.completions:
        is_stock = _is_stock(root, root.chat.completions, "openai")
        root = _client(root, setup, is_stock)
        clients = {f"root_{part}": root, part: root.chat.completions}
        if is_stock and is_tested("langchain_openai") and _SENDING.are_in(chat):
            methods["_get_request_payload"] = partial(_unconverted, chat._get_request_payload)
    copy = _copied_openai(chat, clients, **methods)
    if setup.is_async and (seconds := patience_with(chat, setup.timeout)):
        stream = _copied(copy, {"stream_chunk_timeout": None})._astream
        vars(copy)["_astream"] = partial(silence.between_chunks, seconds, stream)
    return copy


def _copied_openai(chat: Any, update: dict[str, Any], **methods: Any) -> Any:
    convert = partial(_with_broken_arguments, chat._create_chat_result)
    update = {**update, "stream_usage": chat.stream_usage is not False}
    return _copied(chat, update, _create_chat_result=convert, **methods)


def with_client(chat: Any, client: Any) -> Any:
    """A copy of an OpenAI model, whose blocking calls go to `client`."""
    return _copied_openai(chat, {"client": client, "root_client": client})


def stock_client(chat: Any, is_async: bool) -> Any:
    """That of an OpenAI model, if it is as OpenAI's package made it, and otherwise None."""
    root = chat.root_async_client if is_async else chat.root_client
    if type(root).__module__.partition(".")[0] != "openai":
        return None
    endpoint = chat.async_client if is_async else chat.client
    return (
        root if endpoint is root.chat.completions and _is_stock(root, endpoint, "openai") else None
    )


def patience_with(chat: Any, timeout: float) -> float | None:
    """The seconds that an OpenAI model's async stream may be silent. None if its owner chose them.

    LangChain's default ends a stream sooner than we allow, and makes a task for each chunk.
    """
    if "stream_chunk_timeout" in chat.model_fields_set or _CHUNK_VARIABLE in os.environ:
        return None
    allowed = own if isinstance(own := chat.request_timeout, int | float) else timeout
    # A little after the client's own timeout, whose error a fallback may be waiting for.
    return max(1.1 * allowed, getattr(chat, "stream_chunk_timeout", None) or 0)


def _unconverted(make: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """OpenAI's client walks the whole conversation to make it JSON data, which it is already."""
    payload = make(*args, **kwargs)
    if "messages" not in payload or "response_format" in payload:  # which it checks the tools for
        return payload
    bulk = {
        key: payload.pop(key) for key in ("messages", "tools") if isinstance(payload.get(key), list)
    }
    return {"messages": [], **payload, "extra_body": {**bulk, **(payload.get("extra_body") or {})}}


def _with_broken_arguments(convert: Callable[..., Any], response: Any, *more: Any) -> Any:
    """LangChain reads `null` or `[]` as no arguments, and fails on other JSON that is no object."""
    choices = getattr(response, "choices", None) or ()
    written = []
    for call in (getattr(choices[0].message, "tool_calls", None) or ()) if choices else ():
        if (function := getattr(call, "function", None)) and is_broken(function.arguments):
            written.append(function.arguments)
            function.arguments = "{"  # which LangChain does take for an invalid call
    result = convert(response, *more)
    invalid = result.generations[0].message.invalid_tool_calls if written else ()
    for call, text in zip(invalid, written, strict=False):
        call["args"] = text
    return result


def _anthropic(chat: Any, setup: Setup) -> Any:
    part = "_async_client" if setup.is_async else "_client"  # a cached property
    client = getattr(chat, part)
    is_stock = _is_stock(client, client.messages, "anthropic")
    return _copied(chat, {}, **{part: _client(client, setup, is_stock)})


def _is_stock(client: Any, endpoint: Any, package: str) -> bool:
    """Whether no tracer or mock looks at a request on its way to being sent."""
    of_client, of_endpoint = _OF_CLIENTS[package]
    return of_endpoint.are_in(endpoint) and of_client.are_in(client)


def _client(client: Any, setup: Setup, is_stock: bool) -> Any:
    """A copy is slow to make and to use for the first time, so it lasts while nothing changes."""
    if not isinstance(client.max_retries, int):  # a test's stand-in
        return client
    setup.retries_taken = max(setup.retries_taken, client.max_retries)
    options = {"max_retries": 0, "timeout": client.timeout or setup.timeout}
    if not is_stock:  # a copy keeps the methods that it first finds
        return client.with_options(**options)
    own = (one for one in vars(client).items() if not hasattr(type(client), one[0]))
    settings = options, dict(own)  # without its cached endpoints, which would keep it alive
    if (known := _twins.get(client)) is None or known[0] != settings:
        known = _twins[client] = settings, client.with_options(**options)
    return known[1]
