"""Sees every LangChain model call in a task, whoever makes it.

It holds the call to the run's budget, counts its tokens, and notes the faults of its stream.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import LLMResult

from perdure._drive import limits, observer, outside
from perdure._drive.scope import CURRENT, TaskScope
from perdure._langchain.model_call import endings, failures, tokens, tool_calls
from perdure._model.crossings import Crossing
from perdure._model.errors import GraphInterrupt
from perdure._model.records import ModelCall

Chunks = Sequence[AIMessageChunk]

_is_unwatched = ContextVar("perdure_unwatched", default=False)


class WatcherHook:
    """Looks like the context variable that LangChain asks for a handler on each call.

    So nothing has to be set for the tasks that call no model.
    """

    def get(self) -> Watcher | None:
        scope = CURRENT.get() or outside.watched_scope()
        return None if scope is None or _is_unwatched.get() else watcher_of(scope)


@contextmanager
def unwatched() -> Iterator[None]:
    """For calls that reach no provider."""
    token = _is_unwatched.set(True)
    try:
        yield
    finally:
        _is_unwatched.reset(token)


def watcher_of(scope: TaskScope) -> Watcher:
    if scope.model_watcher is None:
        from perdure._langchain.model_call.recording import RecordingWatcher

        scope.model_watcher = (RecordingWatcher if outside.is_watched(scope) else Watcher)(scope)
    return scope.model_watcher  # type: ignore[no-any-return]


@dataclass(slots=True)
class _Call:
    sent: Sequence[BaseMessage]
    asked_for: list[str]
    owes_ending: bool = False  # even if no chunk names the provider
    chunks: list[AIMessageChunk] = field(default_factory=list)

    def note_faults_on(self, message: BaseMessage) -> None:
        abouts = [message.response_metadata, *(chunk.response_metadata for chunk in self.chunks)]
        is_owed = self.owes_ending or any(map(endings.owes_ending, abouts))
        broke_off = is_owed and not any(map(endings.reports_ending, reversed(abouts)))
        calling = [chunk for chunk in self.chunks if chunk.tool_call_chunks]
        written = add_ai_message_chunks(*calling).tool_call_chunks if calling else []
        message.response_metadata.update(tool_calls.stream_faults(written, broke_off))


class Watcher(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, scope: TaskScope) -> None:
        self._scope = scope
        self._calls: dict[UUID, _Call] = {}
        self.heard_at = 0.0  # when a stream last sent a chunk, by `time.monotonic`
        self.last_reply: BaseMessage | None = None  # as it was before any parser
        self.left_behind: set[threading.Thread] = set()  # whose calls nobody waits for any more

    def on_llm_start(self, serialized: Any, prompts: list[str], **given: Any) -> None:
        self.on_chat_model_start(serialized, [[*map(HumanMessage, prompts)]], **given)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **given: Any
    ) -> None:
        about = given.get("metadata") or {}
        self.begin(run_id, self._crossing(messages[0], given))
        # Ollama's chunks name it only in the last, which has the ending too.
        self._calls[run_id].owes_ending = about.get("ls_provider") == "ollama"

    def _crossing(self, messages: list[BaseMessage], given: Mapping[str, Any]) -> Crossing:
        name = (given.get("metadata") or {}).get("ls_model_name")
        return Crossing("model", name or "", None, messages=messages)

    def begin(self, run_id: UUID, crossing: Crossing) -> None:
        scope = self._scope
        if scope.run.options.budget is not None:
            try:
                scope.run.metered().admit_model_call(scope)
            except GraphInterrupt:
                scope.note_raised()
                raise
        self._calls[run_id] = _Call(crossing.messages, [crossing.name] if crossing.name else [])

    def on_llm_new_token(self, *_: Any, run_id: UUID, chunk: Any = None, **given: Any) -> None:
        if self.left_behind and threading.current_thread() in self.left_behind:
            raise failures.BrokenStreamError("The run no longer waits for this reply.")
        self.heard_at = time.monotonic()
        message, call = getattr(chunk, "message", None), self._calls.get(run_id)
        if call is not None and isinstance(message, AIMessageChunk):
            call.chunks.append(message)
            if message.chunk_position == "last":  # for a caller who joins the chunks itself
                call.note_faults_on(message)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **given: Any) -> None:
        limits.note_refusal(error)
        if (call := self._calls.pop(run_id, None)) is None:
            return
        self.last_reply = reply = failures.reply_in(error)
        if reply is None and call.chunks:  # what was streamed is paid for
            reply = AIMessage("".join(chunk.text for chunk in call.chunks))
        used = None if reply is None else self._used(call, reply, reply.response_metadata)
        self._failed(run_id, error, used, call.chunks)
        self._count(used)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **given: Any) -> None:
        made = (one for choices in response.generations for one in choices)
        choices = [getattr(one, "message", None) or one.text for one in made]
        self.end(run_id, choices, response.llm_output or {})

    def end(self, run_id: UUID, choices: Sequence[Any], about: Mapping[str, Any]) -> None:
        """Each choice is a message or text."""
        call, first = self._calls.pop(run_id, None) or _Call([], []), next(iter(choices), "")
        reply = AIMessage(first) if isinstance(first, str) else first
        if call.chunks and call.chunks[-1].chunk_position != "last":
            call.note_faults_on(reply)
        self.last_reply = reply
        used = self._used(call, reply, {**about, **reply.response_metadata})
        self._replied(run_id, choices, used)
        self._count(used)

    def _replied(self, run_id: UUID, choices: Sequence[Any], used: ModelCall | None) -> None:
        """For a watcher that records."""

    def _failed(
        self, run_id: UUID, error: BaseException, used: ModelCall | None, chunks: Chunks
    ) -> None:
        """For a watcher that records."""

    def note_given_up(self) -> None:
        """The task's code has ended, and waits for none of its calls any more."""

    def _used(self, call: _Call, reply: BaseMessage, about: dict[str, Any]) -> ModelCall | None:
        """An estimate has no cost."""
        run, budget = self._scope.run, self._scope.run.options.budget
        if not (budget or run.root.journal):
            return None
        if name := about.get("model_name") or about.get("model") or "".join(call.asked_for):
            run.metered().count_model(str(name))
        must_know = budget is not None or limits.is_limited()
        if not (must_know or about or getattr(reply, "usage_metadata", None)):
            return None
        name = tokens.name_of(about, call.asked_for, self._prices) or "unknown"
        used = reported = tokens.reported(name, reply, about)
        if must_know:
            used = tokens.with_estimates(used, name, call.sent, reply)
        is_exact = used is not None and used == reported
        return used._replace(cost=tokens.price(used, self._prices)) if used and is_exact else used

    @property
    def _prices(self) -> Mapping[str, Any]:
        return tokens.prices_in(self._scope.run.options.budget)

    def _count(self, used: ModelCall | None) -> None:
        if used is None:
            return
        run, budget, name = self._scope.run, self._scope.run.options.budget, used.model
        cost = tokens.price(used, self._prices) if used.cost is None else used.cost
        self._store(used)
        if budget is not None:
            public = None if name in self._prices or budget.cost is None else cost
            run.metered().count_tokens(name, used.read, used.written, public)
        if observer.installed:
            observer.installed.model_called(run.root.plan.label, used, cost)
        limits.count_model_call(name, used.read + used.written, cost)

    def _store(self, used: ModelCall) -> None:
        """Once in each graph that keeps checkpoints, with the task that led to the call."""
        scope: TaskScope | None = self._scope
        while scope is not None:
            if scope.run.journal is not None:
                scope.tally().calls.append(used)
            scope = scope.run.caller
