"""Where the agent goes next. Traces show the routers' names, so they match LangGraph's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage

from perdure._langchain.model_call.tool_calls import Call, judged_calls
from perdure._langchain.tools.injection import value_in
from perdure._model.constants import END
from perdure._model.control import Send


@dataclass
class Routes:
    first: str  # the node that begins a round
    last: str  # what follows the model's final answer
    fans_out: bool  # each call is a task of the graph, and not of one tool node
    direct: frozenset[str]  # the tools whose result ends the run

    def should_continue(self, state: Any) -> str | list[Send]:
        calls = judged_calls(value_in(state, "messages")[-1])
        if not calls:
            return self.last
        return _sends(calls, state) if self.fans_out else "tools"

    def post_model_hook_router(self, state: Any) -> str | list[Send]:
        """The hook may have edited the calls, or answered some itself."""
        messages, turn = value_in(state, "messages"), _last_turn(state)
        answered = {m.tool_call_id for m in turn if isinstance(m, ToolMessage)}
        if calls := [call for m in turn for call in judged_calls(m) if call["id"] not in answered]:
            return _sends(calls, state)
        return self.first if messages and isinstance(messages[-1], ToolMessage) else self.last

    def route_tool_responses(self, state: Any) -> str:
        # The router of one Send sees only its own reply, so the calls count as well.
        turn = _last_turn(state)
        refused = {call["id"] for m in turn for call in getattr(m, "invalid_tool_calls", ())}
        names = {
            m.name for m in turn if isinstance(m, ToolMessage) and m.tool_call_id not in refused
        }
        names |= {call["name"] for m in turn if isinstance(m, AIMessage) for call in m.tool_calls}
        return END if names & self.direct else self.first


def _last_turn(state: Any) -> Sequence[Any]:
    """The model's last message and all that follow it."""
    messages: Sequence[Any] = value_in(state, "messages")
    starts = (n for n in reversed(range(len(messages))) if isinstance(messages[n], AIMessage))
    return messages[next(starts, 0) :]


def _sends(calls: Sequence[Call], state: Any) -> list[Send]:
    return [
        Send("tools", {"__type": "tool_call_with_context", "tool_call": call, "state": state})
        for call in calls
    ]
