"""`Turn`: what one step of an architecture can see and do."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.tools import BaseTool

from perdure._drive import children
from perdure._drive.scope import current_scope
from perdure._io.driver import Driver
from perdure._langchain import pair
from perdure._langchain.model_call import endings
from perdure._langchain.model_call.call import require_whole
from perdure._langchain.model_call.tool_calls import without_calls
from perdure._model.constants import SCALARS
from perdure._model.control import Command
from perdure._model.errors import IncompleteReplyError
from perdure._plan.actions import Action
from perdure.agents import context_window, history
from perdure.agents.call_order import one_at_a_time
from perdure.agents.context import RUN_KEY
from perdure.agents.events import EventKind, emit
from perdure.agents.outputs import OutputSchema, OutputValidationError
from perdure.agents.results import RunResult, answered

if TYPE_CHECKING:
    from perdure.agents.agent import Agent

FINISH = "finish"  # what ends a run, and the node that validates a typed result

_UNFINISHED = "perdure_unfinished"  # the key of a job's result if it got no answer


class Turn:
    """What a step of an architecture uses to call the model, the tools and other agents.

    `notes` lasts for the run and `kept` for the session. Both are saved after each step.
    """

    def __init__(self, agent: Agent, io: Driver, state: Mapping[str, Any]) -> None:
        self.agent, self.io, self.state = agent, io, state
        self.notes: dict[str, Any] = _copy_of(state.get("notes") or {})
        self.kept: dict[str, Any] = _copy_of(state.get("kept") or {})
        self.update: dict[str, Any] = {"messages": []}
        self._ending = endings.COMPLETED  # of the last `reply`

    @property
    def messages(self) -> list[BaseMessage]:
        """The session's conversation, with the messages that this step has added so far."""
        return [*self.state["messages"], *self.update["messages"]]

    @property
    def task(self) -> str:
        """What the user said last."""
        return next((str(m.text) for m in self.messages[::-1] if isinstance(m, HumanMessage)), "")

    @property
    def schema(self) -> OutputSchema | None:
        """The schema of the result: the run's own, or else the agent's, if there is one."""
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
        if not (isinstance(last, AIMessage) and endings.text_of(last) == output):
            self.say(AIMessage(output))
        reason = self._ending if stop_reason == endings.COMPLETED else stop_reason
        self.update |= {"output": output, "stop_reason": reason}
        return FINISH

    def final(self, prompt: str = "") -> str:
        """`prompt`, for a reply that may become the run's output, and so must fit its schema."""
        return "\n\n".join(filter(None, [prompt, self.schema.request if self.schema else ""]))

    async def emit(self, name: str, **data: Any) -> None:
        """Put an `architecture_event` in the stream."""
        await emit(self.io, EventKind.ARCHITECTURE_EVENT, name=name, **data)

    @one_at_a_time
    async def ask(self, prompt: str, schema: Any = None) -> Any:
        """One model call without tools, on the conversation followed by `prompt`.

        Returns the reply's text or, given a schema, the validated value. A reply that is not
        whole raises `IncompleteReplyError`, which ends the run with its `stop_reason`.
        """
        shape = None if schema is None else OutputSchema.of(schema)
        prompt = f"{prompt}\n\n{shape.request}" if shape else prompt
        asked = [*history.with_calls_as_text(await self.context()), history.step_prompt(prompt)]
        if shape is None:
            return _whole_text(await context_window.reply_to(self, self.agent.model.chat, asked))
        return shape.parse((await self._validated(shape, asked, await self._json(asked, shape)))[1])

    async def _json(self, messages: Sequence[BaseMessage], shape: OutputSchema) -> str:
        bound = context_window.unstreamed(shape.bound_to(self.agent.model.chat))
        return _whole_text(shape.as_text(await context_window.reply_to(self, bound, messages)))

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
                messages += [AIMessage(text or "(nothing)"), history.step_prompt(complaint)]
                text = await self._json(messages, shape)
        raise OutputValidationError(
            f"Agent {self.agent.name!r} gave no reply that fits the schema in {self._retries + 1} "
            f"tries. Raise output_retries, or simplify the schema. Last problem: {problem}",
            text,
        )

    @one_at_a_time
    async def reply(
        self,
        messages: Sequence[BaseMessage],
        tools: Sequence[BaseTool] = (),
        shape: OutputSchema | None = None,
    ) -> AIMessage:
        """One recorded call of the agent's model. Its `tool_calls` are those that may run."""
        model = self.agent.model
        result_tool = shape and shape.tool_beside(tools)
        if tools:
            bound = model.with_tools([*tools, result_tool] if result_tool else tools)
        else:
            bound = shape.bound_to(model.chat) if shape else model.chat
        reply = await context_window.reply_to(self, bound, messages)
        self._ending = endings.stop_reason_of(reply)
        calls_a_tool = {one.name for one in tools} & {call["name"] for call in reply.tool_calls}
        return shape.as_text(reply) if shape and not calls_a_tool else reply

    @one_at_a_time
    async def context(self, *instructions: str) -> list[BaseMessage]:
        """The agent's instructions and these, then as much of the conversation as fits."""
        messages = await context_window.fitted(self)
        parts = [self.agent.instructions, *instructions, self._summary()]
        system = "\n\n".join(filter(None, parts))
        return [SystemMessage(system, id=None), *messages] if system else messages

    def _end_with_next_call(self) -> None:
        """For a step that then only returns, so that the call and the step share one commit."""
        current_scope("A step").attempt.ends_with_next_call = True

    def _summary(self) -> str:
        return context_window.summary_note(self.kept.get("summary"))

    async def tools(self) -> list[BaseTool]:
        """Lists the agent's tools, with those that its MCP servers offer now."""
        return list((await self.agent.toolbox.node(self.io)).tools_by_name.values())

    @one_at_a_time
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

    @one_at_a_time
    async def delegate(
        self, agent: Agent, prompt: str | None = None, output_schema: Any = None
    ) -> RunResult:
        """Run another agent on the conversation, followed by `prompt`. Its pauses are ours.

        If it ends without an answer, so does this run, as after `ask`.
        """
        messages = history.with_calls_as_text(await context_window.fitted(self))
        earlier = [history.step_prompt(self._summary())] if self._summary() else []
        given = [*earlier, *messages, *([history.step_prompt(prompt)] if prompt else [])]
        return answered(await agent._as_subgraph(self.io, given, output_schema), agent.name)

    async def work(self, prompt: str | None = None) -> str:
        """Let this agent's own model and tools loop on the conversation, followed by `prompt`."""
        return (await self.delegate(self.agent._as_react, prompt)).output

    @one_at_a_time
    async def gather(self, jobs: Iterable[Callable[[Turn], Awaitable[Any]]]) -> list[Any]:
        """Run `job(turn)` for each, side by side, and return their results in order.

        Each result is recorded, so it must be storable. A job's changes to its turn are dropped.
        """
        await context_window.fitted(self)  # any summary is made once
        state = {**self.state, "messages": self.messages, "notes": self.notes, "kept": self.kept}

        async def outcome(job: Any, io: Driver) -> Any:
            try:
                return await job(Turn(self.agent, io, state))
            except IncompleteReplyError as error:  # raised once no other job waits
                return {_UNFINISHED: [str(error), error.stop_reason, error.output]}

        calls = [("job", Action(job, *pair.both_forms(partial(outcome, job)))) for job in jobs]
        scope = current_scope("turn.gather()")
        results = await children.gather(scope, self.io, scope.config(), calls) if calls else []
        for result in results:
            if isinstance(result, dict) and _UNFINISHED in result:
                raise IncompleteReplyError(*result[_UNFINISHED])
        return results


def _copy_of(notes: dict[str, Any]) -> dict[str, Any]:
    return dict(notes) if all(type(one) in SCALARS for one in notes.values()) else deepcopy(notes)


def _whole_text(reply: AIMessage) -> str:
    require_whole(without_calls(reply))  # a malformed result goes back like any invalid one
    return str(reply.text)
