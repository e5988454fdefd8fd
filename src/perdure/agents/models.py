"""An agent's model. Each call of it is recorded, heard as events, and charged to the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from perdure._drive import children, effects, outside
from perdure._drive.scope import current_scope
from perdure._io.background import Logic
from perdure._io.driver import Driver
from perdure._langchain.model_call.call import Request
from perdure._langchain.model_call.clients import with_each_fallback
from perdure._langchain.pair import both_forms
from perdure._model.cached import cached_property
from perdure._model.limits import Limit
from perdure._plan.actions import Action, is_runnable
from perdure.agents import providers
from perdure.agents.events import EventKind, emit, has_listener
from perdure.agents.spending import usage_of_reply
from perdure.agents.state import charge

# From an error and what was sent: what to send instead, and what to note in the reply's metadata.
Reduced = tuple[list[BaseMessage], dict[str, Any]]
Reduce = Callable[[Exception, list[BaseMessage]], Reduced | None]


class Model:
    """A name is looked up on first use, so that drawing or checking an agent needs no key."""

    def __init__(self, given: Any, retries: int, timeout: float, limits: Sequence[Limit]) -> None:
        if isinstance(given, str):
            providers.split(given)
        elif not is_runnable(given):
            raise TypeError(
                "model must be a name such as 'gpt-4.1-mini' or a LangChain chat model, "
                f"not {given!r:.100}."
            )
        if isinstance(timeout, bool) or not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"model_timeout must be seconds above 0, not {timeout!r:.100}.")
        self.given, self.retries, self.timeout, self.limits = given, retries, timeout, limits
        self._last_bound: tuple[Any, list[Any], Any] = (None, [], None)  # a chat, tools and both

    @property
    def chat(self) -> Any:
        if not isinstance(self.given, str):
            return self.given
        return self._never_called if outside.answers_models() else self._loaded

    @cached_property
    def _loaded(self) -> Any:
        return providers.load(self.given)

    @cached_property
    def _never_called(self) -> Any:
        """A replay compares what it would be asked, and needs no key for that."""
        return providers.load(self.given, api_key="not-needed")

    @property
    def window(self) -> int | None:
        """How many tokens it can read, if that is known."""
        return (getattr(self.chat, "profile", None) or {}).get("max_input_tokens")

    def with_tools(self, tools: Sequence[Any]) -> Any:
        chat, (last_chat, last_tools, bound) = self.chat, self._last_bound
        if chat is last_chat and [*tools] == last_tools:
            return bound
        try:
            bound = with_each_fallback(chat, lambda one: one.bind_tools(tools))
        except (AttributeError, NotImplementedError) as error:
            raise TypeError(
                f"The model, a {type(chat).__name__}, cannot call tools. Use a chat model "
                "that has bind_tools(), or give the agent no tools."
            ) from error
        self._last_bound = (chat, [*tools], bound)
        return bound

    async def reply(
        self,
        io: Driver,
        runnable: Any,
        messages: list[BaseMessage],
        reduce: Reduce,
        aloud: bool = True,
    ) -> AIMessage:
        """`runnable` is `chat`, perhaps with tools or a format bound."""
        on_text = partial(_emit_text, io) if aloud and has_listener() else None
        on_retry = partial(_emit_retry, io)
        request = Request(
            io, runnable, None, self.retries, self.timeout, on_text, on_retry, self.limits
        )
        reply: AIMessage = await recorded(io, "model", lambda _: _ask(request, messages, reduce))
        charge(usage_of_reply(reply, messages, request.model_names))
        return reply


async def _ask(request: Request, messages: list[BaseMessage], reduce: Reduce) -> AIMessage:
    """All tries are one record, so that a step that runs again finds its reply in its place."""
    notes: dict[str, Any] = {}
    while True:
        try:
            reply = await request.reply(messages)
        except Exception as error:
            if (reduced := reduce(error, messages)) is None:
                raise
            messages, notes = reduced[0], notes | reduced[1]
            await _emit_retry(request.io, error)
        else:
            reply.response_metadata.update(notes)
            return reply


async def _emit_text(io: Driver, text: str) -> None:
    await emit(io, EventKind.MODEL_CHUNK, chunk={"kind": "text", "text": text})


async def _emit_retry(io: Driver, error: Exception) -> None:
    await emit(io, EventKind.MODEL_RETRY, type=type(error).__name__, message=str(error))


async def recorded(io: Driver, name: str, logic: Logic[Any]) -> Any:
    """Run `logic` as an effect that is known by its position alone.

    So a prompt that was reworded while a run waited does not invalidate the run's records.
    """
    scope = current_scope("An agent")
    position = next(scope.per_attempt(f"{name} position", lambda *_: count()))
    node = children.child_node(name, Action(logic, *both_forms(logic)), hidden=True)
    named = {"position": position}
    call = effects.Call(node, False, (), named, (), {}, named, name)
    if effects.may_go_unrecorded(scope):
        return await effects.unrecorded(scope, io, call, position)
    return await effects.perform(scope, io, call)
