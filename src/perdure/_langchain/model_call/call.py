"""One call of a model: sent, streamed, retried, and judged."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks, add_usage
from langchain_core.prompt_values import ChatPromptValue

from perdure._api import hook
from perdure._drive import limits
from perdure._drive.scope import current_scope
from perdure._io.driver import CLOCK, Driver
from perdure._langchain import pair
from perdure._langchain.model_call import endings, failures, silence, tool_calls
from perdure._langchain.model_call.clients import Setup, set_up
from perdure._langchain.model_call.direct import DirectModel, OnText, direct_model
from perdure._langchain.model_call.requests import sendable
from perdure._langchain.model_call.watcher import Watcher, watcher_of
from perdure._model import http_errors
from perdure._model.errors import IncompleteReplyError
from perdure._model.limits import Limit

TIMEOUT = 600.0  # seconds of silence
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0  # seconds
_MOST_PAUSES = 10  # of one turn


@dataclass
class Request:
    """A call of `model`, which is a chat model or a Runnable around one, inside a task.

    `retries` defaults to the number that the model's client would make. With `on_text`, the reply
    is streamed to that.
    """

    io: Driver
    model: Any
    config: Any = None
    retries: int | None = None
    timeout: float = TIMEOUT
    on_text: OnText | None = None
    on_retry: Callable[[Exception], Awaitable[None]] | None = None
    limits: Sequence[Limit] = ()  # each try is one call under them
    _setup: Setup = field(init=False)
    _direct: DirectModel | None = field(init=False)

    def __post_init__(self) -> None:
        hook.notice_langchain()
        is_async, streams = self.io.is_async, self.on_text is not None
        direct = self._direct = direct_model(
            self.model, self.config, is_async, streams, self.timeout
        )
        self._setup = direct.setup if direct else set_up(self.model, is_async, self.timeout)

    @property
    def model_names(self) -> list[str]:
        """That of the model and those of its fallbacks."""
        return self._setup.names

    @property
    def _watcher(self) -> Watcher:
        return watcher_of(current_scope("A model call"))

    async def reply(self, messages: Any) -> AIMessage:
        """The model's whole turn. Its `tool_calls` are those that may run."""
        reply = await self._message(messages)
        for _ in range(_MOST_PAUSES):
            if endings.ending_of(reply) != endings.PAUSED or tool_calls.judged_calls(reply):
                break
            reply = _joined(reply, await self._message(messages, reply))
        return tool_calls.with_judged_calls(reply) if isinstance(reply, AIMessage) else reply

    async def parsed(self, messages: Sequence[BaseMessage]) -> Any:
        """The output of a model that ends in a parser. Raises unless the reply was whole."""
        self._watcher.last_reply = None
        try:
            value = await self._retried(self._sendable(messages))
        except Exception:
            require_whole(self._watcher.last_reply)  # which may be why the parser failed
            raise
        require_whole(self._watcher.last_reply)
        return value

    async def _message(self, messages: Any, *paused: AIMessage) -> Any:
        try:
            reply = await self._retried(self._sendable(messages, *paused))
        except Exception as error:
            if (reply := failures.reply_in(error)) is None:
                raise
        return AIMessage(reply) if isinstance(reply, str) else tool_calls.from_chunks(reply)

    def _sendable(self, given: Any, *paused: AIMessage) -> Any:
        """A prompt may give a chain any input, of which only messages are mended."""
        if isinstance(given, ChatPromptValue):
            return given.model_copy(update={"messages": self._sendable(given.messages, *paused)})
        if isinstance(given, list | tuple):
            return sendable([*given, *paused], self._setup.text_results)
        return given

    async def _retried(self, sent: Any) -> Any:
        retries = self._setup.retries_taken if self.retries is None else self.retries
        failed = 0
        while True:
            try:
                return await (self._limited(sent) if self.limits else self._once(sent))
            except Exception as error:
                if failed >= retries or not self._is_ours_to_retry(error):
                    raise
                if self.on_retry is not None:
                    await self.on_retry(error)
                await self.io.sleep(_wait(error, failed))
                failed += 1

    def _is_ours_to_retry(self, error: Exception) -> bool:
        if isinstance(error, failures.SilentModelError):
            return self.io.is_async  # a blocking call is still under way
        if isinstance(error, failures.BrokenStreamError):
            return True
        setup = self._setup
        was_retried = setup.retries_itself or (setup.has_retry_wrapper and self.on_text is None)
        return not was_retried and failures.is_transient(error)

    async def _limited(self, sent: Any) -> Any:
        async with limits.under(current_scope("A model call"), self.io, self.limits) as call:
            limits.begin(call)
            return await self._once(sent)

    async def _once(self, sent: Any) -> Any:
        on_text = self.on_text and partial(self._tell, self.on_text)
        if self._direct:
            call = partial(self._direct.reply, self.io, self._watcher, sent, on_text)
        elif on_text:
            call = partial(self._streamed, sent, on_text)
        else:
            call = partial(pair.run, self.io, self._setup.runnable, sent, self.config)
        if not self._setup.may_hang:
            reply = await call()
        elif self.io.is_async:
            reply = await silence.awaited(call, self._watcher, self.timeout)
        else:
            reply = silence.blocking(call, self._watcher, self.timeout)
        if isinstance(reply, BaseMessage) and endings.broke_off(reply):
            raise failures.BrokenStreamError("The model's stream ended before its reply did.")
        return reply

    async def _tell(self, on_text: OnText, text: str) -> None:
        watcher = self._watcher
        if text:
            watcher.heard_at = math.inf  # a slow reader is not the model's silence
            await on_text(text)
        watcher.heard_at = time.monotonic()

    async def _streamed(self, sent: Any, on_text: OnText) -> Any:
        runnable, chunks = self._setup.runnable, list[Any]()

        async def take(chunk: Any) -> None:
            chunks.append(AIMessageChunk(content=chunk) if isinstance(chunk, str) else chunk)
            await on_text(str(chunks[-1].text))

        if self.io.is_async:
            async with aclosing(runnable.astream(sent, self.config)) as stream:
                async for chunk in stream:
                    await take(chunk)
        else:
            with closing(runnable.stream(sent, self.config)) as stream:
                for chunk in stream:
                    await take(chunk)
        can_stream = isinstance(chunks[0], AIMessageChunk)
        return add_ai_message_chunks(*chunks) if can_stream else chunks[0]


