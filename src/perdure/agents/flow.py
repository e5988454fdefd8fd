"""Builds an agent's graph: "begin", its architecture's steps, and "finish" for a typed result."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from langchain_core.messages import AIMessage

from perdure._api.builder import StateGraph
from perdure._api.threads import async_driver
from perdure._drive.scope import current_scope
from perdure._io import background
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._langchain.model_call.endings import text_of
from perdure._langchain.pair import both_forms
from perdure._model.constants import END, START
from perdure._model.control import Command, Overwrite
from perdure._model.errors import IncompleteReplyError
from perdure._plan.actions import Action, is_async
from perdure.agents import approval_threads, history
from perdure.agents.approval_threads import ASK, REPORT
from perdure.agents.approvals import RULES
from perdure.agents.context import APPROVAL, RUN_KEY
from perdure.agents.results import NO_ANSWER
from perdure.agents.state import USAGE_KEY, AgentInput, AgentOutput, AgentState, messages_of
from perdure.agents.turn import FINISH, Turn
from perdure.agents.unfinished_tool_calls import with_finished_calls

if TYPE_CHECKING:
    from perdure.agents.agent import Agent

Step = Callable[[Turn], Awaitable[str]]


@runtime_checkable
class Architecture(Protocol):
    """How an agent works on a request."""

    name: str

    def build(self, flow: Flow) -> None:
        """Declare the steps with `flow.step`. The first is where a run starts."""


class AgentStep(NamedTuple):
    """The source of a node of an agent's graph. `perdure check` finds the agent through it."""

    agent: Agent
    step: Step


class Flow:
    """The steps of an architecture, which its `build` adds with `step`."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._builder: StateGraph[Any, Any, Any, Any] = StateGraph(
            AgentState, input_schema=AgentInput, output_schema=AgentOutput
        )

    def step(self, name: str, step: Step, to: Sequence[str] = (FINISH,)) -> None:
        """Add a node. `await step(turn)` returns a name from `to`, or `turn.finish(...)`."""
        if not is_async(step):
            raise TypeError(f"Step {name!r} must be an `async def` that takes the turn.")
        if not self._builder.nodes:
            self._add_beginning(name)
        self._add(name, step, [to] if isinstance(to, str) else to)

    def _add_beginning(self, first: str) -> None:
        self._add_node("begin", Action(_begin, *both_forms(_begin)))
        self._builder.add_edge(START, "begin")
        if not approval_threads.has_any(self.agent):
            self._builder.add_edge("begin", first)
            return
        self._builder.add_conditional_edges(
            "begin", lambda state: ASK if APPROVAL in state[RUN_KEY] else first, [first, ASK]
        )
        self._add(ASK, approval_threads.ask, [REPORT])
        self._add(REPORT, approval_threads.report, [END])

    def _built(self) -> StateGraph[Any, Any, Any, Any]:
        self.agent.architecture.build(self)
        if not self._builder.nodes:
            raise ValueError(f"Architecture {self.agent.architecture.name!r} declared no step.")
        self._add(FINISH, _finish, [END])
        return self._builder

    def _add(self, name: str, step: Step, to: Sequence[str]) -> None:
        agent, is_untyped = self.agent, self.agent.output_schema is None
        ends = [END] * (is_untyped and FINISH in to and END not in to)

        async def logic(io: Driver, state: Mapping[str, Any]) -> Command[Any]:
            RULES.set(agent.rules.within(RULES.get()))  # a node's context is its own
            turn = Turn(agent, io, state)
            try:
                following = await step(turn)
            except IncompleteReplyError as error:
                turn.finish(error.output, error.stop_reason)
                following = END if name == FINISH else FINISH
            if following not in (*to, FINISH):
                raise ValueError(
                    f"Step {name!r} returned {following!r:.100}. It must return one of {[*to]}, "
                    "or turn.finish(text)."
                )
            if following == FINISH and is_untyped and not state[RUN_KEY].get("output_schema"):
                following = END
            own = {"notes": turn.notes, "kept": turn.kept}
            update = turn.update | {k: v for k, v in own.items() if v != state.get(k, {})}
            return Command(update=update, goto=following)

        async def awaited(state: Mapping[str, Any]) -> Command[Any]:
            return await logic(async_driver(), state)

        def blocking(state: Mapping[str, Any]) -> Command[Any]:
            # Our own steps wait only through the turn. A user's may need an event loop.
            if getattr(step, "func", step).__module__.startswith("perdure."):
                return drive(logic(SYNC, state))
            return background.block_on(awaited(state))

        self._add_node(name, Action(AgentStep(agent, step), blocking, awaited), [*to, *ends])

    def _add_node(self, name: str, action: Action, to: Any = None) -> None:
        self._builder.add_node(name, action.func, input_schema=AgentState, destinations=to)
        self._builder.nodes[name].runnable = action


async def _begin(io: Driver, state: dict[str, Any]) -> dict[str, Any]:
    prompt, messages = state.get("prompt"), state.get("messages")
    added = messages_of(prompt) if prompt else []  # a form sends its unused field empty
    # The last run's reply is still last if the input had a wrong key, or nothing under it.
    last = messages[-1] if messages else None
    if not added and (last is None or (last.type == "ai" and text_of(last) == state.get("output"))):
        raise ValueError(
            "An agent needs something to answer: {'prompt': ...} or {'messages': [...]}."
        )
    scope = current_scope("begin")
    return {
        "messages": [*await with_finished_calls(io, scope.run, state), *added],
        RUN_KEY: {**(state.get("run_options") or {}), "run_id": scope.effect_key},
        USAGE_KEY: Overwrite({}),
        "notes": {},
        "output": "",
        **dict.fromkeys(("prompt", "run_options", "parsed", "stop_reason")),
    }


async def _finish(turn: Turn) -> str:
    if (shape := turn.schema) is not None and turn.state["stop_reason"] not in NO_ANSWER:
        *asked, last = history.with_calls_as_text(await turn.context(shape.request))
        text, data = await turn._validated(shape, asked, turn.state["output"])
        if text != turn.state["output"]:
            turn.say(AIMessage(text, id=last.id))  # in the place of the reply that failed
        turn.update |= {"output": text, "parsed": data}
    return END
