"""Agents, teams, workflows and memory. Each compiles to an ordinary graph."""

from perdure._model.budgets import Budget
from perdure._model.constants import END, START
from perdure.agents.a2a_tools import a2a_tool
from perdure.agents.agent import Agent
from perdure.agents.architectures import (
    ActorCritic,
    Architecture,
    Blackboard,
    Debate,
    PlanAndExecute,
    ReAct,
    Reflexion,
    ReWOO,
    Router,
    SelfRefine,
    Supervisor,
    Swarm,
    TreeOfThoughts,
)
from perdure.agents.context import RunContext, get_run_context
from perdure.agents.events import Event, EventKind
from perdure.agents.flow import Flow
from perdure.agents.functions import tool
from perdure.agents.mcp_servers import MCPServer
from perdure.agents.mcp_tools import MCPServerError
from perdure.agents.memory import ANONYMOUS, Fact, Memory, memory_tools
from perdure.agents.outputs import OutputValidationError
from perdure.agents.permissions import Approval, Permissions, PerUserPermissions, ToolCall
from perdure.agents.providers import ModelConfigError
from perdure.agents.results import RunResult, Usage
from perdure.agents.sessions import UnknownSessionError
from perdure.agents.team import Team
from perdure.agents.turn import Turn
from perdure.agents.workflow import Workflow, WorkflowResult

__all__ = [
    "ANONYMOUS",
    "END",
    "START",
    "ActorCritic",
    "Agent",
    "Approval",
    "Architecture",
    "Blackboard",
    "Budget",
    "Debate",
    "Event",
    "EventKind",
    "Fact",
    "Flow",
    "MCPServer",
    "MCPServerError",
    "Memory",
    "ModelConfigError",
    "OutputValidationError",
    "PerUserPermissions",
    "Permissions",
    "PlanAndExecute",
    "ReAct",
    "ReWOO",
    "Reflexion",
    "Router",
    "RunContext",
    "RunResult",
    "SelfRefine",
    "Supervisor",
    "Swarm",
    "Team",
    "ToolCall",
    "TreeOfThoughts",
    "Turn",
    "UnknownSessionError",
    "Usage",
    "Workflow",
    "WorkflowResult",
    "a2a_tool",
    "get_run_context",
    "memory_tools",
    "tool",
]
