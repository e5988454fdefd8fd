"""The agent's nodes that call the model."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, SystemMessage, ToolCall, ToolMessage
from langchain_core.runnables import Runnable

from perdure._io.driver import Driver
from perdure._langchain import pair
from perdure._langchain.model_call import tool_calls
from perdure._langchain.model_call.call import Request, require_whole
from perdure._langchain.model_call.tool_calls import GAVE_UP
from perdure._langchain.react.models import bare_model
from perdure._langchain.react.state import MODEL_INPUT
from perdure._langchain.tools.injection import value_in
from perdure._plan.actions import is_async

OUT_OF_STEPS = "Sorry, need more steps to process this request."


@dataclass
class ModelNodes:
    model: Any  # a Runnable, or a function of (state, runtime) that returns one
    prompt: Runnable[Any, Any]
    response_format: Any
    name: str | None

    async def call_model(self, io: Driver, state: Any, config: Any) -> dict[str, Any]:
        seen = _for_model(state)
        model = await self._chosen(io, seen, config)
        if pair.is_watched(config):
            asking = pair.FunctionPair.of(partial(_reply, model), "model")
            asking.trace = False  # traces show the model right after the prompt
            reply = await pair.run(io, self.prompt | asking, seen, config)
        else:
            reply = await _reply(model, io, await pair.run(io, self.prompt, seen, config), config)
        reply.name = self.name
        remaining = value_in(state, "remaining_steps")
        if tool_calls.judged_calls(reply) and remaining is not None and remaining < 2:
            reply = AIMessage(OUT_OF_STEPS, id=reply.id)
        elif getattr(reply, "invalid_tool_calls", None) and tool_calls.has_tried_enough(
            [*(value_in(state, "messages") or ()), reply]
        ):
            reply = tool_calls.without_calls(reply).model_copy(update={"content": GAVE_UP})
        return {"messages": [reply]}

    async def structure(self, io: Driver, state: Any, config: Any) -> dict[str, Any]:
        messages, schema = list(value_in(state, "messages")), self.response_format
        require_whole(messages[-1])  # or half an answer would be made to look whole
        if isinstance(schema, tuple):
            instruction, schema = schema
            messages.insert(0, SystemMessage(instruction))
        model = bare_model(await self._chosen(io, state, config)).with_structured_output(schema)
        return {"structured_response": await Request(io, model, config).parsed(messages)}

    async def _chosen(self, io: Driver, state: Any, config: Any) -> Any:
        if isinstance(self.model, Runnable):
            return self.model
        if is_async(self.model) and not io.is_async:
            raise RuntimeError(
                "Async model callable provided but agent invoked synchronously. "
                "Run it with ainvoke or astream."
            )
        chosen = self.model(state, pair.runtime_in(config))
        return await chosen if inspect.isawaitable(chosen) else chosen


async def _reply(model: Any, io: Driver, messages: Any, config: Any) -> Any:
    return await Request(io, model, config).reply(messages)


def _for_model(state: Any) -> Any:
    """The state, with the messages that the model is to see as its "messages"."""
    messages = value_in(state, MODEL_INPUT) or value_in(state, "messages")
    if messages is None:
        raise ValueError('The agent has no messages. Call it with {"messages": [...]}.')
    if calls := _unanswered(messages):
        raise ValueError(
            "Found AIMessages with tool_calls that do not have a corresponding ToolMessage, which "
            f"models refuse: {calls[:3]}. If the thread was paused or stopped at these calls, "
            "resume it before sending new input; or add a ToolMessage for each."
        )
    if isinstance(state, Mapping):
        return {**state, "messages": messages}
    state = copy(state)
    object.__setattr__(state, "messages", messages)  # the copy of a frozen state, too
    return state


def _unanswered(messages: Sequence[Any]) -> list[ToolCall]:
    answered = {m.tool_call_id for m in messages if isinstance(m, ToolMessage)}
    asked = (call for m in messages if isinstance(m, AIMessage) for call in m.tool_calls)
    return [call for call in asked if call["id"] not in answered]
