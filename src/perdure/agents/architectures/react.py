"""ReAct: the model calls tools until it has an answer."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import filterfalse

from langchain_core.messages import AIMessage

from perdure._langchain.model_call import endings, tool_calls
from perdure._model.numbers import whole_number
from perdure.agents.flow import Flow
from perdure.agents.turn import FINISH, Turn


@dataclass(kw_only=True)
class ReAct:
    """The default architecture, in which the model calls tools until it has an answer.

    `max_turns` bounds the model calls of one run. It defaults to the agent's.
    """

    max_turns: int | None = None
    name = "react"

    def build(self, flow: Flow) -> None:
        """Adds the model's step and the tools' step to `flow`, as a loop."""
        if self.max_turns is not None:
            whole_number("max_turns", self.max_turns)
        flow.step("model", self._think, to=["tools", FINISH])
        flow.step("tools", self._act, to=["model", FINISH])

    def briefing(self) -> str:
        """Follows the agent's instructions."""
        return ""

    async def _think(self, turn: Turn) -> str:
        shape = turn.schema
        asked = await turn.context(self.briefing(), shape.request if shape else "")
        tools = await turn.tools()
        turn._end_with_next_call()
        reply = await turn.reply(asked, tools, shape)
        turn.say(reply)
        turn.notes["turns"] = turn.notes.get("turns", 0) + 1
        return "tools" if tool_calls.all_calls(reply) else turn.finish(endings.text_of(reply))

    async def _act(self, turn: Turn) -> str:
        reply = next(m for m in reversed(turn.messages) if isinstance(m, AIMessage))
        calls = tool_calls.judged_calls(reply)
        final = {one.name for one in await turn.tools() if one.return_direct}
        turn._end_with_next_call()
        results = await turn.use_tools(filterfalse(tool_calls.is_invalid, calls))
        turn.say(*results, *map(tool_calls.refusal_of, filter(tool_calls.is_invalid, calls)))
        if tool_calls.has_tried_enough(turn.messages):
            return turn.finish(tool_calls.GAVE_UP, tool_calls.fault_of(reply))
        for result in results:
            if result.name in final and result.status != "error":
                return turn.finish(str(result.text))
        if turn.notes["turns"] >= (bound := self.max_turns or turn.agent.max_turns):
            return turn.finish(f"Stopped after {bound} model calls without an answer.", "max_turns")
        return "model"
