"""What the architectures of teams share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from perdure.agents.sessions import Sessions

if TYPE_CHECKING:
    from perdure.agents.agent import Agent

    Members = Mapping[str, Agent] | Iterable[Agent]


def checked_members(given: Any, least: int = 1) -> dict[str, Agent]:
    """By role. In a list, an agent's role is the name that it was given, or its place."""
    if not isinstance(given, Mapping | list | tuple):
        raise TypeError(f"Give a team's agents as a dict by name, or a list, not {given!r:.100}.")
    agents = list(given.values() if isinstance(given, Mapping) else given)
    for agent in agents:
        if not isinstance(agent, Sessions):
            raise TypeError(f"A team's member must be an Agent, not {agent!r:.100}.")
    listed = [a.name if a.is_named else f"agent_{n}" for n, a in enumerate(agents, 1)]
    roles = list(given) if isinstance(given, Mapping) else listed
    if len(set(roles)) < len(roles) or not all(isinstance(role, str) and role for role in roles):
        raise ValueError(f"Each member needs a name of its own, as text. They have {roles}.")
    if len(agents) < least:
        raise ValueError(f"This team needs {least} or more agents, and has {len(agents)}.")
    return dict(zip(roles, agents, strict=True))


def checked_role(argument: str, role: str, members: Mapping[str, Agent]) -> str:
    if role not in members:
        raise ValueError(f"{argument} is {role!r}, but the team's agents are {list(members)}.")
    return role


def roster(members: Mapping[str, Agent]) -> str:
    return "".join(f"\n- {role}: {' '.join(a.description.split())}" for role, a in members.items())


def one_of(roles: Iterable[str]) -> Any:
    """A type that allows only these."""
    return Literal[tuple(roles)]


def node_of(role: str) -> str:
    """The step that runs a member. It can collide with no other step, and has no ':' or '|'."""
    return "ask_" + role.replace("%", "%25").replace(":", "%3A").replace("|", "%7C")
