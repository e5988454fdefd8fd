"""Teams in which one agent at a time has the request: router, supervisor and swarm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from pydantic import Field, create_model

from perdure._model.crossings import TEAMWORK
from perdure._model.numbers import whole_number
from perdure.agents.architectures.members import (
    checked_members,
    checked_role,
    node_of,
    one_of,
    roster,
)
from perdure.agents.architectures.react import ReAct
from perdure.agents.flow import Flow
from perdure.agents.outputs import OutputValidationError
from perdure.agents.results import as_tool_result
from perdure.agents.tools import Toolbox
from perdure.agents.turn import FINISH, Turn

if TYPE_CHECKING:
    from perdure.agents.agent import Agent
    from perdure.agents.architectures.members import Members


@dataclass(kw_only=True)
class Router:
    """The model picks one agent, which answers. `fallback_route` is for when it picks none."""

    routes: Members
    fallback_route: str | None = None
    name = "router"

    def __post_init__(self) -> None:
        self.members = checked_members(self.routes)
        if self.fallback_route is not None:
            checked_role("fallback_route", self.fallback_route, self.members)
        self._choice = create_model("Route", route=(one_of(self.members), ...))

    def build(self, flow: Flow) -> None:
        """Adds the step that chooses a member, and one step for each member, to `flow`."""
        flow.step("route", self._route, to=[*map(node_of, self.members)])
        for role in self.members:
            flow.step(node_of(role), partial(self._answer, role), to=[FINISH])

    async def _route(self, turn: Turn) -> str:
        prompt = f"Do not answer. Choose who should answer my request:{roster(self.members)}"
        try:
            role = (await turn.ask(prompt, self._choice)).route
        except OutputValidationError:
            if (role := self.fallback_route) is None:
                raise
        await turn.emit("route", route=role)
        return node_of(role)

    async def _answer(self, role: str, turn: Turn) -> str:
        result = await turn.delegate(self.members[role], turn.final())
        return turn.finish(result.output, result.stop_reason)


@dataclass(kw_only=True)
class Supervisor(ReAct):
    """ReAct with the tool `delegate(worker, task)`. A worker sees its task and nothing else."""

    workers: Members
    name = "supervisor"

    def __post_init__(self) -> None:
        self.members = members = checked_members(self.workers)

        async def delegate(worker: str, task: str) -> str:
            return as_tool_result(await members[worker].run(task))

        def delegate_sync(worker: str, task: str) -> str:
            return as_tool_result(members[worker].run_sync(task))

        task = Field(description="All that the worker needs, as it cannot see this conversation")
        arguments = create_model("delegate", worker=(one_of(members), ...), task=(str, task))
        self.tools = [
            StructuredTool(
                name="delegate",
                description="Give a task to a worker, and get its reply.",
                func=delegate_sync,
                coroutine=delegate,
                args_schema=arguments,
                metadata={TEAMWORK: True},
            )
        ]

    def briefing(self) -> str:
        return (
            "You lead a team. Give out the work with `delegate`, in several calls at once where "
            f"tasks are independent, and then answer. Your workers:{roster(self.members)}"
        )


@dataclass(kw_only=True)
class Swarm:
    """Peers pass the conversation on with `handoff(target, message)`.

    Whoever answered last gets the session's next request, and `entry_agent` gets the first.
    """

    agents: Members
    entry_agent: str | None = None
    max_handoffs: int = 8
    name = "swarm"

    def __post_init__(self) -> None:
        self.members = checked_members(self.agents, least=2)
        first = self.entry_agent or next(iter(self.members))
        self._entry = checked_role("entry_agent", first, self.members)
        self._peers = {role: self._peer(role) for role in self.members}
        whole_number("max_handoffs", self.max_handoffs, 0)

    def _peer(self, role: str) -> Agent:
        agent, others = self.members[role], {r: a for r, a in self.members.items() if r != role}
        if not isinstance(agent.architecture, ReAct):
            raise ValueError(
                f"A swarm's agents hand off with a tool, so each must be a ReAct agent or a "
                f"supervisor, and {role!r} is a {agent.architecture.name}."
            )
        toolbox = Toolbox([*agent.toolbox.given, _handoff(others)])
        return agent._variant(toolbox=toolbox, output_schema=None)

    def build(self, flow: Flow) -> None:
        """Adds one step for each member to `flow`. Each can hand over to any other."""
        flow.step("enter", self._enter, to=[*map(node_of, self.members)])
        for role in self.members:
            others = [node_of(other) for other in self.members if other != role]
            flow.step(node_of(role), partial(self._speak, role), to=[*others, FINISH])

    async def _enter(self, turn: Turn) -> str:
        turn.notes["handoffs"] = []
        return node_of(last if (last := turn.kept.get("speaker")) in self.members else self._entry)

    async def _speak(self, role: str, turn: Turn) -> str:
        handoffs = turn.notes["handoffs"]
        spent = len(handoffs) >= self.max_handoffs  # so this one has to answer
        agent = self.members[role] if spent else self._peers[role]
        result = await turn.delegate(agent, turn.final("\n".join(handoffs)))
        last = takewhile(lambda m: isinstance(m, ToolMessage), result.messages[-2::-1])
        passed = [m.artifact for m in last if m.name == "handoff" and m.artifact]  # type: ignore[attr-defined]
        if spent or not passed:
            turn.kept["speaker"] = role
            return turn.finish(result.output, "max_handoffs" if spent else result.stop_reason)
        target, message = passed[-1]
        handoffs.append(f"({role} handed the request to {target}. {message})")
        await turn.emit("handoff", source=role, target=target, message=message)
        return node_of(target)


def _handoff(others: dict[str, Agent]) -> BaseTool:
    def handoff(target: str, message: str = "") -> tuple[str, list[str]]:
        return f"Handed to {target}.", [target, message]

    return StructuredTool(
        name="handoff",
        description=f"Pass the request to a peer who is better placed:{roster(others)}",
        func=handoff,
        args_schema=create_model("handoff", target=(one_of(others), ...), message=(str, "")),
        response_format="content_and_artifact",
        return_direct=True,
        metadata={TEAMWORK: True},
    )
