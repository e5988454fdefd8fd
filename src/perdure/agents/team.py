"""`Team`: agents made of other agents."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from perdure.agents.agent import Agent
from perdure.agents.architectures import ActorCritic, Blackboard, Debate, Router, Supervisor, Swarm

if TYPE_CHECKING:
    from perdure.agents.architectures.members import Members


class Team:
    """Makes one agent out of several, as in `Team.supervisor(workers)`.

    Each method returns an `Agent`, and takes its options too.

    `model` defaults to the first member's. The team's database, budget, permissions and approval
    handler cover its members.
    """

    @staticmethod
    def supervisor(workers: Members, **options: Any) -> Agent:
        """A lead that calls `delegate(worker, task)`, and answers from the replies."""
        return _team(Supervisor(workers=workers), **options)

    @staticmethod
    def router(routes: Members, *, fallback_route: str | None = None, **options: Any) -> Agent:
        """The model picks the one agent that answers."""
        return _team(Router(routes=routes, fallback_route=fallback_route), **options)

    @staticmethod
    def swarm(
        agents: Members,
        entry_agent: str | None = None,
        *,
        max_handoffs: int = Swarm.max_handoffs,
        **options: Any,
    ) -> Agent:
        """Peers that pass the conversation on with `handoff(target, message)`."""
        swarm = Swarm(agents=agents, entry_agent=entry_agent, max_handoffs=max_handoffs)
        return _team(swarm, **options)

    @staticmethod
    def debate(
        debaters: Members,
        *,
        judge: Agent | None = None,
        rounds: int = Debate.rounds,
        **options: Any,
    ) -> Agent:
        """All answer, read each other and answer again. A judge settles what is left."""
        return _team(Debate(debaters=debaters, judge=judge, rounds=rounds), **options)

    @staticmethod
    def actor_critic(
        actor: Agent,
        critic: Agent,
        *,
        max_rounds: int = ActorCritic.max_rounds,
        approval_threshold: float = ActorCritic.approval_threshold,
        **options: Any,
    ) -> Agent:
        """The actor revises until the critic's score reaches the threshold."""
        pair = ActorCritic(
            actor=actor, critic=critic, max_rounds=max_rounds, approval_threshold=approval_threshold
        )
        return _team(pair, **options)

    @staticmethod
    def blackboard(
        agents: Members,
        *,
        coordinator: Agent | None = None,
        decider: Agent | None = None,
        max_rounds: int = Blackboard.max_rounds,
        **options: Any,
    ) -> Agent:
        """Agents write on a shared board, in the order that a coordinator picks."""
        board = Blackboard(
            agents=agents, coordinator=coordinator, decider=decider, max_rounds=max_rounds
        )
        return _team(board, **options)


def _team(team: Any, /, model: Any = None, **options: Any) -> Agent:
    first = next(iter(team.members.values()))
    return Agent(model=first.model.given if model is None else model, architecture=team, **options)
