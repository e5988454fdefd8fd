"""Tells a run's meter which models its tasks call, and how many tokens those use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult

from perdure._drive.scope import CURRENT, Scope
from perdure._model.errors import GraphInterrupt
from perdure._model.records import ModelCall


class UsageHook:
    """Looks like the context variable that LangChain asks for a handler on each call.

    So nothing has to be set for the tasks that call no model.
    """

    def get(self) -> _Counter | None:
        scope = CURRENT.get()
        if scope is None or not (scope.run.budget or scope.run.root.journal):
            return None
        counter: _Counter = scope.model_counter or _Counter(scope)
        scope.model_counter = counter
        return counter


class _Counter(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._asked_for: dict[UUID, str | None] = {}

    def on_llm_start(self, *_: Any, run_id: UUID, **given: Any) -> None:
        scope = self._scope
        if scope.run.budget is not None:
            try:
                scope.run.metered().admit(scope)
            except GraphInterrupt:
                scope.note_raised()
                raise
        self._asked_for[run_id] = (given.get("metadata") or {}).get("ls_model_name")

    on_chat_model_start = on_llm_start

    def on_llm_error(self, *_: Any, run_id: UUID, **given: Any) -> None:
        self._asked_for.pop(run_id, None)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **given: Any) -> None:
        run, asked_for = self._scope.run, self._asked_for.pop(run_id, None)
        first = next((one for choices in response.generations for one in choices), None)
        message = getattr(first, "message", None)
        about = {**(response.llm_output or {}), **getattr(message, "response_metadata", {})}
        name = about.get("model_name") or about.get("model") or asked_for
        if name:
            run.metered().count_model(str(name))
        if not (usage := _usage(message, about)):
            return
        prices = (run.budget and run.budget.prices) or {}
        # A provider answers with a longer name than it was asked by.
        call = _call(str(asked_for if asked_for in prices else name or "unknown"), usage)
        scope: Scope | None = self._scope
        while scope is not None:
            scope.tally().calls.append(call)
            scope = scope.run.caller
        if run.budget is not None:
            cost = None if call.model in prices or run.budget.cost is None else list_price(call)
            run.metered().count_tokens(call.model, call.read, call.written, cost)


def _usage(message: Any, about: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if usage := getattr(message, "usage_metadata", None):
        return usage  # type: ignore[no-any-return]
    if not isinstance(older := about.get("token_usage"), Mapping):
        return None
    read, written = older.get("prompt_tokens") or 0, older.get("completion_tokens") or 0
    return {"input_tokens": read, "output_tokens": written}


def _call(model: str, usage: Mapping[str, Any]) -> ModelCall:
    cached = usage.get("input_token_details") or {}
    counts = [usage["input_tokens"], usage["output_tokens"]]
    counts += [cached.get("cache_read"), cached.get("cache_creation")]
    return ModelCall(model, *(int(n) if isinstance(n, int | float) else 0 for n in counts))


def list_price(call: ModelCall) -> float | None:
    """In dollars, if the model's price is public."""
    from genai_prices import Usage, calc_price

    used = Usage(
        input_tokens=call.read,
        output_tokens=call.written,
        cache_read_tokens=call.cache_read or None,
        cache_write_tokens=call.cache_written or None,
    )
    try:
        return float(calc_price(used, call.model).total_price)
    except (LookupError, ValueError):
        return None
