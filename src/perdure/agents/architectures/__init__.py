"""The ways that an agent can work on a request. Each is a small graph with a bounded loop."""

from typing import Any

from perdure._model.errors import nearest
from perdure.agents.architectures.conferring import Blackboard, Debate
from perdure.agents.architectures.delegating import Router, Supervisor, Swarm
from perdure.agents.architectures.planning import PlanAndExecute, ReWOO
from perdure.agents.architectures.react import ReAct
from perdure.agents.architectures.revising import ActorCritic, Reflexion, SelfRefine
from perdure.agents.architectures.thoughts import TreeOfThoughts
from perdure.agents.flow import Architecture

__all__ = [
    "ActorCritic",
    "Architecture",
    "Blackboard",
    "Debate",
    "PlanAndExecute",
    "ReAct",
    "ReWOO",
    "Reflexion",
    "Router",
    "SelfRefine",
    "Supervisor",
    "Swarm",
    "TreeOfThoughts",
]

_ALONE: dict[str, Any] = {
    kind.name: kind
    for kind in (ReAct, PlanAndExecute, ReWOO, Reflexion, SelfRefine, TreeOfThoughts)
}
_TEAMS = {kind.name for kind in (Router, Supervisor, ActorCritic, Debate, Swarm, Blackboard)}


def resolve(given: Any) -> Architecture:
    if isinstance(given, str):
        name = given.lower().replace("_", "-")
        if name in _TEAMS:
            raise ValueError(f"A {name} needs members. Call Team.{name.replace('-', '_')}(...).")
        if name not in _ALONE:
            raise ValueError(f"Unknown architecture {given!r}. {nearest(name, _ALONE)}")
        given = _ALONE[name]()
    if isinstance(given, type) or not isinstance(given, Architecture):
        raise TypeError(
            "architecture must be a name such as 'react', or an object with a `name` and a "
            f"`build(flow)`, not {given!r:.100}."
        )
    return given
