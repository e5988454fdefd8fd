"""Asks one of LangChain's OpenAI models what it would send, and what it makes of a response.

The model is called as usual, but its client is a `Tape`, so nothing is sent.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages.ai import add_ai_message_chunks

from perdure._langchain.model_call.clients import with_client
from perdure._langchain.model_call.recording import model_crossing
from perdure._langchain.model_call.watcher import Watcher, unwatched
from perdure._model.crossings import Crossing


class Asked(NamedTuple):
    arguments: dict[str, Any]  # of the client's `chat.completions.create`
    crossing: Crossing
    error: Exception | None = None  # if it could not make a request of its input


class OtherEndpoint(Exception):
    """The model wants more of its client than `chat.completions.create`."""


class _Asked(Exception):
    """Ends a call once its request is known."""


class Tape:
    """Takes the place of a client. It gives JSON data, or a stream's events, and then `error`."""

    def __init__(self, data: Sequence[Any], error: Exception | None) -> None:
        self._data, self._error = data, error
        self.arguments: dict[str, Any] = {}
        self.with_raw_response = SimpleNamespace(create=self._create_raw)

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else OtherEndpoint)(name)

    def create(self, **arguments: Any) -> Any:
        from openai.types.chat import ChatCompletion, ChatCompletionChunk

        self.arguments = arguments
        if arguments.get("stream"):
            return nullcontext(self._played(ChatCompletionChunk))
        return next(self._played(ChatCompletion))

    def _create_raw(self, **arguments: Any) -> Any:
        response = self.create(**arguments)
        return SimpleNamespace(parse=lambda: response)

    def _played(self, kind: Any) -> Iterator[Any]:
        for one in self._data:
            yield kind.construct(**one) if isinstance(one, dict) else one
        if self._error is not None:
            raise self._error


class _Ear(BaseCallbackHandler):
    raise_error = True
    crossing: Crossing | None = None

    def on_chat_model_start(self, serialized: Any, messages: Any, **given: Any) -> None:
        self.crossing = model_crossing([*messages[0]], given)


class _Relay(BaseCallbackHandler):
    """Tells a watcher how a call goes on whose beginning it has seen."""

    raise_error = True

    def __init__(self, watcher: Watcher) -> None:
        for name in ("on_llm_new_token", "on_llm_end", "on_llm_error"):
            setattr(self, name, getattr(watcher, name))


def asked(chat: Any, options: dict[str, Any], streams: bool, input: Any) -> Asked:
    tape, ear = Tape((), _Asked()), _Ear()
    try:
        with suppress(_Asked):
            _call(with_client(chat, tape), options, streams, input, {"callbacks": [ear]})
    except Exception as error:
        if ear.crossing is None:
            raise
        return Asked({}, ear.crossing, error)
    assert ear.crossing is not None
    return Asked(tape.arguments, ear.crossing)


def reply_in(
    tape: Tape, chat: Any, options: dict[str, Any], streams: bool, watcher: Watcher, run_id: UUID
) -> Any:
    """Ends the call that `watcher` knows by `run_id`. The client's error becomes LangChain's."""
    config = {"callbacks": [_Relay(watcher)], "run_id": run_id}
    return _call(with_client(chat, tape), options, streams, "", config)


def _call(chat: Any, options: Any, streams: bool, input: Any, config: Any) -> Any:
    with unwatched():
        if not streams:
            return chat.invoke(input, config, **options)
        first, *rest = chat.stream(input, config, **options)
    return add_ai_message_chunks(first, *rest) if rest else first
