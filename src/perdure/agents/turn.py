"""`Turn`: what one step of an architecture can see and do."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    get_buffer_string,
)
from langchain_core.tools import BaseTool

from perdure._api.threads import async_driver
from perdure._drive import children
from perdure._drive.driver import Driver
from perdure._drive.scope import current_scope
from perdure._drive.sync import SYNC, drive
from perdure._langchain import pair
from perdure._model.constants import TAG_NOSTREAM
from perdure._model.control import Command
from perdure._plan.actions import Action
from perdure.agents import history
from perdure.agents.context import RUN_KEY
from perdure.agents.events import EventKind, emit
from perdure.agents.outputs import OutputSchema, OutputValidationError
from perdure.agents.results import RunResult

if TYPE_CHECKING:
    from perdure.agents.agent import Agent

FINISH = "finish"  # the node that every architecture ends in

_SUMMARIZE = (
    "Write a summary of this conversation in at most {words} words, for someone who will carry it "
    "on. Keep names, numbers, decisions and open requests.\n\n{earlier}\n\n{text}"
)


class Turn:
    """`notes` lasts for the run and `kept` for the session. Both are saved after each step."""

    def __init__(self, agent: Agent, io: Driver, state: Mapping[str, Any]) -> None:
        self.agent, self.io, self.state = agent, io, state
        self.notes: dict[str, Any] = deepcopy(state.get("notes") or {})
        self.kept: dict[str, Any] = deepcopy(state.get("kept") or {})
        self.update: dict[str, Any] = {"messages": []}

    @property
    def messages(self) -> list[BaseMessage]:
        return [*self.state["messages"], *self.update["messages"]]

    @property
    def task(self) -> str:
        """What the user said last."""
        return next((str(m.text) for m in self.messages[::-1] if isinstance(m, HumanMessage)), "")

    @property
    def schema(self) -> OutputSchema | None:
        stored = self.state[RUN_KEY].get("output_schema")
        return OutputSchema.restored(stored) if stored else self.agent.output_schema

    @property
    def _retries(self) -> int:
        """How often a reply that does not fit its schema goes back to the model."""
        given: int | None = self.state[RUN_KEY].get("output_retries")
        return self.agent.output_retries if given is None else given

    def say(self, *messages: BaseMessage) -> None:
        """Add to the session's conversation."""
        self.update["messages"] += messages

    def finish(self, output: str, stop_reason: str = "completed") -> str:
        """Return this from a step, to end the run with `output` as the agent's reply."""
        if not isinstance(output, str):
            raise TypeError(f"turn.finish() takes the reply as text, not {output!r:.100}.")
        last = self.messages[-1]
        if not (isinstance(last, AIMessage) and last.text == output):
            self.say(AIMessage(output))
        self.update |= {"output": output, "stop_reason": stop_reason}
        return FINISH

    def final(self, prompt: str = "") -> str:
        """`prompt`, for a reply that may become the run's output, and so must fit its schema."""
        return "\n\n".join(filter(None, [prompt, self.schema.request if self.schema else ""]))

    async def emit(self, name: str, **data: Any) -> None:
        """Put an `architecture_event` in the stream."""
        await emit(self.io, EventKind.ARCHITECTURE_EVENT, name=name, **data)

    async def ask(self, prompt: str, schema: Any = None) -> Any:
        """One model call without tools, on the conversation followed by `prompt`.

        Returns the reply's text or, given a schema, the validated value.
        """
        shape = None if schema is None else OutputSchema.of(schema)
        prompt = f"{prompt}\n\n{shape.request}" if shape else prompt
        asked = [*history.spoken(await self.context()), HumanMessage(prompt)]
        if shape is None:
            return str((await self.reply(asked)).text)
        return shape.parse((await self._validated(shape, asked, await self._json(asked, shape)))[1])

    async def _json(self, messages: Sequence[BaseMessage], shape: OutputSchema) -> str:
        model = self.agent.model
        reply = await model.reply(self.io, _unseen(shape.bound_to(model.chat)), messages)
        return str(shape.as_text(reply).text)

    async def _validated(
        self, shape: OutputSchema, asked: Sequence[BaseMessage], text: str
    ) -> tuple[str, Any]:
        """`text` or a correction of it that fits `shape`, and the JSON data in that."""
        messages = list(asked)
        for retries_left in range(self._retries, -1, -1):
            try:
                return text, shape.find(text)
            except ValueError as error:
                problem = str(error)
            if retries_left:
                complaint = f"That reply failed validation:\n{problem}\n\n{shape.request}"
                messages += [AIMessage(text or "(nothing)"), HumanMessage(complaint)]
                text = await self._json(messages, shape)
        raise OutputValidationError(
            f"Agent {self.agent.name!r} gave no reply that fits the schema in {self._retries + 1} "
            f"tries. Raise output_retries, or simplify the schema. Last problem: {problem}",
            text,
        )

    async def reply(
        self,
        messages: Sequence[BaseMessage],
        tools: Sequence[BaseTool] = (),
        shape: OutputSchema | None = None,
    ) -> AIMessage:
        """One recorded call of the agent's model, on exactly these messages."""
        model = self.agent.model
        if tools:
            bound = model.with_tools(tools)
        else:
            bound = shape.bound_to(model.chat) if shape else model.chat
        reply = await model.reply(self.io, bound, messages)
        calls_a_tool = {one.name for one in tools} & {call["name"] for call in reply.tool_calls}
        return shape.as_text(reply) if shape and not calls_a_tool else reply

    async def context(self, *instructions: str) -> list[BaseMessage]:
        """The agent's instructions and these, then as much of the conversation as fits."""
        messages = await self._fitted()
        parts = [self.agent.instructions, *instructions, self._summary()]
        system = "\n\n".join(filter(None, parts))
        return [SystemMessage(system), *messages] if system else messages

    def _summary(self) -> str:
        summary = self.kept.get("summary")
        return f"A summary of the earlier conversation:\n{summary}" if summary else ""

    async def _fitted(self) -> list[BaseMessage]:
        limit, groups = self.agent._history_limit, history.groups(self.messages)
        if self.agent.history == "trim":
            return history.kept(groups, history.first_kept(groups, limit), limit)
        done = self.kept.get("summarized", 0)
        if done >= len(groups):  # someone has removed messages
            done, self.kept["summary"], self.kept["summarized"] = 0, "", 0
        limit = limit * 3 // 4  # the rest is the summary's
        if history.first_kept(groups, limit) > done:
            start = history.first_kept(groups, limit // 2)  # so that it is not due again at once
            await self._summarize([m for group in groups[done:start] for m in group], limit)
            done = self.kept["summarized"] = start
        return history.kept(groups, done, limit)

    async def _summarize(self, messages: list[BaseMessage], limit: int) -> None:
        text = get_buffer_string(messages)
        size = max(self.agent._readable * history.CHARACTERS_PER_TOKEN // 2, 1)
        for at in range(0, len(text), size):
            parts = {"earlier": self._summary(), "text": text[at : at + size]}
            asked = [HumanMessage(_SUMMARIZE.format(words=max(min(limit // 5, 800), 20), **parts))]
            model = self.agent.model
            summary = await model.reply(self.io, _unseen(model.chat), asked, aloud=False)
            self.kept["summary"] = str(summary.text)

    async def tools(self) -> list[BaseTool]:
        return list((await self.agent.toolbox.node(self.io)).tools_by_name.values())

    async def use_tools(self, calls: Iterable[Mapping[str, Any]]) -> list[ToolMessage]:
        """Run calls, each `{"name", "args", "id"}`, side by side and under the permissions."""
        node = await self.agent.toolbox.node(self.io)
        listed = [{**call, "type": "tool_call"} for call in calls]
        done = await pair.run(self.io, node, listed, None) if listed else []
        results: list[ToolMessage] = []
        for part in done if isinstance(done, list) else [done]:
            if isinstance(part, Command):
                raise TypeError(
                    "A tool of an Agent returned a Command, which steers graphs. Return a value, "
                    "or build a graph with ToolNode."
                )
            results += part["messages"] if isinstance(part, dict) else [part]
        return results

    async def delegate(
        self, agent: Agent, prompt: str | None = None, output_schema: Any = None
    ) -> RunResult:
        """Run another agent on the conversation, followed by `prompt`. Its pauses are ours."""
        messages = history.spoken(await self._fitted())
        earlier = [HumanMessage(self._summary())] if self._summary() else []
        given = [*earlier, *messages, *([HumanMessage(prompt)] if prompt else [])]
        return await agent._as_subgraph(self.io, given, output_schema)

    async def work(self, prompt: str | None = None) -> str:
        """Let this agent's own model and tools loop on the conversation, followed by `prompt`."""
        return (await self.delegate(self.agent._as_react, prompt)).output

    async def gather(self, jobs: Iterable[Callable[[Turn], Awaitable[Any]]]) -> list[Any]:
        """Run `job(turn)` for each, side by side, and return their results in order.

        Each result is recorded, so it must be storable. A job's changes to its turn are dropped.
        """
        await self._fitted()  # any summary is made once
        state = {**self.state, "messages": self.messages, "notes": self.notes, "kept": self.kept}

        def action(job: Any) -> Action:
            async def awaited() -> Any:
                return await job(Turn(self.agent, async_driver(), state))

            return Action(job, lambda: drive(job(Turn(self.agent, SYNC, state))), awaited)

        scope, calls = current_scope("turn.gather()"), [("job", action(job)) for job in jobs]
        return await children.gather(scope, self.io, scope.config(), calls) if calls else []


def _unseen(model: Any) -> Any:
    """Chat clients show all of the "messages" stream, where a route or a summary has no place."""
    return model.with_config(tags=[TAG_NOSTREAM])
