"""For `perdure check`: whether new code could still make a call that waits for approval."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from perdure._io.sync import SYNC, drive
from perdure._plan.discovery import subgraphs_in
from perdure._plan.plan import Plan
from perdure.agents.agent import Agent
from perdure.agents.arguments import misfit_of
from perdure.agents.flow import AgentStep
from perdure.agents.mcp_tools import MCPServerError


class Approvals:
    """Knows the agents of one graph, at any depth, and lists the tools of each once."""

    def __init__(self, plan: Plan) -> None:
        self._agents = list(dict.fromkeys(_agents_in(plan, set())))
        self._tools: dict[Agent, Any] = {}

    def problem_with(self, asked: dict[str, Any]) -> str | None:
        """Empty if the call could be made, and None if the agent that asked is not to be seen."""
        named = [agent for agent in self._agents if agent.name == asked["agent"]]
        # A name that was not given changes with the tools.
        agents = named or [agent for agent in self._agents if not agent.is_named]
        return min((self._problem(agent, asked) for agent in agents), key=bool, default=None)

    def _problem(self, agent: Agent, asked: dict[str, Any]) -> str:
        name = asked["tool"]
        waits = f"It waits for approval of a call of {name!r}"
        try:
            tool = agent.toolbox.local_named(name) or self._remote(agent).tool_named(name)
        except MCPServerError as error:
            return f"{waits}, and the agent's tools cannot be listed. {error}"
        if tool is None:
            return f"{waits}, and the agent has no such tool. Keep it until the call is answered."
        misfit = " ".join(misfit_of(tool, asked["args"]).split())
        return misfit and f"{waits}, whose arguments no longer fit: {misfit}"

    def _remote(self, agent: Agent) -> Any:
        if agent not in self._tools:
            self._tools[agent] = drive(agent.toolbox.node(SYNC))
        return self._tools[agent]


def _agents_in(plan: Plan, seen: set[int]) -> Iterator[Agent]:
    if id(plan) in seen:
        return
    seen.add(id(plan))
    for node in plan.nodes.values():
        sources = [node.action.source] if node.action else []
        if sources and isinstance(step := sources[0], AgentStep):
            yield step.agent
            members = getattr(step.agent.architecture, "members", {}).values()
            sources = [step.step, *members, *step.agent.toolbox.local]
        for graph in (graph for source in sources for graph in subgraphs_in(source, deep=True)):
            yield from _agents_in(graph._plan, seen)