def require_whole(reply: BaseMessage | None) -> None:
    """For a caller who would take what `reply` says for an answer."""
    if not isinstance(reply, AIMessage):
        return
    is_malformed = any(map(tool_calls.is_invalid, tool_calls.judged_calls(reply)))
    if is_malformed or endings.ending_of(reply) != endings.COMPLETED:
        reason = tool_calls.fault_of(reply)
        message = f"The model gave no answer: its reply {endings.CAUSES[reason]}."
        raise IncompleteReplyError(message, reason, endings.text_of(reply))


def _wait(error: Exception, failed: int) -> float:
    if (seconds := http_errors.asked_wait(error)) is None:
        # The jitter keeps runs that failed together from coming back together.
        seconds = _FIRST_WAIT * 2.0 ** min(failed, 10) * (1 - CLOCK.get().random() / 4)
    return min(seconds, _LONGEST_WAIT)


def _joined(paused: AIMessage, rest: AIMessage) -> AIMessage:
    """One turn from its two parts."""
    content: list[Any] = []
    for part in (paused.content, rest.content):
        content += [{"type": "text", "text": part}] * bool(part) if isinstance(part, str) else part
    used = add_usage(paused.usage_metadata, rest.usage_metadata)
    return rest.model_copy(update={"content": content, "usage_metadata": used})
